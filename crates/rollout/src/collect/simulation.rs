//! Whole runs of the collector, with random delays, failures, filters, stops and kills.
//!
//! Time is counted in the sampler's passes, and every choice comes from the run's seed.

use std::cell::Cell;
use std::collections::BTreeSet;
use std::ops::{ControlFlow, Range};
use std::rc::Rc;
use std::sync::Arc;

use ferl_base::{Error, Purpose, Result, Stream};
use ferl_config::{Asynchrony, OnFailure, Settings};
use ferl_data::{Prompt, SINGLE_TURN, Tokenizer};
use ferl_protocol::{
    Classifier, Completion, Drawn, Finish, Generate, Sampler, SamplingParams, StreamingSampler,
};
use serde_json::{Map, json};
use tempfile::TempDir;

use crate::{
    BatchSpec, Collected, Collector, Filter, GroupRunner, IndexedPrompt, Position, Quota,
    RewardSource, Sampling, StoredGroups,
};

const RUNS: u64 = 300;
const GROUPS: &str = "groups";
const STEPS: u64 = 12;
const LONGEST_RESPONSE: usize = 60;
/// A collection that takes more rounds than this will never end.
const DEADLOCK: usize = 20_000;

struct Dice {
    stream: Stream,
    thrown: Cell<u64>,
}

impl Dice {
    fn below(&self, end: usize) -> usize {
        self.stream.below(self.thrown.replace(self.thrown.get() + 1), end)
    }

    fn one_in(&self, odds: usize) -> bool {
        self.below(odds) == 0
    }
}

/// Draws one token of each response in a pass, and scores at random.
struct Model<'a> {
    dice: &'a Dice,
    version: u64,
    /// Each response so far, with the length that it will reach.
    running: Vec<(Completion, usize)>,
}

impl Sampler for Model<'_> {
    fn generate(&mut self, requests: Vec<Generate>) -> Result<()> {
        for request in requests {
            for sample in 0..request.streams.len() {
                let response = Completion {
                    request: request.id,
                    sample,
                    tokens: Vec::new(),
                    log_probs: Vec::new(),
                    entropies: Vec::new(),
                    finish: Finish::StopToken,
                    weight_versions: Vec::new(),
                    computed: 0,
                    recomputed: 0,
                };
                // Pareto's distribution, with a shape of 1.
                let length = LONGEST_RESPONSE / (1 + self.dice.below(LONGEST_RESPONSE));
                self.running.push((response, length));
            }
        }
        Ok(())
    }

    fn abort(&mut self, requests: Vec<u64>) -> Result<()> {
        self.running.retain(|(response, _)| !requests.contains(&response.request));
        Ok(())
    }

    fn poll(&mut self) -> Result<Vec<Completion>> {
        if self.dice.one_in(500) {
            self.running.clear();
            return Err(Error::internal("sampler", "a simulated failure"));
        }
        for (response, _) in &mut self.running {
            response.tokens.push(0);
            response.log_probs.push(-1.0);
            response.entropies.push(1.0);
            response.weight_versions.push(self.version);
        }
        let ended = self.running.extract_if(.., |(it, length)| it.tokens.len() == *length);
        Ok(ended.map(|(response, _)| response).collect())
    }
}

impl StreamingSampler for Model<'_> {
    fn drawn(&mut self) -> Result<Drawn> {
        unreachable!("nothing listens")
    }

    fn abort_sample(&mut self, request: u64, sample: usize) -> Result<()> {
        self.running.retain(|(it, _)| (it.request, it.sample) != (request, sample));
        Ok(())
    }
}

impl Classifier for Model<'_> {
    fn classify(&mut self, texts: Vec<Arc<[u32]>>) -> Result<Vec<f32>> {
        let score = |_| if self.dice.one_in(20) { f32::NAN } else { self.dice.below(2) as f32 };
        Ok(texts.iter().map(score).collect())
    }
}

/// What a checkpoint holds, and the history that led to it.
#[derive(Clone, Default)]
struct Checkpoint {
    position: Position,
    /// It holds the folder of the finished groups, if there were any.
    folder: Option<Rc<TempDir>>,
    /// The draws of each step's batch.
    batches: Vec<Vec<u64>>,
    dropped: usize,
}

/// What the runs came across, so that the test cannot pass by never getting there.
#[derive(Debug, Default)]
struct Seen {
    overtaken: usize,
    spanning: usize,
    at_the_bound: usize,
    short_batches: usize,
    resumed_with_gaps: usize,
    restored: usize,
}

struct Run<'a> {
    dice: &'a Dice,
    tokenizer: Arc<Tokenizer>,
    groups: usize,
    steps_per_epoch: usize,
    filter: Option<Filter>,
    seen: &'a mut Seen,
}

