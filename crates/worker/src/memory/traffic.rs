//! The bytes that workers exchange, by axis and collective.
//!
//! It follows the native backbone to the byte, but for two kinds of small messages: the single
//! numbers by which workers agree, and an update's statistics of the routers.

use ferl_protocol::{Axis, Mesh, ModelSpec, Output, Rank, RoutingSpec, Split};

use super::Footprint;
use super::inventory::{Inventory, LocalBucket, Place, distinct};

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Collective {
    AllReduce,
    AllGather,
    ReduceScatter,
    AllToAll,
}

/// What the bytes of an exchange are for each of.
#[derive(Debug, Clone, Copy, PartialEq)]
enum Per {
    /// They are the same for any micro-batch.
    Stage,
    Token,
    /// A token that the head scores.
    Output,
}

/// The collectives of one kind along one axis, in one stage of a request.
#[derive(Debug, Clone, Copy)]
pub struct Exchange {
    pub axis: Axis,
    pub collective: Collective,
    pub calls: u64,
    /// The size of the group.
    workers: usize,
    /// Of all calls, as a mean over the workers.
    bytes: f64,
    per: Per,
}

impl Exchange {
    /// `calls` collectives of `bytes` each, whatever the micro-batch.
    pub(super) fn fixed(
        mesh: Mesh,
        (collective, axis): (Collective, Axis),
        calls: u64,
        bytes: f64,
    ) -> Self {
        let (workers, bytes) = (mesh.size(axis), calls as f64 * bytes);
        Self { axis, collective, calls, workers, bytes, per: Per::Stage }
    }

    /// The bytes of the whole tensors: those that a worker reduces, scatters, deals out or ends up
    /// having gathered. The micro-batch has `tokens`, of which `outputs` are scored.
    pub fn bytes(&self, tokens: f64, outputs: f64) -> f64 {
        match self.per {
            Per::Stage => self.bytes,
            Per::Token => self.bytes * tokens,
            Per::Output => self.bytes * outputs,
        }
    }

    /// How many of those bytes leave a worker. In a ring of N that is (N - 1) / N, and twice that
    /// for an all-reduce.
    pub fn sent(&self, tokens: f64, outputs: f64) -> f64 {
        let rounds = if self.collective == Collective::AllReduce { 2.0 } else { 1.0 };
        rounds * (1.0 - 1.0 / self.workers as f64) * self.bytes(tokens, outputs)
    }
}

/// What a worker exchanges for one model. A group of one worker has no entry.
#[derive(Debug, Clone)]
pub struct Traffic {
    /// Once for a request that scores or updates.
    pub request: Vec<Exchange>,
    /// For each micro-batch of either.
    pub forward: Vec<Exchange>,
    /// For each micro-batch of an update.
    pub backward: Vec<Exchange>,
    /// What recomputation adds to that.
    pub recomputation: Vec<Exchange>,
    /// Once for an update, around the optimiser's step.
    pub step: Vec<Exchange>,
}

#[derive(Clone, Copy)]
enum Stage {
    Request,
    Forward,
    Backward,
    Recomputation,
    Step,
}

/// The exchanges of each [`Stage`], while they are listed.
struct Stages {
    mesh: Mesh,
    /// The size of a value in the compute dtype.
    value_bytes: u64,
    exchanges: [Vec<Exchange>; 5],
}

impl Footprint {
    pub(super) fn traffic(
        self,
        inventory: &Inventory,
        buckets: &[LocalBucket],
        trained: bool,
    ) -> Traffic {
        let (mesh, value_bytes) = (self.mesh, self.precision.bytes());
        let (spec, output) = (&inventory.load.folder.spec, inventory.load.output);
        let mut stages = Stages { mesh, value_bytes, exchanges: Default::default() };
        buckets.iter().for_each(|bucket| stages.add_vectors(bucket));
        stages.add_tensor_split(spec, output);
        stages.add_context(spec, output);
        stages.add_experts(spec);
        if trained {
            stages.add_copies(inventory);
        }
        let [request, forward, backward, recomputation, step] = stages.exchanges;
        Traffic { request, forward, backward, recomputation, step }
    }
}

impl Stages {
    /// `calls` collectives in each of the `stages`. `bytes` are those of one call on one worker,
    /// for each row that it computes if they go by tokens or outputs.
    fn add(
        &mut self,
        stages: &[Stage],
        kind: (Collective, Axis),
        calls: u64,
        (bytes, per): (f64, Per),
    ) {
        let rows = if per == Per::Stage { 1.0 } else { 1.0 / self.mesh.context as f64 };
        let exchange = Exchange { per, ..Exchange::fixed(self.mesh, kind, calls, rows * bytes) };
        for &stage in stages.iter().filter(|_| exchange.workers > 1 && exchange.bytes > 0.0) {
            self.exchanges[stage as usize].push(exchange);
        }
    }

    fn bytes_of(&self, values: usize) -> f64 {
        (values as u64 * self.value_bytes) as f64
    }

