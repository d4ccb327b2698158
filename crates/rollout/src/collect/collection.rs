//! The groups of one lane: it starts those that its backlog admits, and fills a batch from them.

use std::time::Duration;

use ferl_base::{Error, Result};
use ferl_data::{SINGLE_TURN, Tokenizer};

use super::backlog::{Backlog, Position};
use super::batch::{BatchSpec, Collected};
use super::runner::{GroupRunner, Lane};
use crate::filter::Dropped;
use crate::group::{EpisodeGroup, IndexedPrompt};
use crate::stored::StoredGroups;

/// Finished groups that may wait for a slower, earlier one, as a multiple of `max_in_flight`.
const WAITING_FACTOR: usize = 8;

pub(super) struct Collection {
    lane: Lane,
    pub backlog: Backlog<Finished>,
    /// That of the latest batch, which holds until the next is asked for.
    spec: Option<BatchSpec>,
    pub collected: Collected,
    /// The finished groups of the checkpoint that the run goes on from, until their draws start.
    pub stored: StoredGroups,
}

pub(super) struct Finished {
    pub group: EpisodeGroup,
    dropped: Option<Dropped>,
    /// `None` for a group from a checkpoint.
    time: Option<Duration>,
}

impl Collection {
    pub fn new(lane: Lane, position: Position) -> Self {
        let (collected, stored) = Default::default();
        Self { lane, backlog: Backlog::new(position), spec: None, collected, stored }
    }

    pub fn begin(&mut self, spec: BatchSpec) {
        self.backlog.begin_step(spec.quota);
        self.spec = Some(spec);
    }

    /// Starts no more prompts.
    pub fn close(&mut self) {
        self.spec = None;
    }

    /// How many of the batch's responses are scored, and how many it has.
    pub fn progress(&self, runner: &GroupRunner) -> (usize, usize) {
        let all = self.backlog.quota.groups * self.slots();
        (all.min(self.backlog.usable() * self.slots() + runner.partly_scored(self.lane)), all)
    }

    fn slots(&self) -> usize {
        self.spec.as_ref().map_or(0, |spec| spec.sampling.slots())
    }

    /// How many ended groups are worth scoring together while others still run. Without staleness
    /// none are, so that what is scored together does not depend on timing.
    pub fn enough_to_score(&self) -> usize {
        let (quota, usable) = (&self.backlog.quota, self.backlog.usable());
        match quota.max_staleness {
            0 => usize::MAX,
            _ if self.backlog.is_complete() => quota.groups,
            _ => quota.groups.saturating_sub(usable),
        }
    }

    /// Starts the prompts that the backlog admits.
    pub fn launch(&mut self, runner: &mut GroupRunner) -> Result<()> {
        let Some(BatchSpec { sampling, max_in_flight, prompts, .. }) = &self.spec else {
            return Ok(());
        };
        // Rows are read in large parts, which cost less than a few at each sampler step.
        if self.backlog.running() > max_in_flight / 2
            || self.backlog.finished_count() >= max_in_flight.saturating_mul(WAITING_FACTOR)
        {
            return Ok(());
        }
        let draws = self.backlog.admissible(*max_in_flight);
        if draws.is_empty() {
            return Ok(());
        }
        let (sampling, prompts) = (sampling.clone(), prompts.clone());
        for run in draws.chunk_by(|draw, next| draw + 1 == *next) {
            for input in prompts(run[0]..run[0] + run.len() as u64)? {
                self.backlog.admit(input.index, input.epoch);
                match self.restore(&input, &runner.tokenizer) {
                    Some(group) => self.finish(group, None)?,
                    None => runner.start(self.lane, input, &sampling),
                }
            }
        }
        Ok(())
    }

    /// The checkpoint's group for the draw that was just admitted, if it can be trained in time.
    fn restore(&mut self, input: &IndexedPrompt, tokenizer: &Tokenizer) -> Option<EpisodeGroup> {
        let group = self.stored.restore(input, tokenizer).unwrap_or_else(|error| {
            self.collected.unrestored.push((input.prompt.location.clone(), error));
            None
        });
        group.filter(|it| it.oldest_version().is_none_or(|oldest| self.backlog.backdate(oldest)))
    }

    pub fn finish(&mut self, group: EpisodeGroup, time: Option<Duration>) -> Result<()> {
        let filter = self.spec.as_ref().and_then(|spec| spec.filter.as_ref());
        let dropped = filter.map_or(Ok(None), |filter| filter.drop_reason(&group))?;
        let draw = group.input.index;
        self.backlog.finish(draw, Finished { group, dropped, time }, dropped.is_some());
        Ok(())
    }

    /// Adds to the batch the next group that it may have. False if there is none.
    pub fn accept_next(&mut self) -> bool {
        let Some(Finished { group, dropped, time }) = self.backlog.take() else { return false };
        let (collected, prompt) = (&mut self.collected, &group.input.prompt);
        collected.epoch = group.input.epoch;
        for sample in group.responses() {
            if let Err(failure) = &sample.outcome {
                collected.failures.add(&prompt.location, failure, sample.penalty.is_none());
            }
        }
        if prompt.agent != SINGLE_TURN {
            group.samples.iter().for_each(|sample| collected.add_stats(&sample.stats));
        }
        match dropped {
            Some(reason) => collected.dropped.push(reason),
            None => {
                collected.kept += 1;
                collected.groups.push(group);
                collected.seconds.extend(time.map(|time| time.as_secs_f64()));
            }
        }
        true
    }

    /// The fraction is of a whole batch at least, so that one bad group cannot stop a run.
    pub fn check_failures(&self, max_fraction: f64, has_agents: bool) -> Result<()> {
        let failures = &self.collected.failures;
        let prompts = self.collected.prompts_used() + self.backlog.overtaken();
        let responses = prompts.max(self.backlog.quota.groups) * self.slots();
        let is_too_many = failures.total() as f64 > max_fraction * responses as f64;
        let Some(cause) = failures.causes().first().filter(|_| is_too_many) else {
            return Ok(());
        };
        let culprit = if has_agents { "agent or the reward" } else { "reward" };
        Err(Error::new(
            "reward",
            format!(
                "at least {} of {responses} responses could not be scored. The first was for {}:\n{}",
                failures.total(),
                cause.location,
                cause.first
            ),
            format!(
                "fix the {culprit} function, or allow more failures with reward.max_failure_fraction"
            ),
        ))
    }
}
