//! torch's flash attention, on runs of queries that are each the last tokens of their own context.
//!
//! That is the causal mask of its CUDA kernel, which aligns bottom-right. It has no block table, so
//! the keys and values of a shared prefix are gathered again for each run that sees them. It has no
//! soft cap either. Sinks, and values of another width than keys, are added around it.

mod varlen;

use std::ops::Range;

use tch::{Device, Kind, Tensor};

pub use self::varlen::{Saved, Varlen};
use super::dispatcher::{self, Value};
use super::driver::fail;
use super::{Gpu, Kernel};
use crate::types::Heads;

/// The most keys and runs in one call, which bound its memory. The backward pass has a key's
/// gradient for every query head, and pads each run by 128 queries.
const MAX_KEYS: usize = 1 << 16;
const MAX_RUNS: usize = 256;

pub fn is_available(heads: Heads, (kind, device): (Kind, Device)) -> bool {
    let suits = kind == Kind::BFloat16 && heads.widths_suit(256) && heads.soft_cap.is_none();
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

/// What the backward operator needs beside the output: the logsumexp [H, queries] and two unused
/// states.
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

/// The queries [T, H, d], keys [T, G, d] and values [T, G, e] in `qkv`, as views.
pub fn by_head(qkv: &Tensor, heads: Heads) -> [Tensor; 3] {
    let [q, k, v] = heads.split(qkv);
    [(q, heads.query), (k, heads.key_value), (v, heads.key_value)]
        .map(|(x, count)| x.unflatten(1, [count as i64, -1]))
}

/// The operator has one width for all its tensors. Zeros fill the narrower, and change no result.
fn padded(x: &Tensor, heads: Heads) -> Tensor {
    match heads.width.max(heads.value_width) as i64 - x.size()[2] {
        0 => x.shallow_clone(),
        missing => x.constant_pad_nd([0, missing]),
    }
}

/// How far a query sees to its left, and to its right.
fn window_sides(heads: Heads) -> [Option<i64>; 2] {
    let left = heads.window.map(|window| window.min(i32::MAX as usize) as i64 - 1);
    [left, left.map(|_| 0)]
}

impl Call {
    pub fn queries(&self, all: &Tensor) -> Tensor {
        part(all, &self.queries)
    }

    pub fn keys(&self, all: &Tensor) -> Tensor {
        part(all, &self.keys)
    }

    /// The output [queries, H, e], of operands that are laid out [`by_head`].
    ///
    /// A sink only adds to the softmax's denominator, so it shrinks the output and raises the
    /// logsumexp. The backward operator rebuilds the weights from those two, and so needs no more.
    pub fn forward(
        &self,
        qkv: [&Tensor; 3],
        sinks: Option<&Tensor>,
        heads: Heads,
    ) -> (Tensor, State) {
        let (output, mut state) = self.operator(&qkv.map(|x| padded(x, heads)), heads);
        let mut output = output.narrow(2, 0, heads.value_width as i64);
        if let Some(sinks) = sinks {
            let with_sinks = state[0].logaddexp(&sinks.unsqueeze(1));
            output *= (&state[0] - &with_sinks).exp().tr().unsqueeze(2);
            state[0] = with_sinks;
        }
        (output, state)
    }

    fn operator(&self, [q, k, v]: &[Tensor; 3], heads: Heads) -> (Tensor, State) {
        let [dropout, is_causal, debug_mask] =
            [Value::Float(0.0), Value::Bool(true), Value::Bool(false)];
        let starts = [&self.query_starts, &self.key_starts].map(Value::Tensor);
        let (scale, sides) =
            (Value::Float(heads.scale), window_sides(heads).map(|side| side.map(Value::Int)));
        let [left, right] =
            sides.each_ref().map(|side| side.as_ref().map_or(Value::None, Value::Some));
        let [used_keys, alibi] = [Value::None; 2];
        let arguments = [
            Value::Tensor(q),
            Value::Tensor(k),
            Value::Tensor(v),
            Value::Some(&starts[0]),
            Value::Some(&starts[1]),
            Value::Int(self.most_queries),
            Value::Int(self.most_keys),
            dropout,
            is_causal,
            debug_mask,
            Value::Some(&scale),
            left,
            right,
            used_keys,
            alibi,
        ];
        // SAFETY: that is the schema in torch 2.11, the only version that ferl loads with.
        let results = unsafe { dispatcher::call(c"aten::_flash_attention_forward", &arguments) };
        let Some([output, log_totals, seed, unused, _debug_mask]) = results else {
            // If memory was the cause, asking for as much again fails with torch's own words.
            drop((q.empty_like(), ferl_tensor::empty(&q.size()[..2], (Kind::Float, q.device()))));
            fail("torch's flash attention failed, and has printed why".into());
        };
        (output, [log_totals, seed, unused])
    }

    /// The gradients of the operands, from the output `y` and its gradient.
    fn backward(
        &self,
        [d_y, y]: [&Tensor; 2],
        [q, k, v]: [&Tensor; 3],
        [log_totals, seed, unused]: &State,
        heads: Heads,
    ) -> [Tensor; 3] {
        let ([d_y, y, q, k, v], [left, right]) =
            ([d_y, y, q, k, v].map(|x| padded(x, heads)), window_sides(heads));
        let (d_q, d_k, d_v) = Tensor::internal_flash_attention_backward(
            &d_y,
            &q,
            &k,
            &v,
            &y,
            log_totals,
            &self.query_starts,
            &self.key_starts,
            self.most_queries,
            self.most_keys,
            0.0,
            true,
            seed,
            unused,
            heads.scale,
            left,
            right,
        );
        [(d_q, heads.width), (d_k, heads.width), (d_v, heads.value_width)]
            .map(|(x, width)| x.narrow(2, 0, width as i64))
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
