//! Continuous batching: which tokens the next pass computes. It sees no tensors.
//!
//! A pass is [scheduled](Scheduler::schedule), [launched](Scheduler::launch) and later
//! [recorded](Scheduler::record). The next may be scheduled before that, as in vLLM's asynchronous
//! scheduling: each token in flight has a placeholder, and is assumed not to be a stop token.

mod admission;
mod retained;
mod sequence;
mod waiting;

use std::collections::HashSet;

use ferl_base::{Error, Result};
use ferl_kernels::Sampled;
use ferl_model::Reach;
use ferl_protocol::{Alternatives, Completion, Generate, SamplerLimits, Token};

use self::retained::Retained;
use self::sequence::Placeholder;
pub use self::sequence::Sequence;
use self::waiting::Waiting;
use super::cache_manager::{BlockCopy, CacheManager, Shortage};
use crate::visual::Placement;

/// The work of one pass.
pub struct Batch<'a> {
    /// The blocks to copy first, for samples about to write into a block that they share.
    pub copies: Vec<BlockCopy>,
    pub sequences: Vec<&'a Sequence>,
}

impl Batch<'_> {
    pub fn token_count(&self) -> usize {
        self.sequences.iter().map(|sequence| sequence.planned.len()).sum()
    }
}

/// The number of a pass that was launched.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct PassId(u64);

pub struct Scheduler {
    limits: SamplerLimits,
    cache: CacheManager,
    waiting: Waiting,
    /// The running sequences, oldest first. When blocks run out, the youngest is preempted and
    /// later computed anew.
    running: Vec<Sequence>,
    /// Finished turns that keep their blocks, until any other sequence needs those.
    retained: Retained,
    /// Tokens for requests that stream them, until the driver takes them.
    reported: Vec<Token>,
    /// The last number that was given to a pass or a sequence.
    last_id: u64,
}

impl Scheduler {
    pub fn new(limits: SamplerLimits) -> Self {
        Self {
            limits,
            cache: CacheManager::default(),
            waiting: Waiting::default(),
            running: Vec::new(),
            retained: Retained::default(),
            reported: Vec::new(),
            last_id: 0,
        }
    }

    /// Starts on a new cache, given the blocks of each of its groups. No block may be in use.
    pub fn use_cache(&mut self, groups: &[(Reach, usize)]) {
        self.cache = CacheManager::new(groups);
    }

    pub fn is_idle(&self) -> bool {
        self.waiting.first().is_none() && self.running.is_empty()
    }

    pub fn submit(&mut self, request: Generate, placement: Placement, records_routes: bool) {
        self.enqueue(Sequence::new(request, placement, records_routes));
    }

    /// Queues a sequence. A group of more samples than a pass takes is queued as several.
    fn enqueue(&mut self, mut sequence: Sequence) {
        for samples in std::mem::take(&mut sequence.samples).chunks(self.limits.max_sequences) {
            self.waiting.push_back(Sequence { samples: samples.to_vec(), ..sequence.clone() });
            (sequence.computed, sequence.recomputed) = (0, 0);
        }
    }

    /// Preempts every sequence, because the KV cache's content is lost. They go on under `limits`.
    pub fn restart(&mut self, limits: SamplerLimits) {
        self.limits = limits;
        self.retained.forget(&mut self.cache, ..);
        while !self.running.is_empty() {
            self.preempt_youngest();
        }
        let mut waiting = std::mem::take(&mut self.waiting);
        while let Some(first) = waiting.first() {
            self.enqueue(waiting.remove(first));
        }
    }

    pub fn abort(&mut self, requests: &[u64]) {
        for &request in requests {
            self.waiting.retain_of(request, |_| false);
            self.retained.forget(&mut self.cache, (request, 0)..=(request, usize::MAX));
        }
        let requests: HashSet<_> = requests.iter().collect();
        self.retain_running(|sequence| !requests.contains(&sequence.request));
    }

    pub fn abort_sample(&mut self, request: u64, sample: usize) {
        let name = (request, sample);
        if let Some(index) =
            self.running.iter().position(|sequence| sequence.sample_id() == Some(name))
        {
            let mut sequence = self.running.remove(index);
            return self.retire(&mut sequence);
        }
        let has_others = |sequence: &mut Sequence| {
            sequence.samples.retain(|&(index, _)| index != sample);
            !sequence.samples.is_empty()
        };
        self.waiting.retain_of(request, has_others);
        self.retain_running(|sequence| sequence.request != request || has_others(sequence));
    }

    fn retain_running(&mut self, keeps: impl Fn(&mut Sequence) -> bool) {
        for sequence in self.running.extract_if(.., |sequence| !keeps(sequence)) {
            self.cache.release(sequence.tables);
        }
    }

    /// Frees the blocks of a sample that has ended, or retains them for its episode's next turn.
    fn retire(&mut self, sequence: &mut Sequence) {
        let tables = std::mem::take(&mut sequence.tables);
        let Some(name) = sequence.sample_id().filter(|_| sequence.keep) else {
            return self.cache.release(tables);
        };
        // A pass in flight may have been fed the stop token, which a state cannot give back.
        let length = tables.rewound(sequence.planned.end).map_or(tables.length, |it| it.length);
        self.retained.add(&mut self.cache, name, &sequence.tokens[..length], tables);
    }

    pub fn take_reported(&mut self) -> Vec<Token> {
        std::mem::take(&mut self.reported)
    }

