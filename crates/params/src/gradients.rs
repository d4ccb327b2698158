//! Sums the gradients of an update over its micro-batches and over the workers.
//!
//! Every replica calls [`Params::begin_gradients`], then runs or [skips](Params::skip_backward) as
//! many backward passes as the others, and then calls [`Params::finish_gradients`].

use std::ops::Range;

use ferl_kernels::sum_of_squares;
use ferl_protocol::{Axis, Split};
use tch::Tensor;

use crate::bucket::Bucket;
use crate::param::Module;
use crate::partition::Partition;
use crate::repeated::{Run, sum_copies};
use crate::store::Params;

impl Params {
    /// The first and the last bucket stay open for the whole update, since a tied embedding gets
    /// gradients at both ends of a backward pass. So do the tower's, which each replica passes
    /// through as often as its own rows need.
    pub fn begin_gradients(&mut self) {
        self.buckets().for_each(Bucket::allocate_gradient);
        self.open(0);
        (self.head_bucket()..self.modules.len()).for_each(|index| self.open(index));
        self.tower_has_gradient = false;
    }

    /// Gives back the gradients' memory until the next [`Self::begin_gradients`].
    pub fn free_gradients(&mut self) {
        self.buckets().for_each(|bucket| bucket.gradient = Tensor::new());
    }

    fn open(&mut self, index: usize) {
        for bucket in &mut self.buckets[index] {
            let mut views = bucket.open().into_iter().zip(bucket.partitions()).peekable();
            for param in self.modules[index].iter_mut().flat_map(Module::params) {
                let name = param.spec().name();
                if let Some((view, _)) = views.next_if(|(_, next)| next.spec.name() == name) {
                    param.gradient = Some(view);
                }
            }
        }
    }

    /// Starts the bucket's reduce-scatter, which runs beside the next bucket's backward pass.
    fn close(&mut self, index: usize) {
        self.in_bucket(index).for_each(|param| param.gradient = None);
        self.buckets().for_each(Bucket::finish_reduction);
        self.buckets[index].iter_mut().for_each(Bucket::start_reduction);
    }

    /// Runs one layer's `backward` pass, in which alone its parameters have gradients to add to.
    /// A backbone calls this for every layer, from the last to the first.
    pub fn backward_layer<T>(&mut self, layer: usize, backward: impl FnOnce(&Self) -> T) -> T {
        self.begin_layer(layer);
        let result = backward(self);
        self.open_layer = None;
        self.close(1 + layer);
        self.reduced_layers += 1;
        result
    }

    fn begin_layer(&mut self, layer: usize) {
        if self.open_layer != Some(layer) {
            self.open(1 + layer);
            self.open_layer = Some(layer);
        }
    }

    /// [`Self::backward_layer`] for a backward pass that autograd drives: ends the layers after
    /// that of `bucket`, and lets gradients be added to the bucket's parameters.
    pub fn reach_bucket(&mut self, bucket: usize) {
        let layers = self.spec().layers();
        if self.is_layer(bucket) {
            assert!(
                bucket <= layers - self.reduced_layers,
                "a gradient came after its layer's end"
            );
            // First, as recomputation would, so that all peers' collectives have one order.
            self.gather_layer(bucket);
            self.end_layers_from(bucket);
            self.begin_layer(bucket - 1);
        }
    }

    /// Ends each layer from the last to `first` that has not ended in this backward pass.
    pub fn end_layers_from(&mut self, first: usize) {
        for layer in (first..self.spec().layers() - self.reduced_layers).rev() {
            self.backward_layer(layer, |_| ());
        }
    }

    /// Notes that a backward pass goes through the tower.
    pub fn reach_tower(&mut self) {
        self.tower_has_gradient = true;
    }

    /// After [`Self::finish_gradients`], whether any replica's backward pass went through the tower.
    pub fn tower_has_gradient(&self) -> bool {
        self.tower_has_gradient
    }

