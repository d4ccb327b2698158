use std::ops::Range;

use ferl_base::trace;
use tch::{Kind, Tensor};

use super::{packed_tuned, plain};
use crate::backend::Backend;
use crate::flops::matmul_span;
use crate::types::{Heads, Segment};

/// The rows that the last token of `segment` sees, as an index on the device of `beside`.
fn context_index(segment: &Segment, beside: &Tensor) -> Tensor {
    let rows: Vec<i64> = segment.context().flatten().map(|row| row as i64).collect();
    ferl_tensor::vector(&rows, beside.device())
}

fn rows_of(segment: &Segment, x: &Tensor) -> Tensor {
    x.narrow(0, segment.rows.start as i64, segment.rows.len() as i64)
}

/// The multiply-adds of one GEMM over every query and each key that it sees. The forward pass has
/// two such GEMMs, and the backward pass five.
fn multiply_adds(heads: Heads, segments: &[Segment]) -> usize {
    let of_segment = |segment: &Segment| {
        let earlier: usize = segment.prefix.iter().map(Range::len).sum();
        heads.multiply_adds(earlier..earlier + segment.rows.len())
    };
    segments.iter().map(of_segment).sum()
}

pub(super) fn forward_span(heads: Heads, segments: &[Segment]) -> trace::Span {
    matmul_span("attention", 2 * multiply_adds(heads, segments))
}

pub(super) fn backward_span(heads: Heads, segments: &[Segment]) -> trace::Span {
    matmul_span("attention backward", 5 * multiply_adds(heads, segments))
}

/// The attention output [T, H d].
pub fn packed_attention(qkv: &Tensor, heads: Heads, segments: &[Segment]) -> Tensor {
    let _span = forward_span(heads, segments);
    match Backend::of(qkv) {
        Backend::Cpu(isa) => packed_tuned::forward(isa, qkv, heads, segments),
        Backend::Plain => plain_forward(qkv, heads, segments),
    }
}

/// The gradient of `qkv`, from that of the output [T, H d].
pub fn packed_attention_backward(
    d_y: &Tensor,
    qkv: &Tensor,
    heads: Heads,
    segments: &[Segment],
) -> Tensor {
    let _span = backward_span(heads, segments);
    match Backend::of(qkv) {
        Backend::Cpu(isa) => packed_tuned::backward(isa, d_y, qkv, heads, segments),
        Backend::Plain => plain_backward(d_y, qkv, heads, segments),
    }
}

fn plain_forward(qkv: &Tensor, heads: Heads, segments: &[Segment]) -> Tensor {
    let [q, k, v] = plain::split(qkv, heads);
    let outputs: Vec<Tensor> = (segments.iter().flat_map(|segment| segment.split(plain::QUERIES)))
        .map(|piece| {
            let context = context_index(&piece, qkv);
            plain::attend(
                &rows_of(&piece, &q),
                &k.index_select(0, &context),
                &v.index_select(0, &context),
                heads,
            )
        })
        .collect();
    Tensor::cat(&outputs, 0).to_kind(qkv.kind())
}

