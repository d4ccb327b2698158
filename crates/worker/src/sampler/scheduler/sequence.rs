//! One response as it grows, or a group of them while their prompt is computed.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;

use ferl_base::Stream;
use ferl_kernels::{Draw, Sampled, Span};
use ferl_media::is_visual;
use ferl_protocol::{Alternatives, Completion, Finish, Generate, Report, SamplingParams, Token};

use super::PassId;
use super::retained::SampleId;
use crate::sampler::cache_manager::{Demand, Tables};
use crate::visual::Placement;

/// A token that a pass in flight draws, and that the host has not read.
#[derive(Clone, Copy)]
pub(super) struct Placeholder {
    pub pass: PassId,
    /// Its index among the draws of that pass.
    pub draw: usize,
}

/// Tokens with their blocks. It stands for a whole group until the prompt is computed, and then
/// forks into one for each sample.
#[derive(Clone)]
pub struct Sequence {
    /// An id that is new at each admission and fork, so that under one id only the last block ever
    /// changes.
    pub id: u64,
    pub request: u64,
    pub(super) params: Arc<SamplingParams>,
    pub(super) report: Report,
    pub records_routes: bool,
    pub(super) keep: bool,
    pub(super) continues: Option<SampleId>,
    /// The number of tokens that have gone through the model for this sequence.
    pub(super) computed: usize,
    /// How many of those it had reached before.
    pub(super) recomputed: usize,
    /// The most of its tokens that the cache has ever held.
    pub(super) reached: usize,
    pub(super) samples: Vec<(usize, Stream)>,
    pub tokens: Vec<u32>,
    pub placement: Placement,
    /// The tokens in flight that follow `tokens`, oldest first.
    pub(super) placeholders: VecDeque<Placeholder>,
    pub(super) log_probs: Vec<f32>,
    pub(super) entropies: Vec<f32>,
    pub(super) weight_versions: Vec<u64>,
    pub(super) tables: Tables,
    /// The lengths at which its prefill pauses for a snapshot, in order.
    pub(super) snapshots: Vec<usize>,
    /// Whether those supersede a snapshot of its episode's, which can make room for one of them.
    pub(super) supersedes: bool,
    /// The positions that the last scheduled pass computes. All before them are in the cache.
    pub planned: Range<usize>,
}

impl Sequence {
    pub(super) fn new(request: Generate, placement: Placement, records_routes: bool) -> Self {
        Self {
            id: 0,
            request: request.id,
            params: Arc::new(request.params),
            report: request.report,
            records_routes,
            keep: request.keep,
            continues: request.continues,
            computed: 0,
            recomputed: 0,
            reached: 0,
            samples: request.streams.into_iter().enumerate().collect(),
            tokens: request.prompt.to_vec(),
            placement,
            placeholders: VecDeque::new(),
            log_probs: Vec::new(),
            entropies: Vec::new(),
            weight_versions: Vec::new(),
            tables: Tables::default(),
            snapshots: Vec::new(),
            supersedes: false,
            planned: 0..0,
        }
    }

