//! The sequences that a step samples and learns from, as far as settings and data tell in advance.

use ferl_base::{Bytes, Error, Result, count};
use ferl_protocol::PassLimits;
use ferl_worker::machine;

/// The least that the driver holds for a response: its tokens, text, reward and targets.
const RESPONSE_BYTES: u64 = 1000;

pub(crate) struct Workload {
    /// The most tokens that the settings allow in one sequence.
    pub longest: usize,
    /// The most tokens by which the sequences of one episode exceed `longest`.
    pub repeated_tokens: usize,
    /// The most tokens that the data seen so far would put in one group.
    pub group_tokens: usize,
    /// The fewest, which says how many whole groups could share a pass.
    pub least_group_tokens: usize,
    pub groups: usize,
    /// Those, and the groups that are sampled ahead for later steps.
    pub held_groups: usize,
    /// The optimiser steps that are taken on those groups.
    pub optimiser_steps: usize,
    pub sampling: Option<SamplingLoad>,
}

pub(crate) struct SamplingLoad {
    pub longest_prompt: usize,
    pub response_tokens: usize,
    /// The most tokens that tools and environments add to one group after its prompt.
    pub observation_tokens: usize,
    /// (prompts, responses to each) of training and of validation.
    pub batches: Vec<(usize, usize)>,
    pub max_sequences: Option<usize>,
    pub max_prefill_tokens: Option<usize>,
    pub memory_share: Option<f64>,
    /// Whether episodes keep their KV blocks between turns, when they are not being sampled.
    pub keeps_turns: bool,
}

impl Workload {
    pub fn unsampled(longest: usize, sequences: usize) -> Self {
        Self {
            longest,
            repeated_tokens: 0,
            group_tokens: longest,
            least_group_tokens: 1,
            groups: sequences,
            held_groups: sequences,
            optimiser_steps: 1,
            sampling: None,
        }
    }

    /// The most tokens of one row, which is never split among passes.
    pub(super) fn longest_row(&self) -> usize {
        self.longest.saturating_add(self.repeated_tokens)
    }

    pub(super) fn longest_prompt(&self) -> usize {
        self.sampling.as_ref().map_or(0, |sampling| sampling.longest_prompt)
    }

    /// The most tokens of one image or video, which lies whole in a prompt or in an observation.
    pub(super) fn longest_item(&self) -> usize {
        self.sampling.as_ref().map_or(self.longest, |sampling| {
            sampling.longest_prompt.max(sampling.observation_tokens.min(sampling.response_tokens))
        })
    }

    /// Whether a group's pass may be larger than the user asked for.
    pub(super) fn outgrows(&self, limits: PassLimits) -> bool {
        let batch = self.sampling.as_ref().and_then(|sampling| sampling.batches.first());
        let (samples, prompt) = (batch.map_or(1, |&(_, samples)| samples), self.longest_prompt());
        let tokens = limits.tokens_with_prefix(prompt).min(self.group_tokens);
        samples > 1
            && prompt >= PassLimits::LONG_PREFIX
            && (limits.asked_sequences.is_some_and(|asked| asked < samples)
                || limits.asked_tokens.is_some_and(|asked| asked < tokens))
    }

    /// The driver holds all of a batch's responses at once, in this machine's memory.
    pub(super) fn check_responses(&self) -> Result<()> {
        let memory = machine::total_memory().unwrap_or(u64::MAX);
        let is_too_many = |&&(prompts, samples): &&(usize, usize)| {
            prompts.saturating_mul(samples) as u64 > memory / RESPONSE_BYTES
        };
        match self.sampling.iter().flat_map(|sampling| &sampling.batches).find(is_too_many) {
            Some(&(prompts, samples)) => Err(Error::new(
                "batch",
                format!(
                    "{} x {} would not fit in this machine's {} of memory",
                    count(prompts, "prompt"),
                    count(samples, "response"),
                    Bytes(memory)
                ),
                format!(
                    "lower rollout.n, rollout.val_kwargs.n, data.train_batch_size or data.gen_batch_size{}",
                    if self.held_groups > self.groups {
                        ", or sample fewer prompts ahead"
                    } else {
                        ""
                    },
                ),
            )),
            None => Ok(()),
        }
    }
}
