//! Sums the gradients of an update over its passes and over the workers.
//!
//! Every replica calls [`Model::begin_gradients`], then [`Model::backward`] or
//! [`Model::skip_backward`] as often as the others, and then [`Model::finish_gradients`].

use ferl_kernels::sum_of_squares;
use tch::Tensor;

use crate::bucket::Bucket;
use crate::decoder::{Model, Stage};
use crate::layout::Group;
use crate::shape::{Shape, Split};

impl Model {
    /// What the optimiser updates. A frozen model has none.
    pub fn buckets(&mut self) -> impl Iterator<Item = &mut Bucket> {
        self.buckets.values_mut()
    }

    /// The two ends stay open for the whole update, since a tied embedding is at both.
    pub fn begin_gradients(&mut self) {
        self.buckets().for_each(Bucket::allocate_gradient);
        self.open(Stage::Embedding);
        self.open(Stage::Head);
    }

    /// Gives back the gradients' memory until the next [`Self::begin_gradients`].
    pub fn free_gradients(&mut self) {
        self.buckets().for_each(|bucket| bucket.gradient = Tensor::new());
    }

    pub(crate) fn open(&mut self, stage: Stage) {
        let views = self.buckets.get_mut(&stage).map(Bucket::open).unwrap_or_default();
        for (param, view) in self.stage(stage).filter(|param| param.is_trained).zip(views) {
            param.gradient = Some(view);
        }
    }

    /// Starts the stage's reduction, which runs beside the next stage's backward pass.
    pub(crate) fn close(&mut self, stage: Stage) {
        self.stage(stage).for_each(|param| param.gradient = None);
        self.buckets().for_each(Bucket::finish_reduction);
        if let Some(bucket) = self.buckets.get_mut(&stage) {
            bucket.start_reduction();
        }
    }

    /// Joins the reductions of a pass that only other replicas have, or the rest of those of a pass
    /// that has failed.
    pub fn skip_backward(&mut self) {
        let layers = self.architecture().layers - std::mem::take(&mut self.reduced_blocks);
        for layer in (0..layers).rev() {
            self.open(Stage::Block(layer));
            self.close(Stage::Block(layer));
        }
    }

    /// Forgets all passes since [`Self::begin_gradients`]. Every replica does so at once.
    pub fn discard_gradients(&mut self) {
        self.buckets().for_each(Bucket::discard_gradient);
    }

    /// Leaves each bucket's shard of the gradient complete, and returns the norm of them all.
    pub fn finish_gradients(&mut self) -> f64 {
        self.close(Stage::Head);
        self.close(Stage::Embedding);
        self.buckets().for_each(Bucket::finish_reduction);
        self.sum_replicated_gradients();
        let counted = self
            .gradient_pieces()
            .filter(|(shape, _)| !shape.is_replicated() || self.peers.is_first(Group::Tensor));
        let squares = counted.fold(0.0, |sum, (_, piece)| sum + sum_of_squares(&piece));
        self.peers.total(Group::Tensor, self.peers.total(Group::Data, squares)).sqrt()
    }

    fn gradient_pieces(&self) -> impl Iterator<Item = (&Shape, Tensor)> {
        let pieces = self.buckets.values().flat_map(|bucket| bucket.pieces(&bucket.gradient));
        pieces.filter(|(_, span, _)| !span.is_empty()).map(|(shape, _, piece)| (shape, piece))
    }

    /// Gradients that should already be equal are averaged, so that copies cannot drift apart.
    fn sum_replicated_gradients(&self) {
        let workers = self.peers.size(Group::Tensor);
        if workers == 1 {
            return;
        }
        let mut pieces = Vec::new();
        for (shape, mut piece) in self.gradient_pieces().filter(|(shape, _)| shape.is_replicated())
        {
            if shape.split == Split::Copied {
                piece /= workers as f64;
            }
            pieces.push(piece);
        }
        if pieces.is_empty() {
            return;
        }
        let all = Tensor::cat(&pieces, 0);
        self.peers.sum(Group::Tensor, &all);
        let lens: Vec<i64> = pieces.iter().map(|piece| piece.size()[0]).collect();
        for (piece, sum) in pieces.iter_mut().zip(all.split_with_sizes(lens, 0)) {
            piece.copy_(&sum);
        }
    }
}
