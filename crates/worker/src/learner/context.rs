//! A context worker's part of a pack: its rows in the backbone, and its outputs in the head.
//!
//! Outputs gather where responses are, and the head's work goes by a run of responses at a time. So
//! they are dealt out like cards, output o to worker o mod C, which divides every run evenly.

use std::ops::Range;

use ferl_model::{Input, Model, RowShare};
use ferl_params::ProcessGroups;
use ferl_protocol::{Axis, Output, Scores};
use tch::{Kind, Tensor};

use super::pack::Pack;

impl Pack<'_> {
    /// The rows that this worker computes. Its outputs are those on its rows, in the order in which
    /// [`Deal::to_head`] sends them. If there are none, a filler gives the last layer a row.
    pub fn own_input(&self, model: &Model) -> Input {
        let (share, Input { tokens, positions, .. }) = (self.row_share(model), &self.input);
        let (rows, workers) = (share.computed(), share.split.workers);
        let outputs = (0..workers).flat_map(|worker| self.sent_to(worker, share));
        let mut outputs = Vec::from_iter(outputs.map(|row| row - rows.start as u32));
        if outputs.is_empty() && !share.is_whole() {
            outputs.push(0);
        }
        Input { tokens: tokens[rows.clone()].into(), positions: positions[rows].into(), outputs }
    }

    /// The row of each output that is dealt to `worker`.
    fn dealt_to(&self, worker: usize, share: RowShare) -> impl Iterator<Item = u32> {
        self.input.outputs.iter().copied().skip(worker).step_by(share.split.workers)
    }

    /// Those of them that `share` owns.
    fn sent_to(&self, worker: usize, share: RowShare) -> impl Iterator<Item = u32> {
        let owned = share.owned();
        self.dealt_to(worker, share).filter(move |&row| owned.contains(&(row as usize)))
    }
}

/// Deals one pack's outputs out among the context workers. All of it is free for one worker.
pub struct Deal {
    groups: ProcessGroups,
    share: RowShare,
    has_softmax: bool,
    /// The outputs that go to each worker, and those that come from each.
    sent: Vec<usize>,
    received: Vec<usize>,
    /// For each output that arrives, its index among those that are dealt to this worker.
    arrivals: Vec<i64>,
    /// The token that each of those predicts.
    pub targets: Vec<u32>,
}

impl Deal {
    pub fn new(model: &Model, pack: &Pack) -> Self {
        let share @ RowShare { split, worker } = pack.row_share(model);
        let mut arrivals = vec![Vec::new(); split.workers];
        for (row, index) in pack.dealt_to(worker, share).zip(0..) {
            arrivals[split.owner(row as usize)].push(index);
        }
        Self {
            groups: model.process_groups().clone(),
            share,
            has_softmax: model.params.output == Output::Tokens,
            sent: (0..split.workers).map(|to| pack.sent_to(to, share).count()).collect(),
            received: arrivals.iter().map(Vec::len).collect(),
            arrivals: arrivals.concat(),
            targets: pack.targets.iter().copied().skip(worker).step_by(split.workers).collect(),
        }
    }

    pub fn workers(&self) -> usize {
        self.share.split.workers
    }

    /// The indices of this worker's outputs among these of the pack.
    pub fn own(&self, outputs: &Range<usize>) -> Range<usize> {
        let before = |end: usize| end.saturating_sub(self.share.worker).div_ceil(self.workers());
        before(outputs.start)..before(outputs.end)
    }

    /// From the final `hidden` states of [`Pack::own_input`] to those of [`Self::targets`].
    pub fn to_head(&self, hidden: &Tensor) -> Tensor {
        if self.share.is_whole() {
            return hidden.shallow_clone();
        }
        let sent = hidden.narrow(0, 0, self.sent.iter().sum::<usize>() as i64);
        let arrived = self.groups.all_to_all(Axis::Context, &sent, &self.sent, &self.received);
        let places = ferl_tensor::vector(&self.arrivals, hidden.device());
        arrived.empty_like().index_copy_(0, &places, &arrived)
    }

    /// The backward pass of [`Self::to_head`].
    pub fn to_backbone(&self, d_dealt: Tensor) -> Tensor {
        if self.share.is_whole() {
            return d_dealt;
        }
        let sent = d_dealt.index_select(0, &ferl_tensor::vector(&self.arrivals, d_dealt.device()));
        drop(d_dealt);
        let d_hidden = self.groups.all_to_all(Axis::Context, &sent, &self.received, &self.sent);
        match d_hidden.size()[..] {
            [0, width] => ferl_tensor::zeros([1, width], (sent.kind(), sent.device())),
            _ => d_hidden,
        }
    }

    /// The scores of these `outputs` of the pack, from those of each worker's [own](Self::own).
    pub fn gather(&self, outputs: &Range<usize>, own: Scores) -> Scores {
        if self.share.is_whole() || outputs.is_empty() {
            return own;
        }
        let (workers, most) = (self.workers(), outputs.len().div_ceil(self.workers()));
        let columns = [own.values, own.entropy, own.sum_pi_squared];
        let count = if self.has_softmax { columns.len() } else { 1 };
        let padded = columns.into_iter().take(count).flat_map(|mut column| {
            column.resize(most, 0.0);
            column.into_iter().map(f64::from)
        });
        let all = self.groups.all_gather_scalars(Axis::Context, &Vec::from_iter(padded));
        let [values, entropy, sum_pi_squared] = [0, 1, 2].map(|column| {
            let of = |output: usize| {
                let (worker, index) = (output % workers, (output - outputs.start) / workers);
                all[(worker * count + column) * most + index] as f32
            };
            if column < count { outputs.clone().map(of).collect() } else { Vec::new() }
        });
        Scores { values, entropy, sum_pi_squared }
    }

    /// This worker's of `all`, which has one item for each output of the pack from `first` on.
    pub fn select<T>(&self, first: usize, all: impl Iterator<Item = T>) -> Vec<T> {
        let is_own = |output: usize| output % self.workers() == self.share.worker;
        all.zip(first..).filter_map(|(item, output)| is_own(output).then_some(item)).collect()
    }
}

/// From each worker's expert ids [computed rows, K] to those of the whole pack [T, K]. Only the
/// first worker gets them, since it alone replies.
pub fn routes_on_first(groups: &ProcessGroups, share: RowShare, own: Tensor) -> Option<Tensor> {
    if share.is_whole() {
        return Some(own);
    }
    let (is_first, owned) = (share.worker == 0, share.owned().len());
    let mut sent = vec![0; share.split.workers];
    sent[0] = owned;
    let received = Vec::from_iter(share.split.lens().map(|rows| if is_first { rows } else { 0 }));
    let own = own.narrow(0, 0, owned as i64).to_kind(Kind::Float);
    let all = groups.all_to_all(Axis::Context, &own, &sent, &received);
    is_first.then(|| all.to_kind(Kind::Int16))
}
