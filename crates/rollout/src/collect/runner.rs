//! Takes groups from their prompts to their rewards. It does not decide which, or when.

use std::collections::BTreeMap;
use std::mem::take;
use std::ops::Range;
use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, Instant};

use ferl_base::Result;
use ferl_config::OnFailure;
use ferl_data::{SINGLE_TURN, Tokenizer};
use ferl_plugins::Failure;
use ferl_protocol::{Classifier, SamplingParams, StreamingSampler};
use ferl_reward::{Outcome, Overlong};

use super::batch::Sampling;
use crate::agents::{Agents, Scoring, run_episode};
use crate::episode::{Episode, EpisodeStats, RequestQueue, Trajectory};
use crate::executor::Executor;
use crate::group::{EpisodeGroup, IndexedPrompt, Sample};
use crate::reward_source::RewardSource;

/// How long the collector waits for tools before it looks for rewards and interrupts.
const POLL_INTERVAL: Duration = Duration::from_millis(10);

/// What a group is sampled for. A validation shares the samplers with training's groups.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Lane {
    Training,
    Validation,
}

/// Each episode has an id, and those of a group are consecutive.
pub struct GroupRunner {
    pub tokenizer: Arc<Tokenizer>,
    reward_source: RewardSource,
    agents: Option<Rc<Agents>>,
    overlong: Option<Overlong>,
    on_failure: OnFailure,
    queue: Rc<RequestQueue>,
    episodes: Executor<'static, EndedEpisode>,
    /// By the id of the group's first episode.
    pending: BTreeMap<u64, Pending>,
    next_id: u64,
    lanes: [LaneState; 2],
    scored: Vec<ScoredGroup>,
    /// Since when the samplers have had work, if they have any.
    busy_since: Option<Instant>,
    busy_time: Duration,
}

#[derive(Default)]
struct LaneState {
    /// The episodes that have not ended.
    episodes: usize,
    /// Responses that have an outcome, in the pending groups.
    partly_scored: usize,
    /// The ids of the groups whose episodes have all ended since the last release.
    ended: Vec<Range<u64>>,
}

/// A group under way.
struct Pending {
    lane: Lane,
    input: Rc<IndexedPrompt>,
    began: Instant,
    /// The slots after this many are the greedy response's.
    samples: usize,
    unended: usize,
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

pub(super) struct ScoredGroup {
    pub lane: Lane,
    pub group: EpisodeGroup,
    pub time: Duration,
}

impl GroupRunner {
    /// `agents` is `None` if every row has a single turn. `overlong` is the length penalty, which is
    /// added to every reward, whoever gave it.
    pub fn new(
        tokenizer: Arc<Tokenizer>,
        reward_source: RewardSource,
        agents: Option<Agents>,
        overlong: Option<Overlong>,
        on_failure: OnFailure,
    ) -> Self {
        Self {
            tokenizer,
            reward_source,
            agents: agents.map(Rc::new),
            overlong,
            on_failure,
            queue: Rc::default(),
            episodes: Executor::new(),
            pending: BTreeMap::new(),
            next_id: 0,
            lanes: Default::default(),
            scored: Vec::new(),
            busy_since: None,
            busy_time: Duration::ZERO,
        }
    }

    pub(super) fn has_agents(&self) -> bool {
        self.agents.is_some()
    }

    pub(super) fn partly_scored(&self, lane: Lane) -> usize {
        self.lanes[lane as usize].partly_scored
    }

    pub(super) fn start(&mut self, lane: Lane, input: IndexedPrompt, sampling: &Sampling) {
        let (input, slots) = (Rc::new(input), sampling.slots());
        let Sampling { params, samples, random, .. } = sampling;
        for slot in 0..slots {
            let temperature = if slot < *samples { params.temperature } else { 0.0 };
            let params = SamplingParams { temperature, ..params.clone() };
            let (id, random) = (self.next_id + slot as u64, random.child(input.index));
            let (queue, agents, input) = (self.queue.clone(), self.agents.clone(), input.clone());
            let store = self.tokenizer.media().ok().cloned();
            self.episodes.push(async move {
                let episode = Episode::new(&queue, store.as_deref(), params, random, slot);
                let scoring = run_episode(agents.as_deref(), &episode, &input.prompt).await;
                let (trajectory, stats) = episode.end();
                EndedEpisode { id, trajectory, stats, scoring }
            });
        }
        let (ended, scored) = (0..slots).map(|_| (None, None)).unzip();
        let (began, samples) = (Instant::now(), *samples);
        let pending = Pending { lane, input, began, samples, unended: slots, ended, scored };
        self.pending.insert(self.next_id, pending);
        self.next_id += slots as u64;
        self.lanes[lane as usize].episodes += slots;
    }

    /// Tells the episodes, when they next advance, that the wait for new weights is on none of their
    /// clocks. That ends with the next flush.
    pub fn pause_clocks(&self) {
        self.agents.iter().for_each(|agents| agents.set_paused(true));
    }

    /// Sends the sampler what the episodes have asked of it.
    pub(super) fn flush(&mut self, sampler: &mut (impl StreamingSampler + ?Sized)) -> Result<()> {
        self.agents.iter().for_each(|agents| agents.set_paused(false));
        self.queue.flush(sampler)
    }

