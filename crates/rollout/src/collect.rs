//! Keeps the sampler and the reward source busy until there are enough groups.
//!
//! Groups finish in any order, and a dropped one is replaced at once, but they are accepted in
//! prompt order. So the result does not depend on timing, and short answers gain nothing.

use std::collections::BTreeMap;
use std::ops::{ControlFlow, Range};
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use ferl_base::{Error, Result, Stream};
use ferl_config::OnFailure;
use ferl_data::{SINGLE_TURN, Tokenizer};
use ferl_plugins::Failure;
use ferl_protocol::{Classifier, SamplingParams, StreamingSampler};
use ferl_reward::{Outcome, Overlong};

use crate::agents::{Agents, Scoring, run_episode};
use crate::episode::{Counter, Episode, EpisodeStats, RequestQueue, Trajectory};
use crate::executor::Executor;
use crate::failures::Failures;
use crate::filter::{Dropped, Filter};
use crate::group::{EpisodeGroup, IndexedPrompt, Sample, complete_penalties};
use crate::reward_source::RewardSource;

/// How long the collector waits for tools before it looks for rewards and interrupts.
const POLL_INTERVAL: Duration = Duration::from_millis(10);

/// Finished groups that may wait for a slower, earlier one, as a multiple of `max_in_flight`.
const WAITING_FACTOR: usize = 8;

pub struct Collector {
    pub tokenizer: Arc<Tokenizer>,
    pub reward_source: RewardSource,
    /// `None` if every row has a single turn.
    pub agents: Option<Agents>,
    /// The length penalty, which is added to every reward, whoever gave it.
    pub overlong: Option<Overlong>,
    /// The share of samples that may go unscored before that is an error.
    pub max_failure_fraction: f64,
    pub on_failure: OnFailure,
    /// How many responses the samplers generate at once, over all replicas.
    pub capacity: usize,
}

pub struct Sampling {
    pub params: SamplingParams,
    /// The number of responses to each prompt.
    pub samples: usize,
    /// The random stream, which is keyed by a prompt's index and then by the sample's.
    pub random: Stream,
    pub greedy_baseline: bool,
}

/// The batch that one collection is to fill.
pub struct BatchSpec<'a> {
    pub groups: usize,
    pub filter: Option<&'a Filter>,
    /// Prompts to keep in flight for each group that is still missing. At least 1.
    pub oversampling: f64,
    /// The most prompts to use.
    pub max_prompts: usize,
    /// The most prompts in flight. It bounds the memory, and the work of each sampler step.
    pub max_in_flight: usize,
    /// Gives the prompts at a range of positions, counted from this collection's first.
    pub prompts: &'a dyn Fn(Range<usize>) -> Result<Vec<IndexedPrompt>>,
}

/// Is told how many responses are scored, and how many are wanted. It may stop the collection.
pub type Progress<'a> = &'a dyn Fn(usize, usize) -> ControlFlow<()>;

#[derive(Default)]
pub struct Collected {
    /// In prompt order. Fewer than were wanted only if `max_prompts` was reached.
    /// [`Collector::stream`] leaves it empty.
    pub groups: Vec<EpisodeGroup>,
    kept: usize,
    pub dropped: Vec<Dropped>,
    /// The unscored responses of the kept and the dropped groups.
    pub failures: Failures,
    /// The statistics of the kept and the dropped groups' episodes, except single-turn ones.
    /// Episodes that differ only in their counts of events are summed into one.
    pub episode_stats: Vec<EpisodeStats>,
}

impl Collected {
    /// How many prompts were used up. Any beyond them were abandoned, and can be used again.
    pub fn prompts_used(&self) -> usize {
        self.kept + self.dropped.len()
    }

    fn add_stats(&mut self, stats: &EpisodeStats) {
        fn kind(stats: &EpisodeStats) -> (bool, Option<&String>) {
            (stats.has_tools, stats.tool_failure.as_ref().map(|(tool, _)| tool))
        }
        match self.episode_stats.iter_mut().find(|sum| kind(sum) == kind(stats)) {
            Some(sum) => Counter::ALL.iter().for_each(|&(of, _)| sum.add(of, stats.count(of))),
            None => self.episode_stats.push(stats.clone()),
        }
    }
}

/// A group under way. Its last slot is the greedy response's, if there is one.
struct Pending {
    input: Rc<IndexedPrompt>,
    ended: Vec<Option<(Trajectory, EpisodeStats, String)>>,
    scored: Vec<Option<Sample>>,
}

/// An episode that has ended.
struct EndedEpisode {
    id: u64,
    trajectory: Trajectory,
    stats: EpisodeStats,
    scoring: Result<Scoring, Failure>,
}

