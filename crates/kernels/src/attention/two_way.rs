//! A vision tower's attention on the CPU, in which each patch sees all of its own run: an image, a
//! tile or a window. Its twin is torch's `scaled_dot_product_attention`, which a GPU uses.

use std::ops::Range;

use tch::Tensor;

use super::packed_tuned::{self, Mask};
use crate::cpu::Isa;
use crate::flops::matmul_span;
use crate::types::Heads;

/// The attention output [T, H e]. The `runs` are in order and cover every row of `qkv`.
pub fn two_way_attention(qkv: &Tensor, heads: Heads, runs: &[Range<usize>]) -> Tensor {
    let _span = matmul_span("attention", (heads.width + heads.value_width) * scores(heads, runs));
    packed_tuned::forward(Isa::best(), qkv, None, heads, Mask::TwoWay(runs))
}

/// The gradient of `qkv`, from that of the output [T, H e].
pub fn two_way_attention_backward(
    d_y: &Tensor,
    qkv: &Tensor,
    heads: Heads,
    runs: &[Range<usize>],
) -> Tensor {
    let depth = 3 * heads.width + 2 * heads.value_width;
    let _span = matmul_span("attention backward", depth * scores(heads, runs));
    packed_tuned::backward(Isa::best(), d_y, qkv, None, heads, Mask::TwoWay(runs)).0
}

fn scores(heads: Heads, runs: &[Range<usize>]) -> usize {
    heads.query * runs.iter().map(|run| run.len().pow(2)).sum::<usize>()
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::testing::{assert_close, noise, seeded};

    fn in_torch(qkv: &Tensor, heads: Heads) -> Tensor {
        let by_head = |x: Tensor| x.unflatten(1, [-1, heads.width as i64]).transpose(0, 1);
        let ([q, k, v], mask) = (heads.split(qkv).map(by_head), None::<Tensor>);
        let y = Tensor::scaled_dot_product_attention(&q, &k, &v, mask, 0.0, false, None, true);
        y.transpose(0, 1).flatten(1, 2)
    }

    proptest! {
        #![proptest_config(seeded(16))]

        #[test]
        fn agrees_with_torch_on_each_run(
            lengths in proptest::collection::vec(1..130usize, 1..5),
            key_value in 1..3usize, group in 1..3usize, width in 2..90usize,
        ) {
            let (heads, mut end) = (Heads::new(key_value * group, key_value, width), 0);
            let runs = Vec::from_iter(lengths.iter().map(|len| { end += len; end - len..end }));
            let (qkv, d_y) = (noise(1, &[end, heads.qkv_width()]), noise(2, &[end, heads.output_width()]));
            let leaf = qkv.copy().set_requires_grad(true);
            let own = |run: &Range<usize>| leaf.narrow(0, run.start as i64, run.len() as i64);
            let y = Tensor::cat(&Vec::from_iter(runs.iter().map(|run| in_torch(&own(run), heads))), 0);
            let d_qkv = Tensor::run_backward(&[(&y * &d_y).sum(None)], &[&leaf], false, false);
            assert_close(&two_way_attention(&qkv, heads, &runs), &y, 1e-5);
            assert_close(&two_way_attention_backward(&d_y, &qkv, heads, &runs), &d_qkv[0], 1e-5);
        }
    }
}
