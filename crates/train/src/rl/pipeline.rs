//! The workers and the collector as one, so that episodes go on whenever the driver waits.

use std::mem::take;
use std::time::{Duration, Instant};

use ferl_base::Result;
use ferl_config::Asynchrony;
use ferl_protocol::{Reply, Request, Worker};
use ferl_rollout::Collector;

use crate::Metrics;
use crate::metrics::MetricsExt;
use crate::run::Run;

/// A worker that tends the collector while it serves a request.
pub(super) struct Pipeline {
    worker: Box<dyn Worker>,
    pub collector: Collector,
    pub asynchrony: Asynchrony,
    /// The step whose weights the samplers have.
    version: u64,
    /// Whether the sampler may hold the memory that the learner needs.
    holds_devices: bool,
    /// How long this step has waited for responses to end, besides its wait for a batch.
    pub drain_time: Duration,
}

impl Pipeline {
    /// Gives the samplers the weights that were loaded, which are those after `step`.
    pub fn start(
        mut worker: Box<dyn Worker>,
        collector: Collector,
        asynchrony: Asynchrony,
        step: u64,
    ) -> Result<Self> {
        worker.publish(step)?;
        Ok(Self {
            worker,
            collector,
            asynchrony,
            version: step,
            holds_devices: false,
            drain_time: Duration::ZERO,
        })
    }

    pub fn version(&self) -> u64 {
        self.version
    }

    /// Leaves the time of any validation or checkpoint out of the next step's idle shares.
    pub fn begin_step(&mut self) {
        self.collector.take_busy_time();
        self.drain_time = Duration::ZERO;
    }

    /// For a collection. Sampling pauses again at the learner's next request.
    pub fn sampling(&mut self) -> (&mut Collector, &mut dyn Worker) {
        self.holds_devices = !self.asynchrony.is_separate;
        (&mut self.collector, self.worker.as_mut())
    }

    /// After a step's collection. On shared devices, the weights are about to change.
    pub fn begin_learning(&mut self, run: &Run) {
        if !self.asynchrony.is_separate {
            self.end_responses(run);
        }
    }

    /// Publishes the weights after `step`, if that is due.
    pub fn end_step(&mut self, step: u64, metrics: &mut Metrics, run: &Run) -> Result<()> {
        match self.asynchrony {
            Asynchrony { is_separate: false, .. } => self.publish_step(step, run),
            Asynchrony { publish_every, .. } if step.is_multiple_of(publish_every) => {
                self.end_responses(run);
                metrics.time("sync_rollout_weights", || self.publish_step(step, run))
            }
            _ => Ok(()),
        }
    }

    /// Has the samplers go on with the weights after `step`, unless they have them.
    pub fn publish_step(&mut self, step: u64, run: &Run) -> Result<()> {
        if self.version != step {
            self.end_responses(run);
            self.hold_episodes();
            if self.asynchrony.is_separate {
                run.show("publishing", None);
            }
            self.worker.publish(step)?;
            self.version = step;
        }
        Ok(())
    }

    /// Without partial rollouts, a response ends under the weights that it began with.
    fn end_responses(&mut self, run: &Run) {
        if !self.asynchrony.partial_rollouts {
            let start = Instant::now();
            self.collector.runner.pause_clocks();
            self.collector.drain(self.worker.as_mut(), &|done, of| run.poll("sampling", done, of));
            self.drain_time += start.elapsed();
        }
    }

    /// Episodes wait for the sampler from here on, which is not counted against them.
    fn hold_episodes(&mut self) {
        self.collector.runner.pause_clocks();
        self.collector.tend(None::<&mut dyn Worker>);
    }

    fn pause_sampling(&mut self) -> Result<()> {
        if take(&mut self.holds_devices) {
            self.hold_episodes();
            self.worker.pause()?;
        }
        Ok(())
    }
}

impl Worker for Pipeline {
    fn call(&mut self, request: Request) -> Result<Reply> {
        use Request::{Copy, Save, Score, Update};
        if !matches!(request, Score { .. } | Update { .. } | Save { .. } | Copy { .. }) {
            return self.worker.call(request);
        }
        self.pause_sampling()?;
        if !self.collector.has_backlog() {
            return self.worker.call(request);
        }
        self.worker.call_while(request, &mut |samplers| self.collector.tend(samplers))
    }
}