    pub fn span(&self, group: usize) -> Span<'_> {
        Span { positions: self.planned.clone(), blocks: self.tables.blocks(group) }
    }

    /// The tokens at the planned positions, or none if that is [a token in flight](Self::fed_draw).
    pub fn known_tokens(&self) -> &[u32] {
        self.tokens.get(self.planned.clone()).unwrap_or_default()
    }

    /// Which draw of the pass in flight is the one planned token, if the host does not know it yet.
    pub fn fed_draw(&self) -> Option<usize> {
        self.placeholders.front().map(|placeholder| placeholder.draw)
    }

    /// The tokens that the scheduled pass samples: one for each sample, or none while the prompt is
    /// not all computed.
    pub fn draw_count(&self) -> usize {
        if self.planned.end == self.length() && !self.planned.is_empty() {
            self.samples.len()
        } else {
            0
        }
    }

    /// How to draw each sample's next token.
    pub fn draws(&self) -> impl Iterator<Item = Draw> {
        let SamplingParams { temperature, top_k, top_p, .. } = *self.params;
        let position = (self.log_probs.len() + self.placeholders.len()) as u64;
        self.samples[..self.draw_count()].iter().map(move |(_, stream)| Draw {
            temperature,
            top_k,
            top_p,
            uniform: stream.uniform(position),
        })
    }

    /// Whether the pass computes more of it than one token of text.
    pub fn is_prefilling(&self) -> bool {
        self.planned.len() > 1 || self.known_tokens().iter().copied().any(is_visual)
    }

    /// Whether the pass computes one token of text, and draws one.
    pub fn is_decoding(&self) -> bool {
        !self.is_prefilling() && self.draw_count() == 1
    }

    /// How many of the likeliest tokens to report with each draw.
    pub fn alternatives(&self) -> usize {
        match self.report {
            Report::Completions => 0,
            Report::Tokens { alternatives } => alternatives,
        }
    }

    /// The number of tokens, including those in flight.
    pub(super) fn length(&self) -> usize {
        self.tokens.len() + self.placeholders.len()
    }

    pub(super) fn prompt_len(&self) -> usize {
        self.tokens.len() - self.log_probs.len()
    }

    /// The tokens that the cache could hold already. The last is always computed, for its logits.
    pub(super) fn reusable_tokens(&self) -> &[u32] {
        &self.tokens[..self.tokens.len() - 1]
    }

    pub(super) fn demand(&self) -> Demand<'_> {
        let (length, samples) = (self.tokens.len(), self.samples.len());
        let snapshots = self.snapshots.len().saturating_sub(self.supersedes.into());
        Demand { tables: &self.tables, has_state: true, snapshots, length, samples }
    }

    /// The id of its sample, or `None` while it stands for several.
    pub(super) fn sample_id(&self) -> Option<SampleId> {
        match self.samples[..] {
            [(sample, _)] => Some((self.request, sample)),
            _ => None,
        }
    }

    /// Whether the token in flight is the last that `max_tokens` allows.
    pub(super) fn awaits_last_token(&self) -> bool {
        !self.placeholders.is_empty() && self.log_probs.len() + 1 >= self.params.max_tokens
    }

    /// The index of its draw in `pass`, if it awaits one.
    pub(super) fn take_placeholder(&mut self, pass: PassId) -> Option<usize> {
        self.placeholders.front().filter(|placeholder| placeholder.pass == pass)?;
        self.placeholders.pop_front().map(|placeholder| placeholder.draw)
    }

    /// Adds a drawn token, and says whether it is the last.
    pub(super) fn append(&mut self, sampled: Sampled, weight_version: u64) -> Option<Finish> {
        let position = self.tokens.len();
        self.tokens.push(sampled.token);
        self.log_probs.push(sampled.log_prob);
        self.entropies.push(sampled.entropy);
        self.weight_versions.push(weight_version);
        if !self.params.stop_tokens.contains(&sampled.token) {
            return (self.log_probs.len() >= self.params.max_tokens).then_some(Finish::Length);
        }
        // A pass in flight may have been fed the stop token. Its work on it does not count.
        self.computed -= self.planned.end - position;
        self.planned = position..position;
        Some(Finish::StopToken)
    }

    /// The last token as it is streamed to its request, or `None` if that wants only completions.
    pub(super) fn report(
        &self,
        Sampled { token: id, log_prob, entropy }: Sampled,
        alternatives: Alternatives,
        finish: Option<Finish>,
    ) -> Option<Token> {
        let (request, sample) = (self.request, self.samples[0].0);
        let weight_version = *self.weight_versions.last().expect("a token that was appended");
        let token =
            Token { request, sample, id, log_prob, entropy, weight_version, alternatives, finish };
        (self.report != Report::Completions).then_some(token)
    }

    pub(super) fn into_completion(mut self, finish: Finish) -> Completion {
        Completion {
            request: self.request,
            sample: self.samples[0].0,
            tokens: self.tokens.split_off(self.prompt_len()),
            log_probs: self.log_probs,
            entropies: self.entropies,
            finish,
            weight_versions: self.weight_versions,
            computed: self.computed,
            recomputed: self.recomputed,
        }
    }
}
