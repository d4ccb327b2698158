//! The cases for a mixture of experts.

use tch::{Kind, Tensor};

use super::Case;
use crate::Dispatch;

const EXPERTS: usize = 6;
const TOP_K: usize = 2;

impl Case {
    /// Every token chooses expert 4, and none chooses 0 or 5.
    fn dispatch(self, tokens: usize) -> Dispatch {
        let ids = (0..tokens as i64).flat_map(|token| [4, 1 + token * token % 7 % 3]);
        let ids = ferl_tensor::vector(&Vec::from_iter(ids), self.device);
        Dispatch::new(&ids.view([-1, TOP_K as i64]), EXPERTS)
    }

    pub(super) fn sort(self) -> Vec<Tensor> {
        let lists = [1, 701].map(|tokens| {
            let Dispatch { offsets, slots, tokens, rows, .. } = self.dispatch(tokens);
            [offsets, slots, tokens, rows].map(|list| list.to_kind(Kind::Float))
        });
        lists.into_iter().flatten().collect()
    }

    /// Products in the shapes of an expert and of an adapter's second factor, and their sums.
    pub(super) fn experts(self) -> Vec<Tensor> {
        let (tokens, rows) = (37, 37 * TOP_K);
        let dispatch = self.dispatch(tokens);
        let operands = |outputs, depth| {
            let weights = self.noise(1, &[EXPERTS, outputs, depth]);
            (self.noise(2, &[rows, depth]), weights.transpose(1, 2))
        };
        let ((x, weights), (low_rank, factor)) = (operands(19, 136), operands(3, 36));
        let sum = self.noise(3, &[rows, 24]) * 8.0;
        crate::add_grouped_matmul(&mut sum.narrow(1, 2, 19), &x, &weights, &dispatch);
        let shares = self.wide().noise(4, &[tokens, TOP_K]);
        vec![
            sum,
            crate::grouped_matmul(&low_rank, &factor, &dispatch),
            dispatch.combine(&x, Some(&shares)),
            dispatch.permute(&dispatch.combine(&x, None)),
        ]
    }
}
