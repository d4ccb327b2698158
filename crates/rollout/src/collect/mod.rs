//! Keeps the sampler and the reward source busy, and gives each step its groups.
//!
//! The collector lives for the whole run. Groups finish in any order, and a dropped one is replaced
//! at once. Without staleness they are accepted in prompt order, so the result does not depend on
//! timing. With it, a slow group is left for a later step, and is waited for when it is due. Either
//! way, short answers gain nothing.

mod backlog;
mod batch;
mod collection;
mod runner;
#[cfg(test)]
mod simulation;

use std::mem::take;
use std::ops::ControlFlow;
use std::path::Path;
use std::time::Duration;

use ferl_base::{Error, Result};
use ferl_protocol::{Classifier, StreamingSampler};

pub use self::backlog::{Position, Quota};
pub use self::batch::{BatchSpec, Collected, Progress, Prompts, Sampling};
use self::collection::Collection;
pub use self::runner::GroupRunner;
use self::runner::{Lane, ScoredGroup};
use crate::group::{EpisodeGroup, complete_penalties};
use crate::stored::StoredGroups;

/// After a collection has failed or was stopped, a collector can only say what a checkpoint holds.
pub struct Collector {
    pub runner: GroupRunner,
    /// The share of samples that may go unscored before that is an error.
    max_failure_fraction: f64,
    /// By [`Lane`].
    collections: [Collection; 2],
    /// An error that came during an update. The next collection returns it.
    deferred: Option<Error>,
}

/// Is shown a collection whenever it has accepted a group.
type OnAccept<'a> = &'a mut dyn FnMut(&mut Collection) -> Result<()>;

impl Collector {
    /// Training goes on from `position`.
    pub fn new(runner: GroupRunner, max_failure_fraction: f64, position: Position) -> Self {
        let collections = [
            Collection::new(Lane::Training, position),
            Collection::new(Lane::Validation, Position::default()),
        ];
        Self { runner, max_failure_fraction, collections, deferred: None }
    }

    /// Takes a checkpoint's groups in place of sampling their draws, where the bound allows.
    pub fn restore(&mut self, stored: StoredGroups) {
        self.collections[Lane::Training as usize].stored = stored;
    }

    /// Writes the [finished](Self::finished) groups for a checkpoint. See [`StoredGroups::write`].
    pub fn store(&self, folder: &Path) -> Result<()> {
        StoredGroups::write(folder, self.finished(), &self.runner.tokenizer)
    }

    /// Collects a training step's batch. `None` if `progress` stopped it.
    pub fn collect(
        &mut self,
        model: &mut (impl StreamingSampler + Classifier + ?Sized),
        batch: BatchSpec,
        progress: Progress,
    ) -> Result<Option<Collected>> {
        let mut collected = self.run(Lane::Training, model, batch, progress, &mut |_| Ok(()))?;
        if let Some(Collected { groups, .. }) = &mut collected {
            groups.sort_by_key(|group| group.input.index);
            complete_penalties(groups);
        }
        Ok(collected)
    }

    /// Samples a validation, and hands each group to `take` as soon as it is accepted. Training's
    /// groups go on beside it.
    pub fn stream(
        &mut self,
        model: &mut (impl StreamingSampler + Classifier + ?Sized),
        batch: BatchSpec,
        progress: Progress,
        take: &mut dyn FnMut(EpisodeGroup) -> Result<()>,
    ) -> Result<Option<Collected>> {
        let collected = self.run(Lane::Validation, model, batch, progress, &mut |collection| {
            collection.backlog.commit();
            collection.collected.seconds.clear();
            collection.collected.groups.drain(..).try_for_each(&mut *take)
        });
        self.collections[Lane::Validation as usize] =
            Collection::new(Lane::Validation, Position::default());
        collected
    }

    /// Counts the last batch's prompts as trained.
    pub fn commit(&mut self) {
        self.collections[Lane::Training as usize].backlog.commit();
    }

    /// The draws that are trained, or were dropped by the filter.
    pub fn position(&self) -> &Position {
        self.training().backlog.position()
    }

    /// Training's groups that are scored and wait for a step.
    pub fn finished(&self) -> impl Iterator<Item = &EpisodeGroup> {
        let Collection { backlog, collected, .. } = self.training();
        collected.groups.iter().chain(backlog.finished().map(|finished| &finished.group))
    }

    /// How many of training's groups are being sampled or scored.
    pub fn unfinished(&self) -> usize {
        self.training().backlog.running()
    }

    /// The oldest version with which this run may have sampled a group that no step has taken.
    pub fn oldest_version(&self) -> Option<u64> {
        self.training().backlog.oldest_version()
    }

