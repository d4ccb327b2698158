//! Continuous batching: which tokens the next pass computes. It sees no tensors.

mod kept;
mod waiting;

use std::collections::HashSet;
use std::ops::Range;
use std::sync::Arc;

use ferl_base::Stream;
use ferl_kernels::{BLOCK_TOKENS, Draw, Sampled};
use ferl_protocol::{
    Alternatives, Completion, Finish, Generate, Report, SamplerLimits, SamplingParams, Token,
};

use self::kept::{Kept, Name};
use self::waiting::Waiting;
use super::blocks::BlockTable;

/// Tokens with their blocks. It stands for a whole group until the prompt is computed, and then
/// forks into one for each sample.
#[derive(Clone)]
pub struct Sequence {
    request: u64,
    params: Arc<SamplingParams>,
    report: Report,
    keep: bool,
    continues: Option<Name>,
    computed: usize,
    samples: Vec<(usize, Stream)>,
    pub tokens: Vec<u32>,
    log_probs: Vec<f32>,
    entropies: Vec<f32>,
    pub blocks: Vec<u32>,
    /// The positions that the planned pass computes. All before them are in the cache.
    pub planned: Range<usize>,
}

impl Sequence {
    /// How to draw each sample's next token, or nothing while the prompt is not all computed.
    pub fn draws(&self) -> impl Iterator<Item = Draw> {
        let SamplingParams { temperature, top_k, top_p, .. } = *self.params;
        let samples = if self.planned.end == self.tokens.len() { &self.samples[..] } else { &[] };
        let position = self.log_probs.len() as u64;
        samples.iter().map(move |(_, stream)| Draw {
            temperature,
            top_k,
            top_p,
            uniform: stream.uniform(position),
        })
    }

    /// How many of the likeliest tokens to report with each draw.
    pub fn alternatives(&self) -> usize {
        match self.report {
            Report::Completions => 0,
            Report::Tokens { alternatives } => alternatives,
        }
    }

    /// `None` while it stands for several samples.
    fn name(&self) -> Option<Name> {
        match self.samples[..] {
            [(sample, _)] => Some((self.request, sample)),
            _ => None,
        }
    }

    fn finish(&self) -> Option<Finish> {
        if self.tokens.last().is_some_and(|token| self.params.stop_tokens.contains(token)) {
            Some(Finish::StopToken)
        } else {
            (self.log_probs.len() >= self.params.max_tokens).then_some(Finish::Length)
        }
    }
}

pub struct Scheduler {
    limits: SamplerLimits,
    table: BlockTable,
    waiting: Waiting,
    /// Oldest first. When blocks run out, the youngest waits again and is computed anew.
    running: Vec<Sequence>,
    /// They make way for any sequence that needs their blocks.
    kept: Kept,
    /// Tokens that their requests asked for, until they are taken.
    reported: Vec<Token>,
}

impl Scheduler {
    pub fn new(limits: SamplerLimits) -> Self {
        Self {
            limits,
            table: BlockTable::new(limits.kv_blocks),
            waiting: Waiting::default(),
            running: Vec::new(),
            kept: Kept::default(),
            reported: Vec::new(),
        }
    }

    /// For a new cache, while no block is in use.
    pub fn use_blocks(&mut self, count: usize) {
        self.table = BlockTable::new(count);
    }

    pub fn is_idle(&self) -> bool {
        self.waiting.first().is_none() && self.running.is_empty()
    }

    pub fn running(&self) -> &[Sequence] {
        &self.running
    }

    pub fn submit(&mut self, request: Generate) {
        let params = Arc::new(request.params);
        let samples: Vec<_> = request.streams.into_iter().enumerate().collect();
        for samples in samples.chunks(self.limits.max_sequences) {
            self.waiting.push_back(Sequence {
                request: request.id,
                params: params.clone(),
                report: request.report,
                keep: request.keep,
                continues: request.continues,
                computed: 0,
                samples: samples.to_vec(),
                tokens: request.prompt.to_vec(),
                log_probs: Vec::new(),
                entropies: Vec::new(),
                blocks: Vec::new(),
                planned: 0..0,
            });
        }
    }