    /// Sets `planned` and `tables` of every running sequence. At most one pass is in flight, and the
    /// batch is empty only if one is, or if nothing is left to do.
    pub fn schedule(&mut self) -> Batch<'_> {
        let mut copies = Vec::new();
        let mut prefill_left = self.limits.max_prefill_tokens;
        let mut index = 0;
        let mut has_preempted = false;
        while index < self.running.len() || (!has_preempted && prefill_left > 0 && self.admit()) {
            let Err(shortage) = self.plan_sequence(index, &mut prefill_left, &mut copies) else {
                index += 1;
                continue;
            };
            if !self.evict(shortage) {
                self.preempt_youngest();
                has_preempted = true;
            }
        }
        let sequences = self.running.iter().filter(|sequence| !sequence.planned.is_empty());
        Batch { copies, sequences: sequences.collect() }
    }

    /// Starts the sequences that fit, as if all but the last token of each were computed.
    pub fn skip_prefill(&mut self) {
        while self.admit() {
            let sequence = self.running.last_mut().expect("the sequence that was admitted");
            let end = sequence.tokens.len() - 1;
            self.cache.extend(&mut sequence.tables, end, &mut Vec::new()).expect("a pool for all");
            sequence.snapshots.clear();
            sequence.planned = end..end;
        }
    }

    fn new_id(&mut self) -> u64 {
        self.last_id += 1;
        self.last_id
    }

    /// Chooses the tokens that the next pass computes of a running sequence, and allocates their
    /// blocks.
    fn plan_sequence(
        &mut self,
        index: usize,
        prefill_left: &mut usize,
        copies: &mut Vec<BlockCopy>,
    ) -> Result<(), Shortage> {
        let sequence = &mut self.running[index];
        let start = sequence.planned.end;
        if sequence.awaits_last_token() {
            sequence.planned = start..start;
            return Ok(());
        }
        let pause = sequence.snapshots.first().copied().unwrap_or(sequence.length());
        let end = pause.min(start + (*prefill_left).max(1));
        self.cache.extend(&mut sequence.tables, end, copies)?;
        sequence.planned = start..end;
        sequence.computed += end - start;
        sequence.recomputed += sequence.reached.clamp(start, end) - start;
        sequence.reached = sequence.reached.max(end);
        if end - start > 1 {
            *prefill_left -= end - start;
            self.cache.cache_prefix(&sequence.tokens[..end], &sequence.tables);
        }
        Ok(())
    }

    /// Evicts a snapshot or a retained response. False if none is left that could help.
    fn evict(&mut self, Shortage(reach): Shortage) -> bool {
        (reach != Reach::Full && self.cache.evict_snapshot())
            || self.retained.evict(&mut self.cache, None)
    }

    /// Frees the youngest sequence's blocks, and queues it first. Any token that it has in flight
    /// is sampled again later, with the same random number.
    fn preempt_youngest(&mut self) {
        drop(ferl_base::trace::kernel("preemption", 0.0));
        let mut youngest = self.running.pop().expect("a running sequence");
        self.cache.release(std::mem::take(&mut youngest.tables));
        youngest.placeholders.clear();
        self.waiting.push_front(youngest);
    }

    /// Notes that the scheduled batch has been started: each sample that it draws for becomes a
    /// sequence of its own, with a placeholder. Draws are numbered in the batch's order.
    pub fn launch(&mut self) -> PassId {
        let (pass, mut draws) = (PassId(self.new_id()), 0..);
        for mut sequence in std::mem::take(&mut self.running) {
            self.cache.slide_windows(&mut sequence.tables);
            if sequence.snapshots.first() == Some(&sequence.tables.length) {
                let length = sequence.snapshots.remove(0);
                self.cache.snapshot(&sequence.tokens[..length], &sequence.tables);
            }
            if sequence.draw_count() == 0 {
                self.running.push(sequence);
                continue;
            }
            for (mut sequence, draw) in self.fork(sequence).into_iter().zip(&mut draws) {
                sequence.placeholders.push_back(Placeholder { pass, draw });
                self.running.push(sequence);
            }
        }
        pass
    }

    /// One sequence for each sample, all on the same blocks.
    fn fork(&mut self, mut sequence: Sequence) -> Vec<Sequence> {
        let others = sequence.samples.split_off(1);
        if !others.is_empty() {
            sequence.id = self.new_id();
        }
        let mut forks = vec![sequence];
        for sample in others {
            self.cache.share(&forks[0].tables);
            let id = self.new_id();
            forks.push(Sequence {
                id,
                samples: vec![sample],
                computed: 0,
                recomputed: 0,
                ..forks[0].clone()
            });
        }
        forks
    }

    /// Takes the draws of the oldest pass in flight. Those of sequences that have stopped, been
    /// aborted or been preempted since its launch are discarded. After an error, the scheduler is
    /// of no further use.
    pub fn record(
        &mut self,
        pass: PassId,
        mut drawn: Vec<(Sampled, Alternatives)>,
        weight_version: u64,
    ) -> Result<Vec<Completion>> {
        let mut completions = Vec::new();
        for mut sequence in std::mem::take(&mut self.running) {
            let Some(draw) = sequence.take_placeholder(pass) else {
                self.running.push(sequence);
                continue;
            };
            let (sampled, alternatives) = std::mem::take(&mut drawn[draw]);
            if !sampled.log_prob.is_finite() {
                return Err(not_finite());
            }
            let finish = sequence.append(sampled, weight_version);
            self.reported.extend(sequence.report(sampled, alternatives, finish));
            match finish {
                Some(finish) => {
                    self.retire(&mut sequence);
                    completions.push(sequence.into_completion(finish));
                }
                None => self.running.push(sequence),
            }
        }
        Ok(completions)
    }
}

fn not_finite() -> Error {
    Error::new(
        "sampler",
        "the model's logits are not finite",
        "if training has diverged, resume an earlier checkpoint with a lower actor.optim.lr; otherwise the weights are damaged",
    )
}

#[cfg(test)]
mod stand_in;
#[cfg(test)]
mod tests;
