//! Sampling: the scheduler plans a pass, the model runner launches it, and its tokens are recorded.

mod budget;
mod cache_manager;
mod draw;
mod graphs;
mod inputs;
mod output;
mod routes;
mod runner;
mod scheduler;
mod staging;

use ferl_base::{Error, Result};
use ferl_kernels::BLOCK_TOKENS;
use ferl_model::{Model, Reach};
use ferl_protocol::{
    Axis, Completion, Drawn, Generate, Progress, RouteTrees, SamplerLimits, TowerCaches,
};

use self::budget::Budget;
pub use self::draw::Padding;
use self::output::Output;
use self::routes::RouteRecorder;
use self::runner::ModelRunner;
use self::scheduler::{PassId, Scheduler};
use crate::logits::Logits;
use crate::memory::pool_blocks;
use crate::oom::{OutOfMemory, catch_oom};
use crate::visual::Encoder;

/// The most passes that run before the worker reads the driver's next request.
const BURST_PASSES: usize = 8;

pub struct Sampler {
    /// The planner's limits, which `budget` may have lowered since.
    limits: SamplerLimits,
    budget: Budget,
    scheduler: Scheduler,
    /// The actor's padding ids, which are never sampled.
    pub padding: Padding,
    /// The actor's images and their features.
    pub encoder: Encoder,
    routes: RouteRecorder,
    /// Holds the KV pool. The first pass makes it, and it is released when the learner needs the
    /// memory.
    runner: Option<ModelRunner>,
    /// On a GPU, the pass that runs while the host prepares the next.
    in_flight: Option<Pass>,
    /// The number of tokens that all passes so far have computed.
    computed: usize,
    /// The name under which the model's weights were published.
    weight_version: u64,
}

/// A pass that was launched.
struct Pass {
    id: PassId,
    output: Output,
}

impl Sampler {
    pub fn new(limits: SamplerLimits) -> Self {
        Self {
            limits,
            budget: Budget::new(limits),
            scheduler: Scheduler::new(limits),
            padding: Padding::default(),
            encoder: Encoder::new(TowerCaches::default()),
            routes: RouteRecorder::default(),
            runner: None,
            in_flight: None,
            computed: 0,
            weight_version: 0,
        }
    }

    pub fn submit(&mut self, request: Generate) -> Result<()> {
        let longest = request.prompt.len() + request.params.max_tokens;
        if request.prompt.is_empty() || longest.div_ceil(BLOCK_TOKENS) >= self.limits.kv_blocks {
            let cause =
                format!("a prompt of {} tokens does not suit the KV pool", request.prompt.len());
            return Err(Error::internal("sampler", cause));
        }
        let placement = self.encoder.place(request.prompt.iter().copied())?;
        self.budget.allow_for(longest);
        if self.runner.as_ref().is_some_and(|it| it.block_count < self.budget.least_blocks()) {
            self.release_cache();
        }
        self.scheduler.submit(request, placement, self.routes.accepts_request());
        Ok(())
    }

    /// Records the routes of the next so many requests.
    pub fn record_routes(&mut self, requests: usize) {
        self.routes.requests_left = requests;
    }

    /// The routes of all passes since the last call, the one in flight included.
    pub fn take_routes(&mut self) -> RouteTrees {
        if let Some(pass) = &mut self.in_flight {
            pass.output.read(&mut self.routes);
        }
        self.routes.take()
    }