    /// The gathers of a bucket's shards, the reductions of its gradient, and its new weights.
    fn add_vectors(&mut self, &LocalBucket { place, count, ref vectors }: &LocalBucket) {
        let (gathered, reduced): (&[_], _) = match place {
            Place::Layer { is_last: true } => (&[Stage::Forward], Stage::Backward),
            Place::Layer { .. } => (&[Stage::Forward, Stage::Backward], Stage::Backward),
            Place::End | Place::Tower => (&[Stage::Request], Stage::Step),
        };
        for vector in vectors {
            let (class, len) = (vector.class, vector.padded_len(self.mesh));
            let [weights, gradient] =
                [self.value_bytes, 4].map(|each| ((len * each) as f64, Per::Stage));
            if let Some(shards) = class.holders.shards {
                self.add(gathered, (Collective::AllGather, shards), count, weights);
            }
            if class.is_trained {
                let peers = class.holders.peers;
                self.add(&[reduced], (Collective::ReduceScatter, peers), count, gradient);
                if class.shards(self.mesh) < class.peers(self.mesh) {
                    self.add(&[Stage::Step], (Collective::AllGather, peers), count, weights);
                }
            }
        }
    }

    /// A layer has two all-reduces of the hidden state in each direction, and recomputation stops
    /// before the second. The embedding has one forward, and the head one backward.
    fn add_tensor_split(&mut self, spec: &ModelSpec, output: Output) {
        let (sum, row) = ((Collective::AllReduce, Axis::Tensor), self.bytes_of(spec.hidden));
        let (layers, has_logits) = (spec.layers() as u64, u64::from(output == Output::Tokens));
        // Unless routers must see all rows, only the outputs go on after the last token mixer.
        let narrowed = u64::from(spec.routers().next().is_none());
        for (stage, of_tokens, of_outputs) in [
            (Stage::Forward, 1 + 2 * (layers - narrowed), 2 * narrowed),
            (Stage::Backward, 2 * layers - narrowed, narrowed + has_logits),
            (Stage::Recomputation, layers - narrowed, narrowed),
        ] {
            self.add(&[stage], sum, of_tokens, (row, Per::Token));
            self.add(&[stage], sum, of_outputs, (row, Per::Output));
        }
        // Five f64 from each worker give the softmax over the whole vocabulary.
        let shares = ((40 * self.mesh.tensor) as f64, Per::Output);
        self.add(&[Stage::Forward], (Collective::AllGather, Axis::Tensor), has_logits, shares);
    }

    /// Each mixer's inputs and outputs, the head's inputs, and its scores as f64.
    fn add_context(&mut self, spec: &ModelSpec, output: Output) {
        let deal = (Collective::AllToAll, Axis::Context);
        let passes = [Stage::Forward, Stage::Backward, Stage::Recomputation];
        for (mixer, count) in distinct(&spec.mixers) {
            let both_ways = mixer.context_widths(self.mesh).map(|it| it.input + it.output).sum();
            self.add(&passes, deal, 2 * count, (self.bytes_of(both_ways) / 2.0, Per::Token));
        }
        self.add(&passes[..2], deal, 1, (self.bytes_of(spec.hidden), Per::Output));
        let columns = if output == Output::Tokens { 3 } else { 1 };
        let scores = ((8 * columns * self.mesh.context) as f64, Per::Output);
        self.add(&[Stage::Forward], (Collective::AllGather, Axis::Context), 1, scores);
    }

    /// Every row that one worker sends another receives, so the mean does not depend on the routes.
    fn add_experts(&mut self, spec: &ModelSpec) {
        let deal = (Collective::AllToAll, Axis::Expert);
        let routers = distinct(spec.routers().map(|(_, routing)| routing));
        for (RoutingSpec { experts, top_k }, count) in routers {
            let counts = ((8 * experts) as f64, Per::Stage);
            self.add(&[Stage::Forward, Stage::Recomputation], deal, count, counts);
            let rows = (self.bytes_of(top_k * spec.hidden), Per::Token);
            self.add(&[Stage::Forward, Stage::Backward], deal, 2 * count, rows);
            self.add(&[Stage::Recomputation], deal, count, rows);
            // The routes' f32 weights, and their gradient.
            self.add(&[Stage::Backward], deal, 2 * count, ((4 * top_k) as f64, Per::Token));
        }
    }

    /// The gradients of values that several tensor-parallel workers hold: whole parameters, and
    /// repeated key heads, which have a slot for each head. Each peer sums those of its own shard.
    fn add_copies(&mut self, inventory: &Inventory) {
        let (mesh, mut values) = (self.mesh, 0);
        for (shapes, count) in &inventory.buckets {
            for param in shapes.params.iter().filter(|param| inventory.is_trainable(param)) {
                let local_rows = param.local_rows(Rank { mesh, global: 0 });
                let rows =
                    param.parts.iter().zip(local_rows).map(|(part, rows)| match param.split {
                        Split::Replicated | Split::Summed => rows.len(),
                        Split::Rows if part.copies(mesh) > 1 => part.rows,
                        Split::Rows | Split::Columns => 0,
                    });
                let of_expert = rows.sum::<usize>() * param.width();
                values += count * (param.experts.unwrap_or(1) * of_expert) as u64;
            }
        }
        let shard = (4.0 * values as f64 / mesh.peers() as f64, Per::Stage);
        self.add(&[Stage::Step], (Collective::AllReduce, Axis::Tensor), 1, shard);
    }
}
