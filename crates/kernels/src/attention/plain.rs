//! Attention of one run of queries over its whole context, in f32 libtorch operators.

use tch::{Kind, Tensor};

use crate::types::Heads;

/// The queries that are scored at once in a sequence of `tokens`, so that no tokens x tokens buffer
/// exists. A GPU's learner runs this under a soft cap, so a buffer is also held to about 128 MB.
pub fn queries_at_once(heads: Heads, tokens: usize) -> usize {
    const MAX_SCORES: usize = 1 << 25;
    let keys = tokens.min(heads.window.unwrap_or(tokens));
    (MAX_SCORES / (heads.query * keys).max(1)).clamp(16, 256)
}

/// [T, heads * width] as [G, heads / G, T, width].
fn by_head(x: &Tensor, heads: Heads, width: usize) -> Tensor {
    let shape = [heads.key_value as i64, -1, width as i64];
    x.to_kind(Kind::Float).unflatten(1, shape).permute([1, 2, 0, 3])
}

fn by_token(x: &Tensor) -> Tensor {
    x.permute([2, 0, 1, 3]).flatten(1, 3)
}

/// The queries of a context's last tokens, and the keys and values of all of it.
pub struct Run {
    heads: Heads,
    /// Each [`by_head`].
    qkv: [Tensor; 3],
    /// [G, H / G, 1, 1].
    sinks: Option<Tensor>,
}

impl Run {
    pub fn new([q, k, v]: [&Tensor; 3], sinks: Option<&Tensor>, heads: Heads) -> Self {
        let qkv = [(q, heads.width), (k, heads.width), (v, heads.value_width)]
            .map(|(x, width)| by_head(x, heads, width));
        Self { heads, qkv, sinks: sinks.map(|all| all.view([heads.key_value as i64, -1, 1, 1])) }
    }

    fn logits(&self) -> Tensor {
        let [q, k, _] = &self.qkv;
        let logits = q.matmul(&k.mt()) * self.heads.scale;
        match self.heads.soft_cap {
            Some(cap) => (logits / cap).tanh() * cap,
            None => logits,
        }
    }

    /// The weights of the keys, and those of any sinks [G, H / G, queries, 1].
    fn weights(&self, logits: &Tensor) -> (Tensor, Option<Tensor>) {
        let (_, _, queries, keys) = logits.size4().expect("four dimensions");
        let all = ferl_tensor::empty([queries, keys], (Kind::Bool, logits.device())).fill_(1);
        let mut unseen = all.triu(keys - queries + 1);
        if let Some(window) = self.heads.window {
            unseen = unseen.logical_or(&all.tril(keys - queries - window as i64));
        }
        let logits = logits.masked_fill(&unseen, f64::NEG_INFINITY);
        let Some(sinks) = &self.sinks else { return (logits.softmax(-1, None), None) };
        let sinks = sinks.expand([-1, -1, queries, 1], false);
        let weights = Tensor::cat(&[logits, sinks], -1).softmax(-1, None);
        (weights.narrow(-1, 0, keys), Some(weights.narrow(-1, keys, 1)))
    }

    pub fn attend(&self) -> Tensor {
        by_token(&self.weights(&self.logits()).0.matmul(&self.qkv[2]))
    }

    /// The gradients of the queries, keys and values, and that of any sinks.
    pub fn backward(&self, d_y: &Tensor) -> ([Tensor; 3], Option<Tensor>) {
        let (heads, [q, k, v]) = (self.heads, &self.qkv);
        let (d_y, logits) = (by_head(d_y, heads, heads.value_width), self.logits());
        let (weights, sink_weights) = self.weights(&logits);
        let slopes = heads.soft_cap.map(|cap| 1.0 - (&logits / cap).square());
        drop(logits);
        let d_weights = d_y.matmul(&v.mt());
        let mean = (&d_weights * &weights).sum_dim_intlist(-1, true, None);
        let mut d_scores = (d_weights - &mean) * &weights * heads.scale;
        if let Some(slopes) = slopes {
            d_scores *= slopes;
        }
        let over_group = |x: Tensor| x.sum_dim_intlist(1, true, None);
        let d_qkv = [
            d_scores.matmul(k),
            over_group(d_scores.mt().matmul(q)),
            over_group(weights.mt().matmul(&d_y)),
        ];
        let d_sinks = sink_weights.map(|weights| -(weights * mean).sum_dim_intlist(2, false, None));
        (d_qkv.map(|x| by_token(&x)), d_sinks.map(|d_sinks| d_sinks.view(-1)))
    }
}