impl Run<'_> {
    /// Trains from `saved` until the last step, a stop or a kill. Each start has a bound of its own.
    fn start(&mut self, saved: &mut Checkpoint) {
        let dice = self.dice;
        let asynchrony @ Asynchrony { max_staleness, publish_every, .. } = self.asynchrony();
        let tokenizer = Box::new(tokenizer());
        let source = RewardSource::Model { tokenizer, waiting: Vec::new() };
        let runner =
            GroupRunner::new(self.tokenizer.clone(), source, None, None, OnFailure::LeaveOut);
        let mut collector = Collector::new(runner, 1.0, saved.position.clone());
        let groups = saved.folder.as_ref().map(|folder| folder.path().join(GROUPS));
        if let Some(groups) = groups.filter(|groups| groups.exists()) {
            collector.restore(StoredGroups::read(&groups).unwrap());
        }
        self.seen.resumed_with_gaps += usize::from(!saved.position.consumed.is_empty());
        let mut now = saved.clone();
        let mut model = Model { dice, version: now.batches.len() as u64, running: Vec::new() };
        for step in model.version + 1..=STEPS {
            let ahead = asynchrony.prompts_ahead(step, STEPS, self.groups);
            let mut quota = Quota {
                step,
                version: model.version,
                max_staleness,
                ahead,
                ..Quota::exactly(self.groups)
            };
            if self.filter.is_some() {
                quota.max_prompts = 3 * self.groups;
                quota.oversampling = if max_staleness == 0 { 1.5 } else { 1.0 };
            }
            let batch = self.batch(quota, self.filter.clone());
            let Ok(Some(collected)) = collector.collect(&mut model, batch, &self.progress()) else {
                assert!(model.running.is_empty(), "requests were left running");
                return self.save(&now, &collector, saved);
            };
            self.check_batch(&collected, &quota);
            collector.commit();
            now.batches.push(collected.groups.iter().map(|group| group.input.index).collect());
            let is_short = collected.groups.len() < self.groups;
            assert!(
                !is_short
                    || collected
                        .groups
                        .iter()
                        .all(|it| it.input.index < collector.position().first),
                "a batch ended short while an older group ran"
            );
            now.dropped += collected.dropped.len();

            for _ in 0..dice.below(6) {
                collector.tend(asynchrony.is_separate.then_some(&mut model));
            }
            let (validates, is_stopped) = (dice.one_in(4), Cell::new(false));
            if validates || step.is_multiple_of(publish_every) {
                if !asynchrony.partial_rollouts {
                    let progress = self.progress();
                    collector.drain(&mut model, &|done, of| {
                        is_stopped.set(progress(done, of).is_break());
                        if is_stopped.get() {
                            ControlFlow::Break(())
                        } else {
                            ControlFlow::Continue(())
                        }
                    });
                    assert!(model.running.is_empty(), "a response will span two versions");
                }
                model.version = step;
            }
            let is_valid =
                !is_stopped.get() && (!validates || self.validate(&mut collector, &mut model));
            if step == STEPS || !is_valid || dice.one_in(3) {
                self.save(&now, &collector, saved);
            }
            if !is_valid || dice.one_in(8) {
                return;
            }
        }
    }

    fn asynchrony(&self) -> Asynchrony {
        let (dice, is_separate) = (self.dice, self.dice.one_in(2));
        let publish_every = if is_separate { 1 + dice.below(3) as u64 } else { 1 };
        Asynchrony {
            max_staleness: [0, 1, 2, 4, u64::MAX][dice.below(5)].max(publish_every - 1),
            ahead: dice.below(12),
            publish_every,
            partial_rollouts: !dice.one_in(4),
            is_separate,
        }
    }

    fn save(&self, now: &Checkpoint, collector: &Collector, saved: &mut Checkpoint) {
        let (position, folder) = (collector.position().clone(), tempfile::tempdir().unwrap());
        collector.store(&folder.path().join(GROUPS)).unwrap();
        *saved = Checkpoint { position, folder: Some(folder.into()), ..now.clone() };
    }

    /// False if it was stopped, or failed.
    fn validate(&self, collector: &mut Collector, model: &mut Model) -> bool {
        let (version, mut draws) = (model.version, Vec::new());
        let batch = self.batch(Quota::exactly(3), None);
        let streamed = collector.stream(model, batch, &self.progress(), &mut |group| {
            let tokens = group.samples.iter().map(|sample| sample.trajectory.sampled_tokens());
            assert!(tokens.flat_map(|it| it.weight_versions).all(|it| it == version));
            draws.push(group.input.index);
            Ok(())
        });
        matches!(streamed, Ok(Some(_))).then(|| assert_eq!(draws, [0, 1, 2])).is_some()
    }

    /// Now and then, it stops the collection as Ctrl-C does.
    fn progress(&self) -> impl Fn(usize, usize) -> ControlFlow<()> {
        let rounds = Cell::new(0);
        move |_, _| {
            assert!(rounds.replace(rounds.get() + 1) < DEADLOCK, "the collection never ends");
            if self.dice.one_in(300) { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
        }
    }

    fn batch(&self, quota: Quota, filter: Option<Filter>) -> BatchSpec {
        let epoch_len = self.groups * self.steps_per_epoch;
        let prompt = move |index: u64| IndexedPrompt {
            index,
            epoch: index as usize / epoch_len,
            prompt: Prompt { ids: vec![0], agent: SINGLE_TURN.into(), ..Prompt::default() },
        };
        let params = SamplingParams {
            temperature: 1.0,
            top_k: None,
            top_p: 1.0,
            max_tokens: LONGEST_RESPONSE,
            stop_tokens: Vec::new(),
        };
        let random = Stream::new(0, Purpose::Sampling);
        BatchSpec {
            quota,
            sampling: Sampling { params, samples: 2, random, greedy_baseline: false },
            filter,
            max_in_flight: usize::MAX,
            prompts: Rc::new(move |draws: Range<u64>| Ok(draws.map(prompt).collect())),
        }
    }

    fn check_batch(&mut self, collected: &Collected, quota: &Quota) {
        let is_short = collected.groups.len() != quota.groups;
        assert!(!is_short || collected.prompts_used() >= quota.max_prompts);
        assert!(collected.unrestored.is_empty());
        self.seen.restored += collected.groups.len() - collected.seconds.len();
        self.seen.short_batches += usize::from(is_short);
        for sample in collected.groups.iter().flat_map(|group| &group.samples) {
            let versions = sample.trajectory.sampled_tokens().weight_versions;
            let staleness = quota.step - 1 - versions[0];
            assert!(staleness <= quota.max_staleness, "{staleness} in {quota:?}");
            self.seen.at_the_bound +=
                usize::from(staleness > 1 && staleness == quota.max_staleness);
            self.seen.spanning += usize::from(versions.first() != versions.last());
        }
    }

    fn check_history(&mut self, Checkpoint { position, batches, dropped, .. }: &Checkpoint) {
        let trained = batches.concat();
        let used = BTreeSet::from_iter((0..position.first).chain(position.consumed.clone()));
        assert_eq!(BTreeSet::from_iter(&trained).len(), trained.len(), "a prompt was repeated");
        assert!(trained.iter().all(|draw| used.contains(draw)), "a prompt will be repeated");
        assert_eq!(used.len(), trained.len() + dropped, "a prompt was lost");
        self.seen.overtaken += usize::from(!trained.is_sorted());
        if self.filter.is_none() {
            for (epoch, steps) in batches.chunks(self.steps_per_epoch).enumerate() {
                let first = (epoch * self.steps_per_epoch * self.groups) as u64;
                let expected = first..first + (steps.len() * self.groups) as u64;
                assert_eq!(BTreeSet::from_iter(steps.concat()), BTreeSet::from_iter(expected));
            }
        }
    }
}

