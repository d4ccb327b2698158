use ferl_base::trace;
use tch::{Kind, Tensor};

use super::packed_tuned::{self, Mask};
use super::plain;
use crate::backend::Backend;
use crate::flops::matmul_span;
use crate::types::{Heads, Segment};

fn scores(heads: Heads, segments: &[Segment]) -> usize {
    segments.iter().map(|segment| heads.scores(segment.positions())).sum()
}

/// A score takes part in one GEMM over the keys' width, and one over the values'.
pub(super) fn forward_span(heads: Heads, segments: &[Segment]) -> trace::Span {
    matmul_span("attention", (heads.width + heads.value_width) * scores(heads, segments))
}

/// A score takes part in three GEMMs over the keys' width, and two over the values'.
pub(super) fn backward_span(heads: Heads, segments: &[Segment]) -> trace::Span {
    let depth = 3 * heads.width + 2 * heads.value_width;
    matmul_span("attention backward", depth * scores(heads, segments))
}

/// The attention output [T, H e].
pub fn packed_attention(
    qkv: &Tensor,
    sinks: Option<&Tensor>,
    heads: Heads,
    segments: &[Segment],
) -> Tensor {
    let _span = forward_span(heads, segments);
    match Backend::of(qkv) {
        Backend::Cpu(isa) => packed_tuned::forward(isa, qkv, sinks, heads, Mask::Causal(segments)),
        Backend::Plain => plain_forward(qkv, sinks, heads, segments),
    }
}

/// The gradients of `qkv` and of any `sinks`, from that of the output [T, H e].
pub fn packed_attention_backward(
    d_y: &Tensor,
    qkv: &Tensor,
    sinks: Option<&Tensor>,
    heads: Heads,
    segments: &[Segment],
) -> (Tensor, Option<Tensor>) {
    let _span = backward_span(heads, segments);
    match Backend::of(qkv) {
        Backend::Cpu(isa) => {
            packed_tuned::backward(isa, d_y, qkv, sinks, heads, Mask::Causal(segments))
        }
        Backend::Plain => plain_backward(d_y, qkv, sinks, heads, segments),
    }
}

fn rows_of(segment: &Segment, x: &Tensor) -> Tensor {
    x.narrow(0, segment.rows.start as i64, segment.rows.len() as i64)
}

/// The pack in pieces, each with the rows of its context and its operands.
fn plain_runs(
    qkv: &Tensor,
    sinks: Option<&Tensor>,
    heads: Heads,
    segments: &[Segment],
) -> impl Iterator<Item = (Segment, Tensor, plain::Run)> {
    let [q, k, v] = heads.split(qkv);
    let pieces = segments.iter().flat_map(move |segment| {
        segment.split(plain::queries_at_once(heads, segment.positions().end), heads)
    });
    pieces.map(move |piece| {
        let rows = Vec::from_iter(piece.context().flatten().map(|row| row as i64));
        let context = ferl_tensor::vector(&rows, qkv.device());
        let [k, v] = [&k, &v].map(|x| x.index_select(0, &context));
        let run = plain::Run::new([&rows_of(&piece, &q), &k, &v], sinks, heads);
        (piece, context, run)
    })
}

fn plain_forward(
    qkv: &Tensor,
    sinks: Option<&Tensor>,
    heads: Heads,
    segments: &[Segment],
) -> Tensor {
    let outputs = plain_runs(qkv, sinks, heads, segments).map(|(_, _, run)| run.attend());
    Tensor::cat(&Vec::from_iter(outputs), 0).to_kind(qkv.kind())
}

