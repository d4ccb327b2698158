//! What a worker with sharded weights holds, and when.

use std::cell::Cell;
use std::rc::Rc;

use ferl_base::Result;
use ferl_params::{Params, ProcessGroups, TensorOptions};
use ferl_protocol::{Group, ModuleId};
use ferl_worker::{Collectives, Parts, Peers, Pending};
use tch::Kind;

use super::families::write_random_model;
use super::threads::{Network, networks};
use super::*;

const LAYERS: usize = 4;

/// Counts the all-gathers that were started.
struct Counting(Network, Rc<Cell<usize>>);

impl Collectives for Counting {
    fn all_gather(&self, group: Group, all: &Tensor, own: &Tensor) -> Result<Pending> {
        self.1.set(self.1.get() + 1);
        self.0.all_gather(group, all, own)
    }

    fn all_reduce(&self, _: Group, _: &Tensor) -> Result<Pending> {
        unreachable!("nothing is computed")
    }

    fn reduce_scatter(&self, _: Group, _: &Tensor, _: &Tensor) -> Result<Pending> {
        unreachable!("nothing is computed")
    }

    fn all_to_all(&self, _: Group, _: Parts, _: Parts) -> Result<Pending> {
        unreachable!("nothing is computed")
    }

    fn transfer(&self, _: &Peers, _: &Tensor) -> Result<Pending> {
        unreachable!("there is no other side")
    }
}

/// Runs `test` on each of `peers` threads, which keep their weights in two shards.
fn on_each_peer(peers: usize, test: impl Fn(&Load, &ProcessGroups, &Cell<usize>) + Sync) {
    let model = write_random_model(&json!({"model_type": "qwen3", "num_hidden_layers": LAYERS}));
    let first = spec(Mesh { shards: 2, ..mesh(peers, 1) }, Precision::Float32);
    let (specs, model, test) = (Vec::from_iter(first.of_each_rank()), &model, &test);
    std::thread::scope(|scope| {
        for (network, spec) in networks(&specs).into_iter().zip(&specs) {
            scope.spawn(move || {
                let gathers = Rc::new(Cell::new(0));
                let counting = Box::new(Counting(network, gathers.clone()));
                let groups = ProcessGroups::new(spec.rank, tch::Device::Cpu, counting);
                test(&actor(model), &groups, &gathers);
            });
        }
    });
}

fn loaded(load: &Load, groups: &ProcessGroups, shares_with: Option<&Params>) -> Params {
    let mut params = Params::new(&load.folder, load.output, load.lora.as_ref(), groups.clone());
    shares_with.into_iter().for_each(|other| params.share_frozen(other));
    let options = TensorOptions { device: tch::Device::Cpu, kind: Kind::Float };
    params.load(None, options, load.trained, load.random).unwrap();
    params
}

/// Looks up the first weight of a bucket, as a backbone does.
fn first_weight(params: &Params, bucket: usize) -> Tensor {
    params[ModuleId { bucket, index: 0 }].weight.value.shallow_clone()
}

#[test]
fn a_layer_is_gathered_while_the_one_before_computes_and_is_then_freed() {
    on_each_peer(2, |load, groups, gathers| {
        let (params, head) = (loaded(load, groups, None), LAYERS + 1);
        let weights = Vec::from_iter((0..=head).map(|bucket| first_weight(&params, bucket)));
        let whole = || Vec::from_iter((0..=head).filter(|&bucket| weights[bucket].numel() > 0));
        assert_eq!((gathers.get(), whole()), (0, vec![]));

        params.begin_forward();
        for layer in 1..=LAYERS {
            drop(first_weight(&params, layer));
            assert_eq!((gathers.get(), whole()), (2 + LAYERS.min(layer + 1), vec![0, layer, head]));
        }
        gathers.set(0);
        params.begin_backward();
        for layer in (1..=LAYERS).rev() {
            drop(first_weight(&params, layer));
            assert_eq!(
                (gathers.get(), whole()),
                (LAYERS - (layer - 1).max(1), vec![0, layer, head])
            );
        }
        params.free_layers();
        assert_eq!(whole(), [0, head]);
        params.free_gathered();
        assert!(whole().is_empty());
    });
}

#[test]
fn a_worker_keeps_half_of_the_weights_and_a_reference_shares_the_base() {
    on_each_peer(4, |load, groups, _| {
        let tensors = |params: &Params| {
            Vec::from_iter(params.weights().iter().map(|it| it.storage.tensor().shallow_clone()))
        };
        let len = |params| tensors(&params).iter().map(Tensor::numel).sum::<usize>();
        let whole = len(loaded(load, &ProcessGroups::unconnected(Rank::ALONE), None));
        let frozen = Load { trained: false, ..load.clone() };
        for load in [load, &frozen] {
            // Padding counts for something in a model this small.
            assert!((whole / 2..whole * 11 / 20).contains(&len(loaded(load, groups, None))));
        }
        let actor = loaded(&with_lora(load.clone()), groups, None);
        for shard in tensors(&loaded(&frozen, groups, Some(&actor))) {
            assert!(tensors(&actor).iter().any(|it| it.data_ptr() == shard.data_ptr()));
        }
    });
}

#[test]
fn shards_that_offloading_has_moved_are_updated_and_gathered_from_their_new_place() {
    for peers in [2, 4] {
        on_each_peer(peers, |load, groups, _| {
            for load in [load.clone(), Load { trained: false, ..load.clone() }] {
                let alone = loaded(&load, &ProcessGroups::unconnected(Rank::ALONE), None);
                let mut params = loaded(&load, groups, None);
                for mut weights in params.weights() {
                    let mut old = weights.storage.tensor().view(-1);
                    weights.storage.replace(&old.copy());
                    let _ = old.fill_(f64::NAN);
                }
                for bucket in params.buckets() {
                    bucket.master *= 2.0;
                    bucket.refresh();
                }
                params.begin_forward();
                for bucket in 0..LAYERS + 2 {
                    let expected =
                        first_weight(&alone, bucket) * i64::from(1 + u8::from(load.trained));
                    assert!(first_weight(&params, bucket).equal(&expected));
                }
            }
        });
    }
}
