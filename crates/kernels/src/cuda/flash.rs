//! torch's flash attention, on runs of queries that are each the last tokens of their own context.
//!
//! That is the causal mask of its CUDA kernel, which aligns bottom-right. It has no block table, so
//! the keys and values of a shared prefix are gathered again for each run that sees them.

use std::ops::Range;

use tch::{Device, Kind, Tensor};

use super::dispatcher::{self, Value};
use super::driver::fail;
use super::launch::options;
use super::{Gpu, Kernel};
use crate::types::{Heads, Segment};

/// The most keys and runs in one call, which bound its memory. The backward pass has a key's
/// gradient for every query head, and pads each run by 128 queries.
const MAX_KEYS: usize = 1 << 16;
const MAX_RUNS: usize = 256;

pub fn is_available(heads: Heads, (kind, device): (Kind, Device)) -> bool {
    let suits = kind == Kind::BFloat16 && heads.width.is_multiple_of(8) && heads.width <= 256;
    suits && Gpu::trusting(Kernel::FlashAttention, device).is_some()
}

/// One call of variable-length flash attention, on consecutive runs.
pub struct Call {
    /// This call's range among the queries of all runs, end to end. `keys` is the same for keys.
    queries: Range<usize>,
    keys: Range<usize>,
    query_starts: Tensor,
    key_starts: Tensor,
    most_queries: i64,
    most_keys: i64,
}

/// What the backward operator needs beside the output: the logsumexp and two unused states.
type State = [Tensor; 3];

/// Groups runs into calls. Each of `runs` is a number of queries and a number of keys.
pub fn calls(mut runs: &[(usize, usize)], device: Device) -> Vec<Call> {
    let mut calls: Vec<Call> = Vec::new();
    while !runs.is_empty() {
        let key_ends = runs.iter().take(MAX_RUNS).scan(0, |end, run| {
            *end += run.1;
            Some(*end)
        });
        let count = key_ends.take_while(|&end| end <= MAX_KEYS).count().max(1);
        let (queries, keys): (Vec<_>, Vec<_>) = runs[..count].iter().copied().unzip();
        runs = &runs[count..];
        let before = calls.last().map_or((0, 0), |call| (call.queries.end, call.keys.end));
        let starts = |lengths: &[usize]| {
            let mut starts = vec![0];
            lengths.iter().for_each(|&len| starts.push(starts[starts.len() - 1] + len as i32));
            ferl_tensor::vector(&starts, device)
        };
        // At 1, torch takes a path for decoding, whose logsumexp has another layout.
        let most = |lengths: &[usize]| lengths.iter().copied().fold(2, usize::max) as i64;
        calls.push(Call {
            queries: before.0..before.0 + queries.iter().sum::<usize>(),
            keys: before.1..before.1 + keys.iter().sum::<usize>(),
            query_starts: starts(&queries),
            key_starts: starts(&keys),
            most_queries: most(&queries),
            most_keys: most(&keys),
        });
    }
    calls
}

fn part(all: &Tensor, rows: &Range<usize>) -> Tensor {
    all.narrow(0, rows.start as i64, rows.len() as i64)
}

impl Call {
    pub fn queries(&self, all: &Tensor) -> Tensor {
        part(all, &self.queries)
    }

    pub fn keys(&self, all: &Tensor) -> Tensor {
        part(all, &self.keys)
    }

    /// `q` is [queries, H, d], as is the output. `k` and `v` are [keys, G, d].
    pub fn forward(&self, q: &Tensor, k: &Tensor, v: &Tensor) -> (Tensor, State) {
        let [dropout, is_causal, debug_mask] =
            [Value::Float(0.0), Value::Bool(true), Value::Bool(false)];
        let mut arguments = vec![
            Value::Tensor(q),
            Value::Tensor(k),
            Value::Tensor(v),
            Value::SomeTensor(&self.query_starts),
            Value::SomeTensor(&self.key_starts),
            Value::Int(self.most_queries),
            Value::Int(self.most_keys),
            dropout,
            is_causal,
            debug_mask,
        ];
        // The scale (1 / sqrt(d)), the window's two sides, `seqused_k` and ALiBi.
        arguments.extend([Value::None; 5]);
        // SAFETY: that is the schema in torch 2.11, the only version that ferl loads with.
        let results = unsafe { dispatcher::call(c"aten::_flash_attention_forward", &arguments) };
        let Some([output, log_totals, seed, unused, _debug_mask]) = results else {
            // If memory was the cause, asking for as much again fails with torch's own words.
            drop((q.empty_like(), ferl_tensor::empty(&q.size()[..2], (Kind::Float, q.device()))));
            fail("torch's flash attention failed, and has printed why".into());
        };
        (output, [log_totals, seed, unused])
    }
}