    /// For timing: fills the pool with noise, which stands for the submitted prompts' keys and values.
    pub fn skip_prefill(&mut self, model: &Model) -> Result<()> {
        self.start(model, &mut Logits::default())?;
        self.runner.iter_mut().for_each(ModelRunner::randomise_pool);
        self.scheduler.skip_prefill();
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

    /// Whether no sequence is waiting or running. A pass whose tokens nobody awaits may still be in
    /// flight.
    pub fn is_idle(&self) -> bool {
        self.scheduler.is_idle()
    }

    /// Whether unfinished responses use the KV pool, so that the weights must not change.
    pub fn is_running(&self) -> bool {
        !self.is_idle() && self.runner.is_some()
    }

    /// Gives this version to all tokens from now on, and forgets all that came of earlier weights.
    pub fn publish(&mut self, weight_version: u64) {
        self.release_cache();
        self.weight_version = weight_version;
        self.routes.begin_version(weight_version);
    }

    pub fn release_cache_if_idle(&mut self) {
        if self.is_idle() {
            self.release_cache();
        }
    }

    /// Frees the KV pool with its prefixes, kept turns, snapshots and CUDA graphs, and discards any
    /// pass in flight. Running sequences are computed again in the next pool, and go on from there.
    pub fn release_cache(&mut self) {
        self.scheduler.restart(self.budget.limits);
        self.in_flight = None;
        self.runner.take().into_iter().for_each(ModelRunner::release);
    }

    /// Runs several passes. Their number depends on no clock, so a replica's workers all run the
    /// same ones.
    pub fn burst(&mut self, model: &Model, logits: &mut Logits) -> Result<Progress> {
        let (mut completions, enough) =
            (Vec::new(), self.computed + self.limits.max_prefill_tokens);
        for _ in 0..BURST_PASSES {
            if self.computed < enough {
                completions.extend(self.advance(model, logits)?);
            }
        }
        let kv_blocks = self.runner.as_ref().map(|runner| runner.block_count);
        Ok(Progress { completions, tokens: self.scheduler.take_reported(), kv_blocks })
    }

    /// Runs one pass, or lowers the budget if it runs out of memory. An error ends every request.
    pub fn advance(&mut self, model: &Model, logits: &mut Logits) -> Result<Vec<Completion>> {
        if self.is_idle() {
            return Ok(Vec::new());
        }
        let _phase = ferl_base::trace::phase("sampler's pass");
        let outcome = self.start(model, logits).and_then(|()| {
            catch_oom(|| self.step(model, logits))
                .unwrap_or_else(|oom| self.recover(model, logits, oom).map(|()| vec![]))
        });
        outcome.inspect_err(|_| {
            (self.budget, self.scheduler) = (Budget::new(self.limits), Scheduler::new(self.limits));
            self.release_cache();
        })
    }

    /// Schedules, launches and records a pass. On a GPU it records the pass before, so the host's
    /// work overlaps with the GPU's.
    fn step(&mut self, model: &Model, logits: &mut Logits) -> Result<Vec<Completion>> {
        let runner = self.runner.as_mut().expect("the sampler has started");
        let batch = self.scheduler.schedule();
        self.computed += batch.token_count();
        let output = runner.execute(model, logits, &batch, &mut self.routes);
        let mut pass = output.map(|output| Pass { id: self.scheduler.launch(), output });
        if runner.is_asynchronous() {
            pass = std::mem::replace(&mut self.in_flight, pass);
        }
        let Some(Pass { id, output }) = pass else { return Ok(Vec::new()) };
        self.scheduler.record(id, runner.wait_for(output, &mut self.routes), self.weight_version)
    }

    /// Makes the KV pool if there is none, as large as every worker of the replica can.
    fn start(&mut self, model: &Model, logits: &mut Logits) -> Result<()> {
        while self.runner.is_none() {
            let limits = self.budget.fit(model, self.encoder.cache_room());
            let blocks = limits.kv_blocks;
            let made = catch_oom(|| {
                let runner = ModelRunner::new(
                    model,
                    limits,
                    self.budget.allows_graphs,
                    &self.padding,
                    &self.encoder,
                );
                self.budget.try_largest_pass(model, logits, blocks);
                runner
            });
            let failures =
                model.process_groups().all_reduce_scalar(Axis::Tensor, f64::from(made.is_err()));
            if failures == 0.0 {
                let groups = Reach::groups(model.spec()).into_iter();
                self.scheduler
                    .use_cache(&Vec::from_iter(groups.map(|it| (it, pool_blocks(it, limits)))));
                self.runner = made.ok();
            } else {
                let oom = made.err().unwrap_or(OutOfMemory("another worker ran out".into()));
                self.budget.shrink_pool(model, blocks, &oom)?;
            }
        }
        Ok(())
    }

    /// Lowers the budget after a pass has run out of memory, and frees all that sampling holds.
    fn recover(&mut self, model: &Model, logits: &mut Logits, oom: OutOfMemory) -> Result<()> {
        let runner = self.runner.as_ref().expect("the sampler has started");
        self.budget.shrink_pass(model, runner.block_count, runner.prefilling, &oom)?;
        *logits = Logits::default();
        self.encoder.shrink_cache();
        self.release_cache();
        Ok(())
    }
}

#[cfg(test)]
mod tests;
