//! Keeps the sampler and the judge busy until there are enough groups.
//!
//! Groups finish in any order, and a dropped one is replaced at once, but they are accepted in
//! draw order. So the result does not depend on timing, and short answers gain nothing.

use std::collections::BTreeMap;
use std::ops::{ControlFlow, Range};
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use ferl_base::{Error, Result, Stream};
use ferl_config::OnFailure;
use ferl_data::{SINGLE_TURN, Tokenizer};
use ferl_protocol::{Classifier, SamplingParams, StreamingSampler};
use ferl_reward::{Failure, Outcome, Overlong};

use crate::agents::{Verdict, play};
use crate::episode::{Desk, Episode};
use crate::group::complete_penalties;
use crate::running::Running;
use crate::{
    Agents, Conduct, Draw, Dropped, Event, Failures, Filter, Group, Judge, Sample, Transcript,
};

/// How long the collector waits for tools before it looks for rewards and interrupts.
const PATIENCE: Duration = Duration::from_millis(10);

/// Finished groups that may wait for a slower, earlier one, as a multiple of `Demand::at_once`.
const WAITING_FACTOR: usize = 8;

pub struct Collector {
    pub tokenizer: Arc<Tokenizer>,
    pub judge: Judge,
    /// `None` if every row has a single turn.
    pub agents: Option<Agents>,
    /// For the rewards that agents give. The judge applies its own.
    pub overlong: Option<Overlong>,
    /// The share of samples that may go unscored before that is an error.
    pub max_failure_fraction: f64,
    pub on_failure: OnFailure,
    /// The responses that the samplers draw at once, over all replicas.
    pub capacity: usize,
}

pub struct Sampling {
    pub params: SamplingParams,
    /// Responses to each prompt.
    pub samples: usize,
    /// Its children are keyed by draw number, and theirs by sample.
    pub random: Stream,
    pub greedy_baseline: bool,
}

pub struct Demand<'a> {
    pub groups: usize,
    pub filter: Option<&'a Filter>,
    /// Draws to keep under way for each group that is still missing. At least 1.
    pub oversampling: f64,
    /// The most draws to make.
    pub limit: usize,
    /// The most draws to have under way. It bounds the memory, and the work of each pass.
    pub at_once: usize,
    /// Gives draws by their place among this collection's, from 0.
    pub draws: &'a dyn Fn(Range<usize>) -> Result<Vec<Draw>>,
}

/// Hears how many responses are scored, of how many. It may stop the collection.
pub type Watcher<'a> = &'a dyn Fn(usize, usize) -> ControlFlow<()>;

#[derive(Default)]
pub struct Collected {
    /// In draw order. Fewer than were wanted only if the limit was reached.
    /// [`Collector::stream`] leaves it empty.
    pub groups: Vec<Group>,
    kept: usize,
    pub dropped: Vec<Dropped>,
    /// Of the kept and the dropped groups.
    pub failures: Failures,
    /// Of the samples in the kept and the dropped groups, except those of the single-turn agent.
    /// Episodes that differ only in their counts of events are summed into one.
    pub conducts: Vec<Conduct>,
}

impl Collected {
    /// The draws that were used up. Any beyond them were abandoned, and can be drawn again.
    pub fn draws(&self) -> usize {
        self.kept + self.dropped.len()
    }

    fn add_conduct(&mut self, conduct: &Conduct) {
        fn kind(conduct: &Conduct) -> (bool, Option<&String>) {
            (conduct.has_tools, conduct.tool_failure.as_ref().map(|(tool, _)| tool))
        }
        match self.conducts.iter_mut().find(|sum| kind(sum) == kind(conduct)) {
            Some(sum) => {
                Event::ALL.into_iter().for_each(|(event, _)| sum.add(event, conduct.count(event)));
            }
            None => self.conducts.push(conduct.clone()),
        }
    }
}

/// A group under way. Its last slot is the greedy response's, if there is one.
struct Pending {
    draw: Rc<Draw>,
    played: Vec<Option<(Transcript, Conduct, String)>>,
    scored: Vec<Option<Sample>>,
}

/// An episode that has ended.
struct Played {
    id: u64,
    transcript: Transcript,
    conduct: Conduct,
    verdict: Result<Verdict, Failure>,
}

