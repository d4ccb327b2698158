//! Sampling: each pass runs the tokens that the scheduler plans through the model and its cache.

mod alternatives;
mod blocks;
mod cache;
mod draw;
mod padding;
mod scheduler;

use ferl_base::{Error, Result};
use ferl_kernels::{BLOCK_TOKENS, Draw, Span};
use ferl_model::{Input, Model};
use ferl_protocol::{Completion, Drawn, Generate, Progress, SamplerLimits};

use self::alternatives::likeliest;
use self::cache::Cache;
pub use self::padding::Padding;
use self::scheduler::Scheduler;
use crate::logits::Logits;

/// The most passes between two looks at the driver's requests.
const BURST_PASSES: usize = 8;

pub struct Sampler {
    limits: SamplerLimits,
    scheduler: Scheduler,
    /// The actor's.
    pub padding: Padding,
    /// Made by the first pass, and given back when the learner needs the memory.
    cache: Option<Cache>,
    /// Those of the longest sequence that was submitted, and one more.
    least_blocks: usize,
    /// The tokens of all passes so far.
    computed: usize,
}

impl Sampler {
    pub fn new(limits: SamplerLimits) -> Self {
        Self {
            limits,
            scheduler: Scheduler::new(limits),
            padding: Padding::default(),
            cache: None,
            least_blocks: 0,
            computed: 0,
        }
    }

    pub fn submit(&mut self, request: Generate) -> Result<()> {
        let longest = request.prompt.len() + request.params.max_tokens;
        if request.prompt.is_empty() || longest.div_ceil(BLOCK_TOKENS) >= self.limits.kv_blocks {
            let cause =
                format!("a prompt of {} tokens does not suit the KV pool", request.prompt.len());
            return Err(Error::internal("sampler", cause));
        }
        self.least_blocks = self.least_blocks.max(longest.div_ceil(BLOCK_TOKENS) + 1);
        if let Some(cache) =
            self.cache.as_ref().filter(|cache| cache.block_count < self.least_blocks)
        {
            return Err(Error::new(
                "sampler",
                format!(
                    "a sequence may reach {longest} tokens, and the GPU's free memory held a KV cache of only {}",
                    cache.block_count * BLOCK_TOKENS
                ),
                "stop whatever else uses this GPU, or lower data.max_response_length",
            ));
        }
        self.scheduler.submit(request);
        Ok(())
    }

    pub fn abort(&mut self, requests: &[u64]) {
        self.scheduler.abort(requests);
    }

    pub fn abort_sample(&mut self, request: u64, sample: usize) {
        self.scheduler.abort_sample(request, sample);
    }

    pub fn take_drawn(&mut self) -> Drawn {
        Drawn { tokens: self.scheduler.take_reported(), has_more: !self.is_idle() }
    }

    pub fn is_idle(&self) -> bool {
        self.scheduler.is_idle()
    }

    pub fn release_cache_if_idle(&mut self) {
        if self.is_idle() {
            self.scheduler.forget_kept();
            self.cache.take().into_iter().for_each(Cache::release);
        }
    }

    /// Several passes. Their number depends on no clock, so a replica's workers all run the same.
    pub fn burst(
        &mut self,
        model: &Model,
        logits: &mut Logits,
        weight_version: u64,
    ) -> Result<Progress> {
        let (mut completions, enough) =
            (Vec::new(), self.computed + self.limits.max_prefill_tokens);
        for _ in 0..BURST_PASSES {
            if self.computed < enough {
                completions.extend(self.advance(model, logits, weight_version)?);
            }
        }
        Ok(Progress { completions, tokens: self.scheduler.take_reported() })
    }

    pub fn advance(
        &mut self,
        model: &Model,
        logits: &mut Logits,
        weight_version: u64,
    ) -> Result<Vec<Completion>> {
        if self.is_idle() {
            return Ok(Vec::new());
        }
        let _phase = ferl_base::trace::phase("sampler's pass");
        let cache = self.cache.get_or_insert_with(|| {
            let cache = Cache::new(model, self.limits, self.least_blocks);
            self.scheduler.use_blocks(cache.block_count);
            cache
        });
        for (from, to) in self.scheduler.plan() {
            cache.copy_block(from, to);
        }

        let (mut input, mut spans, mut draws) = (Input::default(), Vec::new(), Vec::<Draw>::new());
        let mut alternatives = Vec::new();
        for sequence in self.scheduler.running() {
            input.tokens.extend(&sequence.tokens[sequence.planned.clone()]);
            input.positions.extend(sequence.planned.clone().map(|position| position as u32));
            draws.extend(sequence.draws());
            alternatives.resize(draws.len(), sequence.alternatives());
            input.outputs.resize(draws.len(), input.tokens.len() as u32 - 1);
            spans.push(Span { positions: sequence.planned.clone(), blocks: &sequence.blocks });
        }
        self.computed += input.tokens.len();
        let _chosen = cache.products.choose();
        let hidden = cache.forward(model, &input, &spans);

        let rows = Logits::rows_at_once(model);
        let chunks = hidden.split(rows as i64, 0).into_iter();
        let mut drawn = Vec::with_capacity(draws.len());
        let drawable = model.output_width() - self.padding.count();
        for (hidden, draws) in chunks.zip(draws.chunks(rows)) {
            let mut logits = logits.whole(model, &hidden);
            let sampled = self.padding.draw(model.peers(), &mut logits, draws);
            for (row, sampled) in sampled.into_iter().enumerate() {
                let count = alternatives[drawn.len()].min(drawable);
                drawn.push((sampled, likeliest(&logits, row, count, &draws[row], &sampled)));
            }
        }
        if drawn.iter().any(|(drawn, _)| !drawn.log_prob.is_finite()) {
            self.scheduler = Scheduler::new(self.limits);
            self.release_cache_if_idle();
            return Err(Error::new(
                "sampler",
                "the model's logits are not finite",
                "if training has diverged, resume an earlier checkpoint with a lower actor.optim.lr; otherwise the weights are damaged",
            ));
        }
        Ok(self.scheduler.record(drawn, weight_version))
    }
}
