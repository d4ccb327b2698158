//! The likeliest tokens at a position, beside the one that was drawn.

use ferl_kernels::{Draw, Sampled};
use ferl_protocol::Alternatives;
use tch::Tensor;

/// The `count` likeliest tokens of `row` in `logits` [T, V]. `count` is at most V.
pub fn likeliest(
    logits: &Tensor,
    row: usize,
    count: usize,
    draw: &Draw,
    drawn: &Sampled,
) -> Alternatives {
    if count == 0 {
        return Vec::new();
    }
    let logits = logits.get(row as i64);
    let (top, ids) = logits.topk(count as i64, 0, true, true);
    // Measured from the drawn token, they need no second softmax and agree with it to the bit.
    let gaps = Vec::<f32>::try_from(top - logits.get(drawn.token.into())).expect("f32 logits");
    let ids = Vec::<i64>::try_from(ids).expect("i64 indices");
    let temperature = if draw.temperature == 0.0 { 1.0 } else { draw.temperature };
    (ids.into_iter().zip(gaps))
        .map(|(id, gap)| (id as u32, (drawn.log_prob + gap / temperature).min(0.0)))
        .collect()
}