/// The state of one collection. A group is known by its prompt's position, and an episode by
/// that position and its slot in the group.
struct Collection<'a> {
    sampling: &'a Sampling,
    batch: &'a BatchSpec<'a>,
    queue: &'a RequestQueue,
    tokenizer: &'a Tokenizer,
    reward_source: &'a mut RewardSource,
    agents: Option<&'a Agents>,
    overlong: Option<Overlong>,
    max_failure_fraction: f64,
    on_failure: OnFailure,
    launched: usize,
    episodes: Executor<'a, EndedEpisode>,
    pending: BTreeMap<usize, Pending>,
    /// Finished groups that wait for an earlier one.
    finished: BTreeMap<usize, (EpisodeGroup, Option<Dropped>)>,
    /// Finished groups that the filter keeps, whether accepted or waiting.
    kept: usize,
    /// Responses that have an outcome, in the pending groups.
    partly_scored: usize,
    collected: Collected,
}

impl Collector {
    /// `None` if `progress` stopped it.
    pub fn collect(
        &mut self,
        model: &mut (impl StreamingSampler + Classifier + ?Sized),
        sampling: &Sampling,
        batch: &BatchSpec,
        progress: Progress,
    ) -> Result<Option<Collected>> {
        let mut groups = Vec::new();
        let collected = self.stream(model, sampling, batch, progress, &mut |group| {
            groups.push(group);
            Ok(())
        })?;
        complete_penalties(&mut groups);
        Ok(collected.map(|collected| Collected { groups, ..collected }))
    }

    /// Like [`Self::collect`], but hands each group to `take` as soon as it is accepted.
    pub fn stream(
        &mut self,
        model: &mut (impl StreamingSampler + Classifier + ?Sized),
        sampling: &Sampling,
        batch: &BatchSpec,
        progress: Progress,
        take: &mut dyn FnMut(EpisodeGroup) -> Result<()>,
    ) -> Result<Option<Collected>> {
        let queue = RequestQueue::default();
        let collection = Collection {
            sampling,
            batch,
            queue: &queue,
            tokenizer: &self.tokenizer,
            reward_source: &mut self.reward_source,
            agents: self.agents.as_ref(),
            overlong: self.overlong,
            max_failure_fraction: self.max_failure_fraction,
            on_failure: self.on_failure,
            launched: 0,
            episodes: Executor::new(),
            pending: BTreeMap::new(),
            finished: BTreeMap::new(),
            kept: 0,
            partly_scored: 0,
            collected: Collected::default(),
        };
        // The episodes that are left end with `run`, and queue their cancellations.
        let collected = collection.run(model, progress, take);
        self.reward_source.cancel_all();
        let cancelled = queue.flush(model);
        let collected = collected?;
        cancelled.map(|()| collected)
    }
}

