//! Continuous batching: which tokens the next pass computes. It sees no tensors.
//!
//! A pass is [scheduled](Scheduler::schedule), [launched](Scheduler::launch) and later
//! [recorded](Scheduler::record). The next may be scheduled before that, as in vLLM's asynchronous
//! scheduling: each token in flight has a placeholder, and is assumed not to be a stop token.

mod retained;
mod sequence;
mod waiting;

use std::collections::HashSet;

use ferl_base::{Error, Result};
use ferl_kernels::{BLOCK_TOKENS, Sampled};
use ferl_protocol::{Alternatives, Completion, Generate, SamplerLimits, Token};

use self::retained::Retained;
use self::sequence::Placeholder;
pub use self::sequence::Sequence;
use self::waiting::Waiting;
use super::blocks::BlockPool;

/// The work of one pass.
pub struct Batch<'a> {
    /// The (from, to) blocks to copy first, for samples about to write into a block that they share.
    pub copies: Vec<(u32, u32)>,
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
    pool: BlockPool,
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
            pool: BlockPool::new(limits.kv_blocks),
            waiting: Waiting::default(),
            running: Vec::new(),
            retained: Retained::default(),
            reported: Vec::new(),
            last_id: 0,
        }
    }

    /// Starts on a new KV cache of `count` blocks. No block may be in use.
    pub fn use_blocks(&mut self, count: usize) {
        self.pool = BlockPool::new(count);
    }

    pub fn is_idle(&self) -> bool {
        self.waiting.first().is_none() && self.running.is_empty()
    }

    pub fn submit(&mut self, request: Generate) {
        self.enqueue(Sequence::new(request));
    }

    /// Queues a sequence. A group of more samples than a pass takes is queued as several.
    fn enqueue(&mut self, mut sequence: Sequence) {
        for samples in std::mem::take(&mut sequence.samples).chunks(self.limits.max_sequences) {
            self.waiting.push_back(Sequence { samples: samples.to_vec(), ..sequence.clone() });
            sequence.computed = 0;
        }
    }

    /// Preempts every sequence, because the KV cache's content is lost. They go on under `limits`.
    pub fn restart(&mut self, limits: SamplerLimits) {
        self.limits = limits;
        self.retained.forget(&mut self.pool, ..);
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
            self.retained.forget(&mut self.pool, (request, 0)..=(request, usize::MAX));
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
            self.pool.release(&sequence.blocks);
        }
    }

    /// Frees the blocks of a sample that has ended, or retains them for its episode's next turn.
    fn retire(&mut self, sequence: &mut Sequence) {
        let blocks = std::mem::take(&mut sequence.blocks);
        match sequence.sample_id().filter(|_| sequence.keep) {
            Some(name) => self.retained.add(
                &mut self.pool,
                name,
                &sequence.tokens[..sequence.planned.end],
                blocks,
            ),
            None => self.pool.release(&blocks),
        }
    }

    pub fn take_reported(&mut self) -> Vec<Token> {
        std::mem::take(&mut self.reported)
    }

    /// Sets `planned` and `blocks` of every running sequence. At most one pass is in flight, and the
    /// batch is empty only if one is, or if nothing is left to do.
    pub fn schedule(&mut self) -> Batch<'_> {
        let mut copies = Vec::new();
        let mut prefill_left = self.limits.max_prefill_tokens;
        let mut index = 0;
        let mut has_preempted = false;
        while index < self.running.len() || (!has_preempted && prefill_left > 0 && self.admit()) {
            if self.plan_sequence(index, &mut prefill_left, &mut copies) {
                index += 1;
            } else if !self.retained.evict(&mut self.pool, None) {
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
            sequence.blocks.resize_with(end.div_ceil(BLOCK_TOKENS), || self.pool.allocate());
            sequence.planned = end..end;
        }
    }

    fn new_id(&mut self) -> u64 {
        self.last_id += 1;
        self.last_id
    }

    /// Starts a waiting sequence if there is room for it and its samples' first tokens.
    ///
    /// The first in line goes first, which leaves the fewest turns for the end. But once the pool is
    /// full, later turns overtake it, so that no more episodes are begun than keep the sampler busy.
    fn admit(&mut self) -> bool {
        let Some(first) = self.waiting.first() else {
            return false;
        };
        if !self.has_slots_for(&self.waiting[first]) {
            return false;
        }
        let overtaking = self.waiting.first_later_turn();
        let index =
            overtaking.filter(|_| !self.has_blocks_for(&self.waiting[first])).unwrap_or(first);
        if !self.has_slots_for(&self.waiting[index]) {
            return false;
        }
        while !self.has_blocks_for(&self.waiting[index]) {
            if !self.retained.evict(&mut self.pool, self.waiting[index].continues) {
                if !self.running.is_empty() {
                    return false;
                }
                break;
            }
        }
        let next = self.waiting.remove(index);
        let (computed, blocks) = self.cached(&next);
        self.pool.share(&blocks);
        if let Some(name) = next.continues {
            self.retained.forget(&mut self.pool, name..=name);
        }
        let id = self.new_id();
        self.running.push(Sequence { id, blocks, planned: computed..computed, ..next });
        true
    }

    /// How many of a waiting sequence's tokens the cache holds, and in which blocks.
    fn cached(&self, sequence: &Sequence) -> (usize, Vec<u32>) {
        // The last token is always computed, since its logits are needed.
        let tokens = &sequence.tokens[..sequence.tokens.len() - 1];
        // The usual later turn, which needs no search through its whole history.
        if let Some((length, blocks)) =
            sequence.continues.and_then(|name| self.retained.whole_prefix(name, tokens))
        {
            return (length, blocks.to_vec());
        }
        let cached = self.pool.cached_prefix(tokens);
        match sequence.continues.and_then(|name| self.retained.common_prefix(name, tokens)) {
            Some((length, blocks)) if length >= cached.len() * BLOCK_TOKENS => {
                (length, blocks.to_vec())
            }
            _ => (cached.len() * BLOCK_TOKENS, cached),
        }
    }

    fn samples_with(&self, next: &Sequence) -> usize {
        self.running.iter().chain([next]).map(|sequence| sequence.samples.len()).sum()
    }

    fn has_slots_for(&self, next: &Sequence) -> bool {
        self.samples_with(next) <= self.limits.max_sequences
    }

    fn has_blocks_for(&self, next: &Sequence) -> bool {
        let missing = next.tokens.len().div_ceil(BLOCK_TOKENS) - self.cached(next).1.len();
        missing + self.samples_with(next) <= self.pool.free_count()
    }

    /// Chooses the tokens that the next pass computes of a running sequence, and allocates their
    /// blocks. False if too few blocks are free.
    fn plan_sequence(
        &mut self,
        index: usize,
        prefill_left: &mut usize,
        copies: &mut Vec<(u32, u32)>,
    ) -> bool {
        let sequence = &mut self.running[index];
        let start = sequence.planned.end;
        if sequence.awaits_last_token() {
            sequence.planned = start..start;
            return true;
        }
        let end = sequence.length().min(start + (*prefill_left).max(1));
        let begun = sequence.blocks.get(start / BLOCK_TOKENS).copied();
        let shared = begun.filter(|&block| self.pool.is_shared(block));
        let missing = end.div_ceil(BLOCK_TOKENS) - sequence.blocks.len();
        if missing + usize::from(shared.is_some()) > self.pool.free_count() {
            return false;
        }
        if let Some(shared) = shared {
            let own = self.pool.allocate();
            self.pool.release(&[shared]);
            sequence.blocks[start / BLOCK_TOKENS] = own;
            copies.push((shared, own));
        } else if let Some(own) = begun {
            // The block is in the prefix cache if this turn diverges from a retained response in
            // mid-block.
            self.pool.uncache(own);
        }
        sequence.blocks.extend((0..missing).map(|_| self.pool.allocate()));
        sequence.planned = start..end;
        sequence.computed += end - start;
        if end - start > 1 {
            *prefill_left -= end - start;
            self.pool.cache_full_blocks(&sequence.tokens[..end], &sequence.blocks);
        }
        true
    }

    /// Frees the youngest sequence's blocks, and queues it first. Any token that it has in flight
    /// is sampled again later, with the same random number.
    fn preempt_youngest(&mut self) {
        drop(ferl_base::trace::kernel("preemption", 0.0));
        let mut youngest = self.running.pop().expect("a running sequence");
        self.pool.release(&std::mem::take(&mut youngest.blocks));
        youngest.placeholders.clear();
        self.waiting.push_front(youngest);
    }

    /// Notes that the scheduled batch has been started: each sample that it draws for becomes a
    /// sequence of its own, with a placeholder. Draws are numbered in the batch's order.
    pub fn launch(&mut self) -> PassId {
        let (pass, mut draws) = (PassId(self.new_id()), 0..);
        for sequence in std::mem::take(&mut self.running) {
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
            self.pool.share(&forks[0].blocks);
            let id = self.new_id();
            forks.push(Sequence { id, samples: vec![sample], computed: 0, ..forks[0].clone() });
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
            let finish = sequence.append(sampled);
            self.reported.extend(sequence.report(sampled, alternatives, finish));
            match finish {
                Some(finish) => {
                    self.retire(&mut sequence);
                    completions.push(sequence.into_completion(finish, weight_version));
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
mod tests;
