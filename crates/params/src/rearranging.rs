//! A layout for each phase: the same workers hold a model in the learner's mesh or in the sampler's.
//!
//! A bucket of the spec is made in one layout and then freed in the other, so the two are never
//! both whole. What the learner gives up comes back without a file:
//!
//! | The learner's weights | While it samples | Afterwards |
//! |---|---|---|
//! | The same tensors in both meshes | Used by the sampler | |
//! | Trained | Freed | Made from the masters |
//! | Frozen and sharded | The shards stay | |
//! | Frozen and whole | Freed | Sent back by the samplers |

use ferl_protocol::{Mesh, ParamSpec};

use crate::bucket::Bucket;
use crate::exchange::{Exchange, Local, Route};
use crate::flat::nothing;
use crate::param::{Param, TensorOptions};
use crate::process_groups::ProcessGroups;
use crate::store::Params;

impl Params {
    /// A frozen twin of this loaded model in the plain mesh of `process_groups`. It takes no memory
    /// until it is [lent](Self::lend_to) the weights.
    pub fn in_mesh(&self, process_groups: ProcessGroups) -> Self {
        let moves = self.moves(process_groups.rank.mesh);
        let mut twin = Self::new(&self.folder, self.output, self.lora.as_ref(), process_groups);
        for index in 0..self.modules.len() {
            for (own, param) in self.params_of(index).zip(twin.in_bucket(index)) {
                if moves(index, own.spec()) {
                    param.value = nothing(self.tensor_options());
                } else {
                    // A tower's pass during sampling may keep its tape for the update.
                    (param.value, param.is_trained) = (own.value.shallow_clone(), own.is_trained);
                }
            }
        }
        twin
    }

    /// Rearranges the weights into the `twin`'s mesh, and calls `after_bucket` whenever memory has
    /// been freed. All workers must call this. Only the twin can compute until they are taken back.
    pub fn lend_to(&mut self, twin: &mut Self, bucket_bytes: u64, after_bucket: impl Fn()) {
        let (moves, options) = (self.moves(twin.mesh()), self.tensor_options());
        let exchange = self.exchange_with(twin, &moves, bucket_bytes);
        for index in 0..self.modules.len() {
            let moves = |spec: &ParamSpec| moves(index, spec);
            let targets = twin.params_of(index).filter(|param| moves(param.spec()));
            let targets = Vec::from_iter(targets.map(|param| allocated(param, options)));
            if targets.is_empty() {
                continue;
            }
            exchange.run(&self.whole_where(index, |param| moves(param.spec())), &targets);
            self.trained_where(index, moves).for_each(Bucket::free_weights);
            self.unflattened(index).filter(|it| moves(it.spec())).for_each(|it| free(it, options));
            after_bucket();
        }
    }

    /// Undoes [`Self::lend_to`].
    pub fn take_back(&mut self, twin: &mut Self, bucket_bytes: u64, after_bucket: impl Fn()) {
        let (moves, options) = (self.moves(twin.mesh()), self.tensor_options());
        let exchange = twin.exchange_with(self, &moves, bucket_bytes);
        for index in 0..self.modules.len() {
            let moves = |spec: &ParamSpec| moves(index, spec);
            let lent = Vec::from_iter(twin.params_of(index).filter(|param| moves(param.spec())));
            if lent.is_empty() {
                continue;
            }
            let frozen = self.unflattened(index).filter(|param| moves(param.spec()));
            let targets = Vec::from_iter(frozen.map(|param| allocated(param, options)));
            let is_wanted =
                |param: &Param| targets.iter().any(|it| it.0.spec().name() == param.spec().name());
            exchange.run(&twin.whole_where(index, is_wanted), &targets);
            lent.into_iter().for_each(|param| free(param, options));
            after_bucket();
            self.trained_where(index, moves).for_each(Bucket::rebuild_weights);
        }
    }

    fn mesh(&self) -> Mesh {
        self.process_groups.rank.mesh
    }

    fn tensor_options(&self) -> TensorOptions {
        let (kind, device) = self.options();
        TensorOptions { kind, device }
    }

    /// Tells whether a bucket's parameter needs a tensor of its own in the plain mesh `samplers`.
    fn moves(&self, samplers: Mesh) -> impl Fn(usize, &ParamSpec) -> bool + use<> {
        let (mesh, head) = (self.mesh(), self.head_bucket());
        move |index, spec| index <= head && spec.is_rearranged(mesh, samplers)
    }

    fn exchange_with(
        &self,
        receiver: &Self,
        moves: impl Fn(usize, &ParamSpec) -> bool,
        bucket_bytes: u64,
    ) -> Exchange {
        let buckets = [self, receiver].into_iter().flat_map(|params| {
            let moves = &moves;
            (0..params.modules.len()).map(move |index| {
                params.params_of(index).filter(|param| moves(index, param.spec())).collect()
            })
        });
        let route = Route { from: self.mesh(), to: receiver.mesh(), is_separate: false };
        let own = (&self.process_groups, self.process_groups.rank.global);
        Exchange::new(route, own, buckets, bucket_bytes, self.tensor_options())
    }

    /// All parameters of one vector move, or none does.
    fn trained_where(
        &mut self,
        index: usize,
        moves: impl Fn(&ParamSpec) -> bool,
    ) -> impl Iterator<Item = &mut Bucket> {
        let buckets = self.buckets[index].iter_mut();
        buckets.filter(move |bucket| bucket.partitions().all(|it| moves(&it.spec)))
    }
}

/// Gives a parameter unset memory. Like [`free`], it also changes the models that share it.
fn allocated(param: &Param, options: TensorOptions) -> Local<'_> {
    let mut handle = param.value.shallow_clone();
    handle.set_data(&param.allocate(options));
    (param, handle)
}

fn free(param: &Param, options: TensorOptions) {
    param.value.shallow_clone().set_data(&nothing(options));
}