impl Collection<'_> {
    /// Samples and scores until the batch is complete. `None` if `progress` stopped it.
    fn run(
        mut self,
        model: &mut (impl StreamingSampler + Classifier + ?Sized),
        progress: Progress,
        take: &mut dyn FnMut(EpisodeGroup) -> Result<()>,
    ) -> Result<Option<Collected>> {
        while !self.is_complete() {
            if progress(self.scored(), self.batch.groups * self.slots()).is_break() {
                return Ok(None);
            }
            self.queue.flush(model)?;
            if self.queue.is_waiting() {
                self.queue.poll(model)?;
            } else if !self.episodes.is_empty() {
                self.episodes.wait(POLL_INTERVAL);
            }
            self.launch()?;
            for ended in self.episodes.advance() {
                self.score(ended)?;
            }
            for (id, outcome) in self.reward_source.outcomes(model, self.episodes.is_empty())? {
                self.record(id, outcome)?;
            }
            while self.accept_next(take)? {
                self.check_failures()?;
            }
        }
        Ok(Some(self.collected))
    }

    /// The fraction is of a whole batch at least, so that one bad group cannot stop a run.
    fn check_failures(&self) -> Result<()> {
        let failures = &self.collected.failures;
        let responses = self.collected.prompts_used().max(self.batch.groups) * self.slots();
        let is_too_many = failures.total() as f64 > self.max_failure_fraction * responses as f64;
        let Some(cause) = failures.causes().first().filter(|_| is_too_many) else {
            return Ok(());
        };
        let culprit = if self.agents.is_some() { "agent or the reward" } else { "reward" };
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

    fn slots(&self) -> usize {
        self.sampling.samples + usize::from(self.sampling.greedy_baseline)
    }

    fn is_complete(&self) -> bool {
        self.collected.kept == self.batch.groups
            || self.collected.prompts_used() == self.batch.max_prompts
    }

    fn scored(&self) -> usize {
        (self.kept * self.slots() + self.partly_scored).min(self.batch.groups * self.slots())
    }

    /// Starts as many prompts as the missing groups call for.
    fn launch(&mut self) -> Result<()> {
        let BatchSpec { groups, oversampling, max_prompts, max_in_flight, .. } = *self.batch;
        // Rows are read in large parts, which cost less than a few at each sampler step.
        if self.pending.len() > max_in_flight / 2
            || self.finished.len() >= max_in_flight.saturating_mul(WAITING_FACTOR)
        {
            return Ok(());
        }
        let wanted = (groups.saturating_sub(self.kept) as f64 * oversampling).ceil() as usize;
        let more = wanted.min(max_in_flight).saturating_sub(self.pending.len());
        let positions = self.launched..max_prompts.min(self.launched + more);
        if positions.is_empty() {
            return Ok(());
        }
        for (position, input) in positions.clone().zip((self.batch.prompts)(positions)?) {
            self.launch_group(position, Rc::new(input));
        }
        Ok(())
    }

    fn launch_group(&mut self, position: usize, input: Rc<IndexedPrompt>) {
        let Sampling { params, samples, random, .. } = self.sampling;
        let store = self.tokenizer.media().ok().map(Arc::as_ref);
        for slot in 0..self.slots() {
            let temperature = if slot < *samples { params.temperature } else { 0.0 };
            let params = SamplingParams { temperature, ..params.clone() };
            let episode = Episode::new(self.queue, store, params, random.child(input.index), slot);
            let id = (position * self.slots() + slot) as u64;
            let (agents, input) = (self.agents, input.clone());
            self.episodes.push(async move {
                let scoring = run_episode(agents, &episode, &input.prompt).await;
                let (trajectory, stats) = episode.end();
                EndedEpisode { id, trajectory, stats, scoring }
            });
        }
        let (ended, scored) = (0..self.slots()).map(|_| (None, None)).unzip();
        self.pending.insert(position, Pending { input, ended, scored });
        self.launched += 1;
    }

    /// Submits an episode to the reward source, unless it has its outcome already.
    fn score(&mut self, ended: EndedEpisode) -> Result<()> {
        let EndedEpisode { id, trajectory, stats, scoring } = ended;
        let (position, slot) = self.locate(id);
        let pending = self.pending.get_mut(&position).expect("an episode that was launched");
        let (prompt, tokenizer) = (&pending.input.prompt, self.tokenizer);
        let text = tokenizer.decode(&trajectory.conversation().1, true)?;
        let outcome = match scoring {
            Ok(Scoring::Deferred(fields)) => {
                let mut extra_info = prompt.extra_info.clone();
                extra_info.extend(fields);
                if prompt.agent != SINGLE_TURN {
                    extra_info.insert("num_turns".into(), stats.turns().into());
                }
                self.reward_source.submit(id, prompt, &trajectory, &text, extra_info, tokenizer)?;
                None
            }
            Ok(Scoring::Given(reward)) => Some(Ok(reward)),
            Err(failure) => Some(Err(failure)),
        };
        pending.ended[slot] = Some((trajectory, stats, text));
        outcome.map_or(Ok(()), |outcome| self.record(id, outcome))
    }

    fn locate(&self, id: u64) -> (usize, usize) {
        (id as usize / self.slots(), id as usize % self.slots())
    }

    fn record(&mut self, id: u64, mut outcome: Outcome) -> Result<()> {
        let (position, slot) = self.locate(id);
        let pending = self.pending.get_mut(&position).expect("an episode that was submitted");
        let (trajectory, stats, text) =
            pending.ended[slot].take().expect("an episode that was submitted");
        if let (Some(overlong), Ok(reward)) = (self.overlong, &mut outcome) {
            overlong.apply(reward, trajectory.length);
        }
        pending.scored[slot] = Some(Sample { trajectory, stats, text, outcome, penalty: None });
        self.partly_scored += 1;
        if pending.scored.iter().all(Option::is_some) {
            let Pending { input, scored, .. } = self.pending.remove(&position).expect("just seen");
            let mut samples: Vec<_> = scored.into_iter().flatten().collect();
            let greedy = samples.split_off(self.sampling.samples).pop();
            let input = Rc::into_inner(input).expect("its episodes have ended");
            let mut group = EpisodeGroup { input, samples, greedy };
            if self.on_failure == OnFailure::LowestScore {
                group.penalise_failures();
            }
            let dropped =
                self.batch.filter.map_or(Ok(None), |filter| filter.drop_reason(&group))?;
            self.partly_scored -= self.slots();
            self.kept += usize::from(dropped.is_none());
            self.finished.insert(position, (group, dropped));
        }
        Ok(())
    }

    /// Takes the group that is next in prompt order, if it has finished and is still needed.
    fn accept_next(&mut self, take: &mut dyn FnMut(EpisodeGroup) -> Result<()>) -> Result<bool> {
        if self.is_complete() {
            return Ok(false);
        }
        let collected = &mut self.collected;
        let Some((group, dropped)) = self.finished.remove(&collected.prompts_used()) else {
            return Ok(false);
        };
        let prompt = &group.input.prompt;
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
                take(group)?;
            }
        }
        Ok(true)
    }
}
