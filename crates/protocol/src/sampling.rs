use std::sync::Arc;

use ferl_base::{Result, Stream};
use serde::{Deserialize, Serialize};

use crate::Worker;

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct SamplingParams {
    /// 0 is greedy.
    pub temperature: f32,
    pub top_k: Option<usize>,
    pub top_p: f32,
    /// At least 1.
    pub max_tokens: usize,
    /// A response ends with the first of these that it draws.
    pub stop_tokens: Vec<u32>,
}

impl SamplingParams {
    /// A temperature near 0 is greedy, since dividing the logits by it would overflow.
    pub fn usable_temperature(asked: f64) -> f32 {
        if asked < 1e-8 { 0.0 } else { asked as f32 }
    }
}

/// Responses to one prompt, which is computed once for them all.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Generate {
    pub id: u64,
    /// Not empty.
    pub prompt: Arc<[u32]>,
    pub params: SamplingParams,
    /// One for each response. Token t is drawn with the stream's value t.
    pub streams: Vec<Stream>,
    pub report: Report,
    /// Each sample that ends keeps its keys and values, while memory allows, until a later request
    /// continues it or this one is cancelled.
    pub keep: bool,
    /// The request and sample of a kept response. As much of it as the prompt begins with is not
    /// computed again. This never changes what is drawn.
    pub continues: Option<(u64, usize)>,
}

/// What a request wants to hear of. It never changes what is drawn.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Report {
    Completions,
    /// Also each token as it is drawn, with this many alternatives.
    Tokens {
        alternatives: usize,
    },
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Finish {
    StopToken,
    Length,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Completion {
    pub request: u64,
    /// Indexes the request's streams.
    pub sample: usize,
    pub tokens: Vec<u32>,
    /// Of the whole vocabulary at the request's temperature, whatever top-k and top-p cut off,
    /// and with the padding ids.
    pub log_probs: Vec<f32>,
    /// Of the same distributions.
    pub entropies: Vec<f32>,
    pub finish: Finish,
    /// For each token, the [published](crate::Request::Publish) weights that drew it.
    pub weight_versions: Vec<u64>,
    /// The tokens that went through the model for it. A shared prompt counts for one sample.
    pub computed: usize,
    /// How many of those had gone through it before, and were lost to a preemption or a pause.
    pub recomputed: usize,
}

/// The likeliest ids at a position with their log-probs, the likeliest first.
pub type Alternatives = Vec<(u32, f32)>;

/// One token of a [`Completion`].
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Token {
    pub request: u64,
    pub sample: usize,
    pub id: u32,
    pub log_prob: f32,
    pub entropy: f32,
    pub weight_version: u64,
    pub alternatives: Alternatives,
    /// Set if it is the last.
    pub finish: Option<Finish>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Drawn {
    pub tokens: Vec<Token>,
    /// Whether any response is unfinished. A pass over a long prompt draws nothing.
    pub has_more: bool,
}

/// All that collecting responses needs to know of a model.
pub trait Sampler {
    fn generate(&mut self, requests: Vec<Generate>) -> Result<()>;
    fn abort(&mut self, requests: Vec<u64>) -> Result<()>;
    /// Makes some progress and returns soon, with the responses that are now finished.
    fn poll(&mut self) -> Result<Vec<Completion>>;
}

/// What it takes to follow responses while they are drawn.
pub trait StreamingSampler: Sampler {
    /// What `poll` has drawn since the last call, for requests with [`Report::Tokens`].
    fn drawn(&mut self) -> Result<Drawn>;
    /// The sample gets no completion, but is kept if its request says so. The others go on.
    fn abort_sample(&mut self, request: u64, sample: usize) -> Result<()>;
}

impl Sampler for dyn Worker + '_ {
    fn generate(&mut self, requests: Vec<Generate>) -> Result<()> {
        self.submit(requests)
    }

    fn abort(&mut self, requests: Vec<u64>) -> Result<()> {
        self.cancel(requests)
    }

    fn poll(&mut self) -> Result<Vec<Completion>> {
        self.advance()
    }
}

impl StreamingSampler for dyn Worker + '_ {
    fn drawn(&mut self) -> Result<Drawn> {
        self.take_drawn()
    }

    fn abort_sample(&mut self, request: u64, sample: usize) -> Result<()> {
        self.cancel_sample(request, sample)
    }
}