/// The state of one collection. Draws are named by their place, and episodes by place and slot.
struct Collection<'a> {
    sampling: &'a Sampling,
    demand: &'a Demand<'a>,
    desk: &'a Desk,
    agents: Option<&'a Agents>,
    on_failure: OnFailure,
    launched: usize,
    episodes: Running<'a, Played>,
    pending: BTreeMap<usize, Pending>,
    /// Finished groups that wait for an earlier one.
    finished: BTreeMap<usize, (Group, Option<Dropped>)>,
    /// Finished groups that the filter keeps, whether accepted or waiting.
    kept: usize,
    /// Responses that have an outcome, in the pending groups.
    partly_scored: usize,
    collected: Collected,
}

impl Collector {
    /// `None` if `watcher` stopped it.
    pub fn collect(
        &mut self,
        model: &mut (impl StreamingSampler + Classifier + ?Sized),
        sampling: &Sampling,
        demand: &Demand,
        watcher: Watcher,
    ) -> Result<Option<Collected>> {
        let mut groups = Vec::new();
        let collected = self.stream(model, sampling, demand, watcher, &mut |group| {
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
        demand: &Demand,
        watcher: Watcher,
        take: &mut dyn FnMut(Group) -> Result<()>,
    ) -> Result<Option<Collected>> {
        let desk = Desk::default();
        // The episodes that are left end with `run`, and leave their cancellations at the desk.
        let collected = self.run(model, &desk, sampling, demand, watcher, take);
        self.judge.cancel_all();
        let cancelled = desk.send(model);
        let collected = collected?;
        cancelled.map(|()| collected)
    }

    fn run(
        &mut self,
        model: &mut (impl StreamingSampler + Classifier + ?Sized),
        desk: &Desk,
        sampling: &Sampling,
        demand: &Demand,
        watcher: Watcher,
        take: &mut dyn FnMut(Group) -> Result<()>,
    ) -> Result<Option<Collected>> {
        let Self { tokenizer, judge, agents, overlong, max_failure_fraction, on_failure, .. } =
            self;
        let mut collection = Collection {
            sampling,
            demand,
            desk,
            agents: agents.as_ref(),
            on_failure: *on_failure,
            launched: 0,
            episodes: Running::new(),
            pending: BTreeMap::new(),
            finished: BTreeMap::new(),
            kept: 0,
            partly_scored: 0,
            collected: Collected::default(),
        };
        while !collection.is_complete() {
            if watcher(collection.scored(), demand.groups * collection.slots()).is_break() {
                return Ok(None);
            }
            desk.send(model)?;
            if desk.is_waiting() {
                desk.receive(model)?;
            } else if !collection.episodes.is_empty() {
                collection.episodes.wait(PATIENCE);
            }
            collection.launch()?;
            for played in collection.episodes.advance() {
                collection.hand_in(played, judge, *overlong, tokenizer)?;
            }
            for (id, outcome) in judge.outcomes(model, collection.episodes.is_empty())? {
                collection.record(id, outcome)?;
            }
            while collection.accept_next(take)? {
                collection.check_failures(*max_failure_fraction)?;
            }
        }
        Ok(Some(collection.collected))
    }
}

impl Collection<'_> {
    /// Judged against a whole batch at least, so that one bad group cannot stop a run.
    fn check_failures(&self, max_fraction: f64) -> Result<()> {
        let failures = &self.collected.failures;
        let responses = self.collected.draws().max(self.demand.groups) * self.slots();
        let is_too_many = failures.total() as f64 > max_fraction * responses as f64;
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
                "mend the {culprit} function, or allow more failures with reward.max_failure_fraction"
            ),
        ))
    }

    fn slots(&self) -> usize {
        self.sampling.samples + usize::from(self.sampling.greedy_baseline)
    }

    fn is_complete(&self) -> bool {
        self.collected.kept == self.demand.groups || self.collected.draws() == self.demand.limit
    }

    fn scored(&self) -> usize {
        (self.kept * self.slots() + self.partly_scored).min(self.demand.groups * self.slots())
    }

    /// Brings the draws under way up to what is missing.
    fn launch(&mut self) -> Result<()> {
        let Demand { groups, oversampling, limit, at_once, .. } = *self.demand;
        // Rows are read in large parts, which cost less than a few in each pass.
        if self.pending.len() > at_once / 2
            || self.finished.len() >= at_once.saturating_mul(WAITING_FACTOR)
        {
            return Ok(());
        }
        let wanted = (groups.saturating_sub(self.kept) as f64 * oversampling).ceil() as usize;
        let more = wanted.min(at_once).saturating_sub(self.pending.len());
        let places = self.launched..limit.min(self.launched + more);
        if places.is_empty() {
            return Ok(());
        }
        let Sampling { params, samples, random, .. } = self.sampling;
        for (place, draw) in places.clone().zip((self.demand.draws)(places)?) {
            let draw = Rc::new(draw);
            for slot in 0..self.slots() {
                let temperature = if slot < *samples { params.temperature } else { 0.0 };
                let params = SamplingParams { temperature, ..params.clone() };
                let episode = Episode::new(self.desk, params, random.child(draw.number), slot);
                let (id, agents, draw) =
                    ((place * self.slots() + slot) as u64, self.agents, draw.clone());
                self.episodes.push(async move {
                    let verdict = play(agents, &episode, &draw.prompt).await;
                    let (transcript, conduct) = episode.end();
                    Played { id, transcript, conduct, verdict }
                });
            }
            let (played, scored) = (0..self.slots()).map(|_| (None, None)).unzip();
            self.pending.insert(place, Pending { draw, played, scored });
            self.launched += 1;
        }
        Ok(())
    }

    /// Gives an episode to the judge, unless it has its outcome already.
    fn hand_in(
        &mut self,
        Played { id, transcript, conduct, verdict }: Played,
        judge: &mut Judge,
        overlong: Option<Overlong>,
        tokenizer: &Tokenizer,
    ) -> Result<()> {
        let (place, slot) = self.locate(id);
        let pending = self.pending.get_mut(&place).expect("an episode that was launched");
        let (prompt, text) =
            (&pending.draw.prompt, tokenizer.decode(&transcript.conversation().1, true)?);
        let outcome = match verdict {
            Ok(Verdict::Open(fields)) => {
                let mut extra_info = prompt.extra_info.clone();
                extra_info.extend(fields);
                if prompt.agent != SINGLE_TURN {
                    extra_info.insert("num_turns".into(), conduct.turns().into());
                }
                judge.submit(id, prompt, &transcript, &text, extra_info, tokenizer)?;
                None
            }
            Ok(Verdict::Given(mut reward)) => {
                overlong.inspect(|overlong| overlong.apply(&mut reward, transcript.length));
                Some(Ok(reward))
            }
            Err(failure) => Some(Err(failure)),
        };
        pending.played[slot] = Some((transcript, conduct, text));
        outcome.map_or(Ok(()), |outcome| self.record(id, outcome))
    }

    fn locate(&self, id: u64) -> (usize, usize) {
        (id as usize / self.slots(), id as usize % self.slots())
    }

    fn record(&mut self, id: u64, outcome: Outcome) -> Result<()> {
        let (place, slot) = self.locate(id);
        let pending = self.pending.get_mut(&place).expect("an episode that was handed in");
        let (transcript, conduct, text) =
            pending.played[slot].take().expect("an episode that was handed in");
        pending.scored[slot] = Some(Sample { transcript, conduct, text, outcome, penalty: None });
        self.partly_scored += 1;
        if pending.scored.iter().all(Option::is_some) {
            let Pending { draw, scored, .. } = self.pending.remove(&place).expect("just seen");
            let mut samples: Vec<_> = scored.into_iter().flatten().collect();
            let greedy = samples.split_off(self.sampling.samples).pop();
            let draw = Rc::into_inner(draw).expect("its episodes have ended");
            let mut group = Group { draw, samples, greedy };
            if self.on_failure == OnFailure::LowestScore {
                group.penalise_failures();
            }
            let dropped = self.demand.filter.map_or(Ok(None), |filter| filter.judge(&group))?;
            self.partly_scored -= self.slots();
            self.kept += usize::from(dropped.is_none());
            self.finished.insert(place, (group, dropped));
        }
        Ok(())
    }

    /// Takes the group that is next in draw order, if it has finished and is still needed.
    fn accept_next(&mut self, take: &mut dyn FnMut(Group) -> Result<()>) -> Result<bool> {
        if self.is_complete() {
            return Ok(false);
        }
        let collected = &mut self.collected;
        let Some((group, dropped)) = self.finished.remove(&collected.draws()) else {
            return Ok(false);
        };
        let prompt = &group.draw.prompt;
        for sample in group.responses() {
            if let Err(failure) = &sample.outcome {
                collected.failures.add(&prompt.location, failure, sample.penalty.is_none());
            }
        }
        if prompt.agent != SINGLE_TURN {
            group.samples.iter().for_each(|sample| collected.add_conduct(&sample.conduct));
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
