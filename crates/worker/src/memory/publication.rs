//! The bytes that move when samplers in another mesh get the actor's new weights.

use std::ops::Range;

use ferl_params::Holders;
use ferl_protocol::{Axis, Mesh, ParamKind, ParamSpec, Rank, Side};

use super::Footprint;
use super::inventory::{Inventory, Place};
use super::traffic::{Collective, Exchange};

/// One hand-over of the weights. On shared devices it includes their way back to the learner.
#[derive(Debug, Clone, Default)]
pub struct Publication {
    /// Among the learners: of their shards, and of the weights that they make anew from the masters.
    pub gathers: Vec<Exchange>,
    /// The bytes that come point to point, as a mean over the samplers.
    pub received: f64,
}

impl Footprint {
    /// What it takes learners on this `side` to publish the trained model of `inventory`.
    pub fn publication(self, inventory: &Inventory, side: Side) -> Publication {
        let (samplers, is_shared) = match side {
            Side::Learners { samplers } => (samplers, false),
            Side::Alternating { samplers, .. } => (samplers, true),
            Side::Both | Side::Samplers { .. } => return Publication::default(),
        };
        let mut received = 0.0;
        for (shapes, count) in &inventory.buckets {
            let of_param = |param: &ParamSpec| {
                let is_trained = inventory.is_trainable(param);
                let is_buffer = param.kind == ParamKind::Buffer;
                let stays_sharded =
                    !is_buffer && Holders::of(param, self.mesh, false).shards.is_some();
                let [own, sampled, common] = mean_values(param, self.mesh, samplers);
                let values = match is_shared {
                    false => f64::from(is_trained) * sampled,
                    true if shapes.place == Place::Tower => 0.0,
                    true if is_trained || stays_sharded => sampled - common,
                    // Nothing else has a frozen parameter's values, so the samplers send them back.
                    true => (sampled - common) + (own - common),
                };
                values * if is_buffer { 4.0 } else { self.precision.bytes() as f64 }
            };
            received += *count as f64 * shapes.params.iter().map(of_param).sum::<f64>();
        }
        Publication { gathers: self.gathers(inventory, samplers, is_shared), received }
    }

    fn gathers(self, inventory: &Inventory, samplers: Mesh, is_shared: bool) -> Vec<Exchange> {
        let (mesh, mut gathers) = (self.mesh, Vec::new());
        for bucket in inventory.local(mesh, true).iter().filter(|it| it.place != Place::Tower) {
            for vector in &bucket.vectors {
                let (class, Holders { peers, shards }) = (vector.class, vector.class.holders);
                let moves =
                    mesh.tensor != samplers.tensor || shards.is_some() || peers != Axis::Peer;
                let is_remade = is_shared && class.is_trained && moves;
                let axes = [
                    shards.filter(|_| is_shared || class.is_trained),
                    (is_remade && class.shards(mesh) < class.peers(mesh)).then_some(peers),
                ];
                let bytes = (vector.padded_len(mesh) * self.precision.bytes()) as f64;
                gathers.extend(axes.into_iter().flatten().map(|axis| {
                    Exchange::fixed(mesh, (Collective::AllGather, axis), bucket.count, bytes)
                }));
            }
        }
        gathers
    }
}

/// The values of `param` that a worker has as a learner, as a sampler, and as both. Each is a mean
/// over the ranks, until their places in the two tensor-parallel groups repeat.
fn mean_values(param: &ParamSpec, learners: Mesh, samplers: Mesh) -> [f64; 3] {
    let mut multiples = (1..).map(|times| times * learners.tensor);
    let ranks = multiples.find(|ranks| ranks % samplers.tensor == 0).expect("a common multiple");
    let shared = |a: Mesh, b: Mesh| {
        let of_rank = |global| {
            let [a, b] = [a, b].map(|mesh| Rank { mesh, global });
            let rows = param.local_rows(a).zip(param.local_rows(b)).map(overlap);
            rows.sum::<usize>() * overlap((param.local_columns(a), param.local_columns(b)))
        };
        let experts = param.experts.map_or(1.0, |all| all as f64 / a.expert as f64);
        experts * (0..ranks).map(of_rank).sum::<usize>() as f64 / ranks as f64
    };
    [shared(learners, learners), shared(samplers, samplers), shared(learners, samplers)]
}

fn overlap((a, b): (Range<usize>, Range<usize>)) -> usize {
    a.end.min(b.end).saturating_sub(a.start.max(b.start))
}