    /// Whether any group is under way or waits, so that [`Self::tend`] may have work.
    pub fn has_backlog(&self) -> bool {
        !self.training().backlog.is_empty()
    }

    /// How long the samplers have had work since the last call.
    pub fn take_busy_time(&mut self) -> Duration {
        self.runner.take_busy_time()
    }

    /// Keeps episodes and rewards going while the learner works. Without `samplers`, what episodes
    /// ask of them waits. An error is left for the next collection, so that the update can end.
    pub fn tend(&mut self, samplers: Option<&mut (impl StreamingSampler + Classifier + ?Sized)>) {
        if self.deferred.is_some() {
            return;
        }
        let tended = match samplers {
            Some(samplers) => self.turn(samplers, false),
            None => {
                self.runner.set_busy(false);
                self.advance(samplers, false)
            }
        };
        self.deferred = tended.err();
    }

    /// Waits for the responses that the sampler has been asked for, and asks for no other. It gives
    /// them up if `progress` stops it. As in [`Self::tend`], an error is left for later.
    pub fn drain(
        &mut self,
        model: &mut (impl StreamingSampler + Classifier + ?Sized),
        progress: Progress,
    ) {
        let all = self.runner.awaited();
        while self.deferred.is_none() && self.runner.awaited() > 0 {
            let drained = match progress(all.saturating_sub(self.runner.awaited()), all) {
                ControlFlow::Continue(()) => {
                    self.runner.sample(model).and_then(|_| self.advance(Some(model), false))
                }
                ControlFlow::Break(()) => {
                    self.stop();
                    self.runner.flush(model)
                }
            };
            self.deferred = drained.err();
        }
    }

    fn stop(&mut self) {
        self.collections.iter_mut().for_each(Collection::close);
        self.runner.cancel_all();
    }

    fn training(&self) -> &Collection {
        &self.collections[Lane::Training as usize]
    }

    fn run(
        &mut self,
        lane: Lane,
        model: &mut (impl StreamingSampler + Classifier + ?Sized),
        batch: BatchSpec,
        progress: Progress,
        on_accept: OnAccept,
    ) -> Result<Option<Collected>> {
        self.collections[lane as usize].begin(batch);
        let filled = self.fill(lane, model, progress, on_accept);
        if !matches!(filled, Ok(true)) {
            self.stop();
        } else if self.collections[lane as usize].backlog.abandon_surplus() {
            self.runner.cancel_all();
        }
        let flushed = self.runner.flush(model);
        let is_filled = filled?;
        flushed.map(|()| is_filled.then(|| take(&mut self.collections[lane as usize].collected)))
    }

    /// Samples and scores until the lane's batch is complete. False if `progress` stopped it.
    fn fill(
        &mut self,
        lane: Lane,
        model: &mut (impl StreamingSampler + Classifier + ?Sized),
        progress: Progress,
        on_accept: OnAccept,
    ) -> Result<bool> {
        self.deferred.take().map_or(Ok(()), Err)?;
        // New prompts start even if the batch is there already.
        self.collections[lane as usize].launch(&mut self.runner)?;
        self.runner.advance()?;
        loop {
            let collection = &mut self.collections[lane as usize];
            while collection.accept_next() {
                on_accept(collection)?;
                collection.check_failures(self.max_failure_fraction, self.runner.has_agents())?;
            }
            if collection.backlog.is_complete() {
                return Ok(true);
            }
            let (done, of) = collection.progress(&self.runner);
            if progress(done, of).is_break() {
                return Ok(false);
            }
            self.turn(model, true)?;
        }
    }

    /// One round of the sampler, the episodes and the rewards. If all are idle, it `may_wait` a moment.
    fn turn(
        &mut self,
        model: &mut (impl StreamingSampler + Classifier + ?Sized),
        may_wait: bool,
    ) -> Result<()> {
        let Self { runner, collections, .. } = self;
        runner.flush(model)?;
        if !runner.sample(model)? && may_wait {
            runner.wait_for_tools();
        }
        collections.iter_mut().try_for_each(|collection| collection.launch(runner))?;
        self.advance(Some(model), may_wait)
    }

    /// Takes episodes and rewards as far as they go. Only a reward model needs the `model`.
    fn advance(
        &mut self,
        mut model: Option<&mut (impl Classifier + ?Sized)>,
        may_wait: bool,
    ) -> Result<()> {
        self.runner.advance()?;
        for lane in [Lane::Training, Lane::Validation] {
            let enough = self.collections[lane as usize].enough_to_score();
            self.runner.release(lane, enough, model.as_deref_mut())?;
        }
        for ScoredGroup { lane, group, time } in self.runner.take_scored(may_wait)? {
            self.collections[lane as usize].finish(group, Some(time))?;
        }
        Ok(())
    }
}