    /// How many responses the sampler has been asked for and has not finished.
    pub(super) fn awaited(&self) -> usize {
        self.queue.running()
    }

    /// Lets the sampler make some progress. False if it has nothing to do.
    pub(super) fn sample(
        &mut self,
        sampler: &mut (impl StreamingSampler + ?Sized),
    ) -> Result<bool> {
        let is_busy = self.awaited() > 0;
        self.set_busy(is_busy);
        if is_busy {
            self.queue.poll(sampler)?;
        }
        Ok(is_busy)
    }

    pub(super) fn set_busy(&mut self, is_busy: bool) {
        let now = Instant::now();
        self.busy_time += self.busy_since.map_or(Duration::ZERO, |since| now - since);
        self.busy_since = is_busy.then_some(now);
    }

    pub(super) fn take_busy_time(&mut self) -> Duration {
        self.set_busy(self.busy_since.is_some());
        take(&mut self.busy_time)
    }

    /// Sleeps for a moment, unless an episode can go on or there is none.
    pub(super) fn wait_for_tools(&self) {
        if !self.episodes.is_empty() {
            self.episodes.wait(POLL_INTERVAL);
        }
    }

    /// Takes each episode as far as it can go, and submits those that end for their rewards.
    pub(super) fn advance(&mut self) -> Result<()> {
        self.episodes.advance().into_iter().try_for_each(|ended| self.submit(ended))
    }

    /// Has a source that scores many responses at once score the lane's ended groups, if there are
    /// `enough` of them or no more will come.
    pub(super) fn release(
        &mut self,
        lane: Lane,
        enough: usize,
        model: Option<&mut (impl Classifier + ?Sized)>,
    ) -> Result<()> {
        let LaneState { episodes, ended, .. } = &mut self.lanes[lane as usize];
        let is_able = model.is_some() || !self.reward_source.is_model();
        if ended.is_empty() || !is_able || (*episodes > 0 && ended.len() < enough) {
            return Ok(());
        }
        let ids = take(ended).into_iter().flatten().collect();
        self.reward_source.release(&ids, model)?.into_iter().for_each(|it| self.record(it));
        Ok(())
    }

    /// The groups that now have all their rewards. It waits a moment for one only if it `may_wait`
    /// and every episode has ended.
    pub(super) fn take_scored(&mut self, may_wait: bool) -> Result<Vec<ScoredGroup>> {
        let outcomes = self.reward_source.outcomes(may_wait && self.episodes.is_empty())?;
        outcomes.into_iter().for_each(|outcome| self.record(outcome));
        Ok(take(&mut self.scored))
    }

    /// Ends every group. The episodes queue their cancellations, which the next flush sends.
    pub(super) fn cancel_all(&mut self) {
        (self.episodes, self.lanes) = (Executor::new(), Default::default());
        self.pending.clear();
        self.scored.clear();
        self.reward_source.cancel_all();
        self.set_busy(false);
    }

    /// Submits an episode to the reward source, unless it has its outcome already.
    fn submit(&mut self, ended: EndedEpisode) -> Result<()> {
        let EndedEpisode { id, trajectory, stats, scoring } = ended;
        let (first, pending) = group_of(&mut self.pending, id);
        let (prompt, tokenizer) = (&pending.input.prompt, &self.tokenizer);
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
        pending.ended[(id - first) as usize] = Some((trajectory, stats, text));
        let lane = &mut self.lanes[pending.lane as usize];
        lane.episodes -= 1;
        pending.unended -= 1;
        if pending.unended == 0 {
            lane.ended.push(first..first + pending.ended.len() as u64);
        }
        outcome.into_iter().for_each(|outcome| self.record((id, outcome)));
        Ok(())
    }

    fn record(&mut self, (id, mut outcome): (u64, Outcome)) {
        let (first, pending) = group_of(&mut self.pending, id);
        let slot = (id - first) as usize;
        let (trajectory, stats, text) =
            pending.ended[slot].take().expect("an episode that was submitted");
        if let (Some(overlong), Ok(reward)) = (self.overlong, &mut outcome) {
            overlong.apply(reward, trajectory.length);
        }
        pending.scored[slot] = Some(Sample { trajectory, stats, text, outcome, penalty: None });
        let lane_state = &mut self.lanes[pending.lane as usize];
        lane_state.partly_scored += 1;
        if pending.scored.iter().any(Option::is_none) {
            return;
        }
        let Pending { lane, input, began, samples: count, scored, .. } =
            self.pending.remove(&first).expect("just seen");
        lane_state.partly_scored -= scored.len();
        lane_state.ended.retain(|ids| ids.start != first);
        let mut samples: Vec<_> = scored.into_iter().flatten().collect();
        let greedy = samples.split_off(count).pop();
        let input = Rc::into_inner(input).expect("its episodes have ended");
        let mut group = EpisodeGroup { input, samples, greedy };
        if self.on_failure == OnFailure::LowestScore {
            group.penalise_failures();
        }
        self.scored.push(ScoredGroup { lane, group, time: began.elapsed() });
    }
}

/// The group of the episode `id`, and the id of its first episode.
fn group_of(pending: &mut BTreeMap<u64, Pending>, id: u64) -> (u64, &mut Pending) {
    let (&first, group) = pending.range_mut(..=id).next_back().expect("an episode that began");
    (first, group)
}
