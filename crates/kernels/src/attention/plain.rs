//! Attention of one run of queries over its whole context, in f32 libtorch operators.

use tch::{Kind, Tensor};

use crate::types::Heads;

/// Queries that are scored at once, so that no tokens x tokens buffer exists.
pub const QUERIES: usize = 256;

/// `qkv` as its three parts, each [T, heads * d].
pub fn split(qkv: &Tensor, heads: Heads) -> [Tensor; 3] {
    let widths = [heads.query_width(), heads.key_value_width(), heads.key_value_width()];
    let parts = qkv.split_with_sizes(widths.map(|width| width as i64), 1);
    parts.try_into().expect("three parts")
}

/// [T, heads * d] as [G, heads / G, T, d].
fn by_head(x: &Tensor, heads: Heads) -> Tensor {
    let shape = [heads.key_value as i64, -1, heads.width as i64];
    x.to_kind(Kind::Float).unflatten(1, shape).permute([1, 2, 0, 3])
}

fn by_token(x: &Tensor) -> Tensor {
    x.permute([2, 0, 1, 3]).flatten(1, 3)
}

/// The attention weights, for queries that are those of the context's last tokens.
fn weights(q: &Tensor, k: &Tensor, heads: Heads) -> Tensor {
    let (queries, keys) = (q.size()[2], k.size()[2]);
    let later = ferl_tensor::empty([queries, keys], (Kind::Bool, q.device()))
        .fill_(1)
        .triu(keys - queries + 1);
    (q.matmul(&k.mt()) * heads.scale()).masked_fill(&later, f64::NEG_INFINITY).softmax(-1, None)
}

pub fn attend(q: &Tensor, k: &Tensor, v: &Tensor, heads: Heads) -> Tensor {
    let [q, k, v] = [q, k, v].map(|x| by_head(x, heads));
    by_token(&weights(&q, &k, heads).matmul(&v))
}

/// The gradients of `q`, `k` and `v`.
pub fn attend_backward(
    d_y: &Tensor,
    q: &Tensor,
    k: &Tensor,
    v: &Tensor,
    heads: Heads,
) -> [Tensor; 3] {
    let [d_y, q, k, v] = [d_y, q, k, v].map(|x| by_head(x, heads));
    let weights = weights(&q, &k, heads);
    let d_weights = d_y.matmul(&v.mt());
    let mean = (&d_weights * &weights).sum_dim_intlist(-1, true, None);
    let d_scores = (d_weights - mean) * &weights * heads.scale();
    let over_group = |x: Tensor| x.sum_dim_intlist(1, true, None);
    [
        d_scores.matmul(&k),
        over_group(d_scores.mt().matmul(&q)),
        over_group(weights.mt().matmul(&d_y)),
    ]
    .map(|x| by_token(&x))
}