/// A pack's segments as variable-length flash attention takes them, uploaded once for all layers.
pub struct Varlen {
    heads: Heads,
    calls: Vec<Call>,
    /// The rows that each segment sees, end to end.
    contexts: Tensor,
}

/// What a layer's backward pass needs of its forward pass.
pub struct Saved {
    pub output: Tensor,
    states: Vec<State>,
}

impl Varlen {
    pub fn new(heads: Heads, segments: &[Segment], options: (Kind, Device)) -> Option<Self> {
        if !is_available(heads, options) || segments.is_empty() {
            return None;
        }
        let keys = |segment: &Segment| segment.context().map(|rows| rows.len()).sum();
        let runs: Vec<_> =
            segments.iter().map(|segment| (segment.rows.len(), keys(segment))).collect();
        let rows = segments.iter().flat_map(Segment::context).flatten().map(|row| row as i64);
        let contexts = ferl_tensor::vector(&Vec::from_iter(rows), options.1);
        Some(Self { heads, calls: calls(&runs, options.1), contexts })
    }

    /// The queries [T, H, d] and the keys beside the values [T, 2G, d], as views.
    fn split(&self, qkv: &Tensor) -> (Tensor, Tensor) {
        let (all, queries) = (self.by_head(qkv), self.heads.query as i64);
        (all.narrow(1, 0, queries), all.narrow(1, queries, 2 * self.heads.key_value as i64))
    }

    fn by_head(&self, x: &Tensor) -> Tensor {
        x.unflatten(1, [-1, self.heads.width as i64])
    }

    fn keys_and_values(&self, call: &Call, both: &Tensor) -> Vec<Tensor> {
        both.index_select(0, &call.keys(&self.contexts)).chunk(2, 1)
    }

    pub fn forward(&self, qkv: &Tensor) -> Saved {
        let (q, both) = self.split(qkv);
        let results = self.calls.iter().map(|call| {
            let context = self.keys_and_values(call, &both);
            call.forward(&call.queries(&q), &context[0], &context[1])
        });
        let (mut outputs, states): (Vec<_>, _) = results.unzip();
        let output = if outputs.len() == 1 { outputs.remove(0) } else { Tensor::cat(&outputs, 0) };
        Saved { output: output.flatten(1, 2), states }
    }

    pub fn backward(&self, d_y: &Tensor, qkv: &Tensor, saved: &Saved) -> Tensor {
        let d_qkv = ferl_tensor::empty(qkv.size(), options(qkv));
        let ((q, both), (d_q, mut d_both)) = (self.split(qkv), self.split(&d_qkv));
        // A prefix gets a gradient from every run that sees it.
        let mut sums = ferl_tensor::zeros(both.size(), (Kind::Float, qkv.device()));
        for (call, [log_totals, seed, unused]) in self.calls.iter().zip(&saved.states) {
            let context = self.keys_and_values(call, &both);
            let (d_queries, d_keys, d_values) = Tensor::internal_flash_attention_backward(
                &call.queries(&self.by_head(d_y)),
                &call.queries(&q),
                &context[0],
                &context[1],
                &call.queries(&self.by_head(&saved.output)),
                log_totals,
                &call.query_starts,
                &call.key_starts,
                call.most_queries,
                call.most_keys,
                0.0,
                true,
                seed,
                unused,
                None,
                None,
                None,
            );
            call.queries(&d_q).copy_(&d_queries);
            let d_context = Tensor::cat(&[d_keys, d_values], 1).to_kind(Kind::Float);
            let _ = sums.index_add_(0, &call.keys(&self.contexts), &d_context);
        }
        d_both.copy_(&sums);
        d_qkv
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn calls_cover_every_run_within_their_bounds() {
        let runs =
            [vec![(9, MAX_KEYS + 1), (2, MAX_KEYS - 3)], vec![(1, 3); MAX_RUNS + 2]].concat();
        let calls = calls(&runs, Device::Cpu);
        let queries: Vec<_> = calls.iter().map(|call| call.queries.clone()).collect();
        assert_eq!(queries, [0..9, 9..12, 12..12 + MAX_RUNS, 12 + MAX_RUNS..13 + MAX_RUNS]);
        assert_eq!(calls[1].keys, MAX_KEYS + 1..2 * MAX_KEYS + 1);
        assert_eq!(Vec::<i32>::try_from(&calls[1].query_starts).unwrap(), [0, 2, 3]);
        assert_eq!((calls[3].most_queries, calls[3].most_keys), (2, 3));
    }
}