fn plain_backward(
    d_y: &Tensor,
    qkv: &Tensor,
    sinks: Option<&Tensor>,
    heads: Heads,
    segments: &[Segment],
) -> (Tensor, Option<Tensor>) {
    let d_qkv = ferl_tensor::zeros(qkv.size(), (Kind::Float, qkv.device()));
    let ([d_q, mut d_k, mut d_v], mut d_sinks) = (heads.split(&d_qkv), Vec::new());
    for (piece, context, run) in plain_runs(qkv, sinks, heads, segments) {
        let (parts, of_sinks) = run.backward(&rows_of(&piece, d_y));
        rows_of(&piece, &d_q).copy_(&parts[0]);
        let _ = (d_k.index_add_(0, &context, &parts[1]), d_v.index_add_(0, &context, &parts[2]));
        d_sinks.extend(of_sinks);
    }
    (d_qkv.to_kind(qkv.kind()), d_sinks.into_iter().reduce(|sum, part| sum + part))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::super::testing::any_heads;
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

    /// The definition, on a tokens x tokens mask. For ordinary attention it is torch's own.
    fn dense(qkv: &Tensor, sinks: Option<&Tensor>, heads: Heads, segments: &[Segment]) -> Tensor {
        let tokens = qkv.size()[0] as usize;
        let mut sees = vec![false; tokens * tokens];
        for segment in segments {
            for row in segment.rows.clone() {
                let past = Vec::from_iter(segment.context().flatten().filter(|&key| key <= row));
                let seen = past.iter().rev().take(heads.window.unwrap_or(tokens));
                seen.for_each(|key| sees[row * tokens + key] = true);
            }
        }
        let (mask, [q, k, v]) =
            (Tensor::from_slice(&sees).view([tokens as i64, -1]), heads.split(qkv));
        let by_head = |x: Tensor, count: usize| {
            let x = x.unflatten(1, [count as i64, -1]).transpose(0, 1);
            x.repeat_interleave_self_int((heads.query / count) as i64, 0, None)
        };
        let (q, [k, v]) = (by_head(q, heads.query), [k, v].map(|x| by_head(x, heads.key_value)));
        let y = if sinks.is_none() && heads.soft_cap.is_none() {
            Tensor::scaled_dot_product_attention(
                &q,
                &k,
                &v,
                Some(&mask),
                0.0,
                false,
                heads.scale,
                false,
            )
        } else {
            let logits = q.matmul(&k.mt()) * heads.scale;
            let capped = heads.soft_cap.map(|cap| (&logits / cap).tanh() * cap);
            let weights = capped.unwrap_or(logits).to_kind(Kind::Double).exp() * mask;
            let mut total = weights.sum_dim_intlist(-1, true, None);
            total = sinks.iter().fold(total, |total, sinks| total + sinks.exp().view([-1, 1, 1]));
            (weights / total).to_kind(Kind::Float).matmul(&v)
        };
        y.transpose(0, 1).flatten(1, 2)
    }

    proptest! {
        #![proptest_config(seeded(32))]

        #[test]
        fn both_versions_agree_with_dense_attention_and_autograd(
            shape in proptest::collection::vec((prop_oneof![6 => 1..70usize, 1 => 257..280usize], 0..1000usize), 1..6),
            heads in any_heads(1..4), has_sinks: bool,
        ) {
            let segments = tree(&shape);
            let tokens = shape.iter().map(|(len, _)| len).sum();
            let inputs = [noise(1, &[tokens, heads.qkv_width()]), noise(3, &[heads.query]) * 2.0];
            let d_y = noise(2, &[tokens, heads.output_width()]);
            let leaves = inputs.each_ref().map(|input| input.copy().set_requires_grad(true));
            let y = dense(&leaves[0], has_sinks.then_some(&leaves[1]), heads, &segments);
            let leaves = &leaves[..1 + usize::from(has_sinks)];
            let gradients = Tensor::run_backward(&[(&y * &d_y).sum(None)], leaves, false, false);
            let check = |output: Tensor, (d_qkv, d_sinks): (Tensor, Option<Tensor>)| {
                assert_close(&output, &y, 1e-5);
                assert_close(&d_qkv, &gradients[0], 1e-5);
                assert_eq!(d_sinks.is_some(), has_sinks);
                d_sinks.iter().for_each(|d_sinks| assert_close(d_sinks, &gradients[1], 1e-5));
            };
            let (qkv, sinks) = (&inputs[0], has_sinks.then_some(&inputs[1]));
            check(plain_forward(qkv, sinks, heads, &segments), plain_backward(&d_y, qkv, sinks, heads, &segments));
            for isa in Isa::available() {
                let mask = Mask::Causal(&segments);
                let output = packed_tuned::forward(isa, qkv, sinks, heads, mask);
                check(output, packed_tuned::backward(isa, &d_y, qkv, sinks, heads, mask));
            }
        }
    }

    #[test]
    fn no_bit_of_the_gradient_depends_on_the_threads() {
        let (heads, segments) = (Heads::new(6, 2, 10), tree(&[(150, 0), (90, 98), (60, 99)]));
        let (qkv, d_y) =
            (noise(1, &[300, heads.qkv_width()]), noise(2, &[300, heads.output_width()]));
        let sinks = noise(3, &[6]);
        let [alone, others @ ..] = [1, 3, 7].map(|threads| {
            let backward = || packed_attention_backward(&d_y, &qkv, Some(&sinks), heads, &segments);
            let (d_qkv, d_sinks) = with_threads(threads, backward);
            Tensor::cat(&[d_qkv.view(-1), d_sinks.unwrap()], 0)
        });
        assert!(others.iter().all(|gradient| gradient.equal(&alone)));
    }

    #[test]
    fn a_sink_may_take_all_the_weight_or_none() {
        let (heads, segments) = (Heads::new(2, 1, 4), tree(&[(20, 0)]));
        let (qkv, d_y) = (noise(1, &[20, heads.qkv_width()]), noise(2, &[20, 8]));
        let sinks = Tensor::from_slice(&[1e4_f32, -1e4]);
        let y = packed_attention(&qkv, Some(&sinks), heads, &segments);
        assert_close(&y, &plain_forward(&qkv, Some(&sinks), heads, &segments), 1e-5);
        let (d_qkv, d_sinks) =
            packed_attention_backward(&d_y, &qkv, Some(&sinks), heads, &segments);
        assert_close(&d_qkv, &plain_backward(&d_y, &qkv, Some(&sinks), heads, &segments).0, 1e-5);
        assert!(d_sinks.unwrap().equal(&sinks.zeros_like()));
    }

    #[test]
    fn only_the_keys_that_a_query_sees_are_counted() {
        let (heads, segments) = (Heads::new(2, 1, 4), tree(&[(3, 0), (2, 4)]));
        assert_eq!(scores(heads, &segments), ((1 + 2 + 3) + (3 + 4)) * 2);
        let windowed = Heads { window: Some(3), ..heads };
        assert_eq!(scores(windowed, &segments), ((1 + 2 + 3) + (3 + 3)) * 2);
    }

    #[test]
    fn a_piece_reads_no_more_than_its_window() {
        let segment = Segment { rows: 500..900, prefix: vec![0..100, 200..203] };
        let pieces =
            Vec::from_iter(segment.split(16, Heads { window: Some(9), ..Heads::new(2, 1, 4) }));
        assert_eq!(pieces[0].prefix, [95..100, 200..203]);
        assert!(pieces.iter().all(|piece| piece.positions() == (8..24)));
    }

    #[test]
    fn bf16_is_attended_in_f32_and_rounded_once() {
        let (heads, segments) = (Heads::new(4, 2, 6), tree(&[(60, 0), (9, 40)]));
        let (qkv, d_y) = (
            coarse_noise(1, &[69, heads.qkv_width()]),
            coarse_noise(2, &[69, heads.output_width()]),
        );
        assert_rounded(
            &packed_attention(&bf16(&qkv), None, heads, &segments),
            &dense(&qkv, None, heads, &segments),
        );
        assert_rounded(
            &packed_attention_backward(&bf16(&d_y), &bf16(&qkv), None, heads, &segments).0,
            &plain_backward(&d_y, &qkv, None, heads, &segments).0,
        );
    }
}