fn tokenizer() -> Tokenizer {
    let folder = tempfile::tempdir().unwrap();
    let file = json!({"model": {"type": "WordLevel", "vocab": {"a": 0}, "unk_token": "a"}});
    std::fs::write(folder.path().join("tokenizer.json"), file.to_string()).unwrap();
    let template = "{% for message in messages %}{{ message.content }}{% endfor %}";
    Tokenizer::load(folder.path(), Some(template), &Map::new()).unwrap()
}

#[test]
fn no_run_deadlocks_breaks_the_bound_or_loses_or_repeats_a_prompt() {
    let (tokenizer, mut seen) = (Arc::new(tokenizer()), Seen::default());
    for seed in 0..RUNS {
        println!("seed {seed}");
        let dice = &Dice { stream: Stream::new(seed, Purpose::Sampling), thrown: Cell::new(0) };
        let mut settings = Settings::default();
        settings.algorithm.filter_groups.enable = dice.one_in(2);
        settings.algorithm.filter_groups.metric = "seq_reward".into();
        let mut run = Run {
            dice,
            tokenizer: tokenizer.clone(),
            groups: 1 + dice.below(4),
            steps_per_epoch: [1, 5, 100][dice.below(3)],
            filter: Filter::new(&settings).unwrap(),
            seen: &mut seen,
        };
        let mut saved = Checkpoint::default();
        while (saved.batches.len() as u64) < STEPS {
            run.start(&mut saved);
        }
        run.check_history(&saved);
    }
    let Seen { overtaken, spanning, at_the_bound, short_batches, resumed_with_gaps, restored } =
        seen;
    let counts = [overtaken, spanning, at_the_bound, short_batches, resumed_with_gaps, restored];
    assert!(counts.iter().all(|&count| count >= 20), "{seen:?}");
}
