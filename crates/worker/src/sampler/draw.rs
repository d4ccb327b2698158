//! From logits to tokens, without leaving the device.

use ferl_kernels::{mask_padding, sample};
use ferl_params::ProcessGroups;
use tch::{Device, Kind, Tensor};

/// The padding ids [P], on the worker's device: rows of the embedding that no token of the
/// tokenizer stands for.
#[derive(Default)]
pub struct Padding(Option<Tensor>);

impl Clone for Padding {
    fn clone(&self) -> Self {
        Self(self.0.as_ref().map(Tensor::shallow_clone))
    }
}

impl Padding {
    pub fn new(ids: &[u32], device: Device) -> Self {
        let ids = Vec::from_iter(ids.iter().map(|&id| i64::from(id)));
        Self((!ids.is_empty()).then(|| ferl_tensor::vector(&ids, device)))
    }

    pub fn count(&self) -> usize {
        self.0.as_ref().map_or(0, Tensor::numel)
    }
}

/// [`sample`], with each row drawn by one worker of the replica for all. They get the same tokens,
/// and so the same schedule.
pub fn draw(
    process_groups: &ProcessGroups,
    logits: &Tensor,
    draws: &Tensor,
    padding: &Padding,
) -> Tensor {
    let count = logits.size()[0] as usize;
    let rows = process_groups.rank.share(count);
    let own = |all: &Tensor| all.narrow(0, rows.start as i64, rows.len() as i64);
    process_groups.join(&sample(&mut own(logits), &own(draws), padding.0.as_ref()), 0, count)
}

/// The likeliest tokens of each row of `logits` [T, V], as many as `counts` says. The f32 vectors
/// hold, row after row, the ids and then how far their logits are above that of the `sampled` token.
/// Measured so, they need no second softmax and agree with its log-prob to the bit.
pub fn alternatives(
    logits: &Tensor,
    sampled: &Tensor,
    counts: &[usize],
    padding: &Padding,
) -> Vec<Tensor> {
    let (mut vectors, mut first) = (Vec::new(), 0);
    for run in counts.chunk_by(|a, b| a == b) {
        let (count, rows) = (run[0] as i64, run.len() as i64);
        if count > 0 {
            let mut logits = logits.narrow(0, first, rows);
            padding.0.iter().for_each(|ids| mask_padding(&mut logits, ids));
            let (top, ids) = logits.topk(count, 1, true, true);
            let tokens = sampled.narrow(0, first, rows).narrow(1, 0, 1).to_kind(Kind::Int64);
            let gaps = top - logits.gather(1, &tokens, false);
            vectors.push(Tensor::cat(&[ids.to_kind(Kind::Float), gaps], 1).view(-1));
        }
        first += rows;
    }
    vectors
}