    fn close_tower(&mut self) {
        let here = f64::from(u8::from(self.tower_has_gradient));
        self.tower_has_gradient =
            self.trains_tower() && self.process_groups.all_reduce_scalar(Axis::Peer, here) > 0.0;
        for index in self.spec().tower_buckets() {
            if !self.tower_has_gradient {
                self.buckets[index].iter_mut().for_each(Bucket::cancel_reduction);
            }
            self.close(index);
        }
    }

    /// Marks the end of a backward pass that went through every layer.
    pub fn end_backward(&mut self) {
        assert_eq!(self.reduced_layers, self.spec().layers(), "a backward pass left out a layer");
        self.reduced_layers = 0;
        self.free_layers();
    }

    /// Joins the reductions of a backward pass that only other replicas have, or the remaining ones
    /// of a pass that has failed.
    pub fn skip_backward(&mut self) {
        self.end_layers_from(0);
        self.end_backward();
    }

    /// Forgets all passes since [`Self::begin_gradients`]. Every replica does so at once.
    pub fn discard_gradients(&mut self) {
        self.buckets().for_each(Bucket::discard_gradient);
    }

    /// Leaves each bucket's shard of the gradient complete, and returns the norm of them all.
    pub fn finish_gradients(&mut self) -> f64 {
        self.free_gathered();
        self.close(self.head_bucket());
        self.close(0);
        self.close_tower();
        self.buckets().for_each(Bucket::finish_reduction);
        let (backbone, tower) = (0..self.spec().buckets.len(), self.spec().tower_buckets());
        let end = if self.tower_has_gradient { tower.end } else { tower.start };
        self.sum_replicated_gradients(backbone.clone());
        for index in backbone {
            let split = self.gradient_pieces(index..index + 1).filter(|it| !it.0.is_whole());
            sum_copies(split.flat_map(Run::all_in), &self.process_groups);
        }
        // One bucket at a time, since a sum copies its operands.
        (tower.start..end).for_each(|index| self.sum_replicated_gradients(index..index + 1));
        let index = self.process_groups.rank.index(Axis::Tensor);
        let runs = self.gradient_pieces(0..end).flat_map(Run::all_in);
        let first_copies = runs.filter(|run| index.is_multiple_of(run.copies));
        let squares = first_copies.fold(0.0, |sum, run| sum + sum_of_squares(&run.values));
        self.process_groups
            .all_reduce_scalar(
                Axis::Tensor,
                self.process_groups.all_reduce_scalar(Axis::Peer, squares),
            )
            .sqrt()
    }

    fn gradient_pieces(
        &self,
        buckets: Range<usize>,
    ) -> impl Iterator<Item = (&Partition, Range<usize>, Tensor)> {
        let pieces = self.buckets[buckets]
            .iter()
            .flatten()
            .flat_map(|bucket| bucket.pieces(&bucket.gradient));
        pieces.filter(|(_, span, _)| !span.is_empty())
    }

    /// Gradients that should already be equal are averaged, so that copies cannot drift apart.
    fn sum_replicated_gradients(&self, buckets: Range<usize>) {
        let workers = self.process_groups.size(Axis::Tensor);
        if workers == 1 {
            return;
        }
        let mut pieces = Vec::new();
        for (partition, _, mut piece) in
            self.gradient_pieces(buckets).filter(|(partition, ..)| partition.is_whole())
        {
            if partition.spec.split == Split::Replicated {
                piece /= workers as f64;
            }
            pieces.push(piece);
        }
        if pieces.is_empty() {
            return;
        }
        let all = Tensor::cat(&pieces, 0);
        self.process_groups.all_reduce(Axis::Tensor, &all);
        let lens: Vec<i64> = pieces.iter().map(|piece| piece.size()[0]).collect();
        for (piece, sum) in pieces.iter_mut().zip(all.split_with_sizes(lens, 0)) {
            piece.copy_(&sum);
        }
    }
}