fn plain_backward(d_y: &Tensor, qkv: &Tensor, heads: Heads, segments: &[Segment]) -> Tensor {
    let d_qkv = ferl_tensor::zeros(qkv.size(), (Kind::Float, qkv.device()));
    let ([q, k, v], [d_q, mut d_k, mut d_v]) =
        (plain::split(qkv, heads), plain::split(&d_qkv, heads));
    for piece in segments.iter().flat_map(|segment| segment.split(plain::QUERIES)) {
        let context = context_index(&piece, qkv);
        let (k, v) = (k.index_select(0, &context), v.index_select(0, &context));
        let parts =
            plain::attend_backward(&rows_of(&piece, d_y), &rows_of(&piece, &q), &k, &v, heads);
        rows_of(&piece, &d_q).copy_(&parts[0]);
        let _ = (d_k.index_add_(0, &context, &parts[1]), d_v.index_add_(0, &context, &parts[2]));
    }
    d_qkv.to_kind(qkv.kind())
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::cpu::Isa;
    use crate::testing::{
        assert_close, assert_rounded, bf16, coarse_noise, noise, seeded, with_threads,
    };

    /// Each segment continues some earlier one from a point inside it, or starts afresh.
    fn tree(shape: &[(usize, usize)]) -> Vec<Segment> {
        let mut segments: Vec<Segment> = Vec::new();
        for &(len, choice) in shape {
            let start = segments.last().map_or(0, |last| last.rows.end);
            let prefix = segments.get(choice % (segments.len() + 1)).map_or(Vec::new(), |parent| {
                let shared = parent.rows.start..parent.rows.start + 1 + choice % parent.rows.len();
                parent.prefix.iter().cloned().chain([shared]).collect()
            });
            segments.push(Segment { rows: start..start + len, prefix });
        }
        segments
    }

    /// torch's own attention under a full mask.
    fn dense(qkv: &Tensor, heads: Heads, segments: &[Segment]) -> Tensor {
        let tokens = qkv.size()[0] as usize;
        let mut sees = vec![false; tokens * tokens];
        for segment in segments {
            for row in segment.rows.clone() {
                segment.context().flatten().for_each(|key| sees[row * tokens + key] = key <= row);
            }
        }
        let mask = Tensor::from_slice(&sees).view([tokens as i64, -1]);
        let [q, k, v] = plain::split(qkv, heads)
            .map(|x| x.unflatten(1, [-1, heads.width as i64]).transpose(0, 1));
        Tensor::scaled_dot_product_attention(&q, &k, &v, Some(&mask), 0.0, false, None, true)
            .transpose(0, 1)
            .flatten(1, 2)
    }

    proptest! {
        #![proptest_config(seeded(16))]

        #[test]
        fn both_versions_agree_with_dense_attention_and_autograd(
            shape in proptest::collection::vec((prop_oneof![6 => 1..70usize, 1 => 257..280usize], 0..1000usize), 1..6),
            key_value in 1..3usize, group in 1..4usize, width in 2..70usize,
        ) {
            let heads = Heads { query: key_value * group, key_value, width };
            let segments = tree(&shape);
            let tokens = shape.iter().map(|(len, _)| len).sum();
            let qkv = noise(1, &[tokens, heads.qkv_width()]);
            let d_y = noise(2, &[tokens, heads.query_width()]);
            let leaf = qkv.copy().set_requires_grad(true);
            let y = dense(&leaf, heads, &segments);
            let d_qkv = Tensor::run_backward(&[(&y * &d_y).sum(None)], &[&leaf], false, false).remove(0);
            assert_close(&plain_forward(&qkv, heads, &segments), &y, 1e-5);
            assert_close(&plain_backward(&d_y, &qkv, heads, &segments), &d_qkv, 1e-5);
            for isa in Isa::available() {
                assert_close(&packed_tuned::forward(isa, &qkv, heads, &segments), &y, 1e-5);
                assert_close(&packed_tuned::backward(isa, &d_y, &qkv, heads, &segments), &d_qkv, 1e-5);
            }
        }
    }

    #[test]
    fn no_bit_of_the_gradient_depends_on_the_threads() {
        let (heads, segments) =
            (Heads { query: 6, key_value: 2, width: 10 }, tree(&[(150, 0), (90, 98), (60, 99)]));
        let (qkv, d_y) =
            (noise(1, &[300, heads.qkv_width()]), noise(2, &[300, heads.query_width()]));
        let [alone, others @ ..] = [1, 3, 7].map(|threads| {
            with_threads(threads, || packed_attention_backward(&d_y, &qkv, heads, &segments))
        });
        assert!(others.iter().all(|gradient| gradient.equal(&alone)));
    }

    #[test]
    fn only_the_keys_that_a_query_sees_are_counted() {
        let heads = Heads { query: 2, key_value: 1, width: 4 };
        assert_eq!(multiply_adds(heads, &tree(&[(3, 0), (2, 4)])), ((1 + 2 + 3) + (3 + 4)) * 8);
    }

    #[test]
    fn bf16_is_attended_in_f32_and_rounded_once() {
        let (heads, segments) =
            (Heads { query: 4, key_value: 2, width: 6 }, tree(&[(60, 0), (9, 40)]));
        let (qkv, d_y) = (
            coarse_noise(1, &[69, heads.qkv_width()]),
            coarse_noise(2, &[69, heads.query_width()]),
        );
        assert_rounded(
            &packed_attention(&bf16(&qkv), heads, &segments),
            &dense(&qkv, heads, &segments),
        );
        assert_rounded(
            &packed_attention_backward(&bf16(&d_y), &bf16(&qkv), heads, &segments),
            &plain_backward(&d_y, &qkv, heads, &segments),
        );
    }
}