    pub fn abort(&mut self, requests: &[u64]) {
        for &request in requests {
            self.waiting.retain_of(request, |_| false);
            self.kept.forget(&mut self.table, (request, 0)..=(request, usize::MAX));
        }
        let requests: HashSet<_> = requests.iter().collect();
        self.retain_running(|sequence| !requests.contains(&sequence.request));
    }

    pub fn abort_sample(&mut self, request: u64, sample: usize) {
        let name = (request, sample);
        if let Some(index) = self.running.iter().position(|sequence| sequence.name() == Some(name))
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

    /// For when the cache's content is lost, or the weights change.
    pub fn forget_kept(&mut self) {
        self.kept.forget(&mut self.table, ..);
    }

    fn retain_running(&mut self, keeps: impl Fn(&mut Sequence) -> bool) {
        for sequence in self.running.extract_if(.., |sequence| !keeps(sequence)) {
            self.table.release(&sequence.blocks);
        }
    }

    /// Takes the blocks of a sample that has ended.
    fn retire(&mut self, sequence: &mut Sequence) {
        let blocks = std::mem::take(&mut sequence.blocks);
        match sequence.name().filter(|_| sequence.keep) {
            Some(name) => self.kept.add(
                &mut self.table,
                name,
                &sequence.tokens[..sequence.planned.end],
                blocks,
            ),
            None => self.table.release(&blocks),
        }
    }

    pub fn take_reported(&mut self) -> Vec<Token> {
        std::mem::take(&mut self.reported)
    }

    /// Sets `planned` and `blocks` of every running sequence. Returns the (from, to) blocks to
    /// copy first, for samples that are about to write into a block that they share.
    pub fn plan(&mut self) -> Vec<(u32, u32)> {
        let mut copies = Vec::new();
        let mut prefill_left = self.limits.max_prefill_tokens;
        let mut index = 0;
        let mut has_evicted = false;
        while index < self.running.len() || (!has_evicted && prefill_left > 0 && self.admit()) {
            if self.plan_sequence(index, &mut prefill_left, &mut copies) {
                index += 1;
            } else if !self.kept.evict(&mut self.table, None) {
                self.evict_youngest();
                has_evicted = true;
            }
        }
        copies
    }

    /// Starts a waiting sequence if there is room for it and its samples' first tokens.
    ///
    /// The first in line goes first, which leaves the fewest turns for the end. But once the pool is
    /// full, later turns overtake it, so that no more episodes are begun than keep the sampler busy.
    fn admit(&mut self) -> bool {
        let Some(first) = self.waiting.first() else {
            return false;
        };
        if !self.has_place_for(&self.waiting[first]) {
            return false;
        }
        let overtaking = self.waiting.first_later_turn();
        let index =
            overtaking.filter(|_| !self.has_blocks_for(&self.waiting[first])).unwrap_or(first);
        if !self.has_place_for(&self.waiting[index]) {
            return false;
        }
        while !self.has_blocks_for(&self.waiting[index]) {
            if !self.kept.evict(&mut self.table, self.waiting[index].continues) {
                if !self.running.is_empty() {
                    return false;
                }
                break;
            }
        }
        let next = self.waiting.remove(index);
        let (computed, blocks) = self.cached(&next);
        self.table.share(&blocks);
        if let Some(name) = next.continues {
            self.kept.forget(&mut self.table, name..=name);
        }
        self.running.push(Sequence { blocks, planned: computed..computed, ..next });
        true
    }

    /// How many of a waiting sequence's tokens the cache holds, and in which blocks.
    fn cached(&self, sequence: &Sequence) -> (usize, Vec<u32>) {
        // The last token is always computed, since its logits are needed.
        let tokens = &sequence.tokens[..sequence.tokens.len() - 1];
        // The usual later turn, which needs no search through its whole history.
        if let Some((length, blocks)) =
            sequence.continues.and_then(|name| self.kept.whole_start(name, tokens))
        {
            return (length, blocks.to_vec());
        }
        let published = self.table.find(tokens);
        match sequence.continues.and_then(|name| self.kept.common_start(name, tokens)) {
            Some((length, blocks)) if length >= published.len() * BLOCK_TOKENS => {
                (length, blocks.to_vec())
            }
            _ => (published.len() * BLOCK_TOKENS, published),
        }
    }

    fn samples_with(&self, next: &Sequence) -> usize {
        self.running.iter().chain([next]).map(|sequence| sequence.samples.len()).sum()
    }

    fn has_place_for(&self, next: &Sequence) -> bool {
        self.samples_with(next) <= self.limits.max_sequences
    }

    fn has_blocks_for(&self, next: &Sequence) -> bool {
        let missing = next.tokens.len().div_ceil(BLOCK_TOKENS) - self.cached(next).1.len();
        missing + self.samples_with(next) <= self.table.free_count()
    }

    /// False if there are too few free blocks.
    fn plan_sequence(
        &mut self,
        index: usize,
        prefill_left: &mut usize,
        copies: &mut Vec<(u32, u32)>,
    ) -> bool {
        let sequence = &mut self.running[index];
        let start = sequence.planned.end;
        let end = sequence.tokens.len().min(start + (*prefill_left).max(1));
        let begun = sequence.blocks.get(start / BLOCK_TOKENS).copied();
        let shared = begun.filter(|&block| self.table.is_shared(block));
        let missing = end.div_ceil(BLOCK_TOKENS) - sequence.blocks.len();
        if missing + usize::from(shared.is_some()) > self.table.free_count() {
            return false;
        }
        if let Some(shared) = shared {
            let own = self.table.take();
            self.table.release(&[shared]);
            sequence.blocks[start / BLOCK_TOKENS] = own;
            copies.push((shared, own));
        } else if let Some(own) = begun {
            // It was full if this turn leaves a kept response in the middle.
            self.table.withdraw(own);
        }
        sequence.blocks.extend((0..missing).map(|_| self.table.take()));
        sequence.planned = start..end;
        sequence.computed += end - start;
        if end - start > 1 {
            *prefill_left -= end - start;
            self.table.publish(&sequence.tokens[..end], &sequence.blocks);
        }
        true
    }

    fn evict_youngest(&mut self) {
        let mut youngest = self.running.pop().expect("a running sequence");
        self.table.release(&std::mem::take(&mut youngest.blocks));
        self.waiting.push_front(youngest);
    }

    /// Takes the tokens drawn for the planned pass, in the order of the sequences' `draws`.
    pub fn record(
        &mut self,
        drawn: Vec<(Sampled, Alternatives)>,
        weight_version: u64,
    ) -> Vec<Completion> {
        let mut drawn = drawn.into_iter();
        let mut completions = Vec::new();
        for sequence in std::mem::take(&mut self.running) {
            if sequence.planned.end < sequence.tokens.len() {
                self.running.push(sequence);
                continue;
            }
            for (mut sequence, (drawn, alternatives)) in
                self.fork(sequence).into_iter().zip(&mut drawn)
            {
                sequence.tokens.push(drawn.token);
                sequence.log_probs.push(drawn.log_prob);
                sequence.entropies.push(drawn.entropy);
                let finish = sequence.finish();
                if sequence.report != Report::Completions {
                    self.reported.push(Token {
                        request: sequence.request,
                        sample: sequence.samples[0].0,
                        id: drawn.token,
                        log_prob: drawn.log_prob,
                        entropy: drawn.entropy,
                        alternatives,
                        finish,
                    });
                }
                let Some(finish) = finish else {
                    self.running.push(sequence);
                    continue;
                };
                self.retire(&mut sequence);
                completions.push(Completion {
                    request: sequence.request,
                    sample: sequence.samples[0].0,
                    tokens: sequence
                        .tokens
                        .split_off(sequence.tokens.len() - sequence.log_probs.len()),
                    log_probs: sequence.log_probs,
                    entropies: sequence.entropies,
                    finish,
                    weight_version,
                    computed: sequence.computed,
                });
            }
        }
        completions
    }

    /// One sequence for each sample, all on the same blocks.
    fn fork(&mut self, mut sequence: Sequence) -> Vec<Sequence> {
        let others = sequence.samples.split_off(1);
        let mut forks = vec![sequence];
        for sample in others {
            self.table.share(&forks[0].blocks);
            forks.push(Sequence { samples: vec![sample], computed: 0, ..forks[0].clone() });
        }
        forks
    }
}

#[cfg(test)]
mod tests;
