//! The collector, with a scripted sampler and the built-in GSM8K scorer.

use std::cell::Cell;
use std::ops::{ControlFlow, Range};
use std::path::Path;
use std::rc::Rc;
use std::sync::Arc;

use ferl_base::{Purpose, Result, Stream};
use ferl_config::{OnFailure, Settings};
use ferl_data::{Prompt, SINGLE_TURN, Tokenizer};
use ferl_plugins::Launcher;
use ferl_protocol::{
    Classifier, Completion, Drawn, Finish, Generate, Sampler, SamplingParams, StreamingSampler,
};
use ferl_reward::{RewardFunction, Scorer};
use serde_json::{Map, Value, json};

use crate::{
    BatchSpec, Collected, Collector, Dropped, EpisodeGroup, Filter, GroupRunner, IndexedPrompt,
    Position, Quota, RewardSource, Sampling,
};

const MARKER: u32 = 0;
const RIGHT: u32 = 1;
const WRONG: u32 = 2;

/// How a prompt's two responses turn out.
#[derive(Clone, Copy, PartialEq)]
enum Row {
    Mixed,
    Right,
    Wrong,
    Unscorable,
}

/// Finishes one request in each pass, the newest first. A prompt is its two answers.
#[derive(Default)]
struct Script {
    running: Vec<Generate>,
    requests: Vec<Generate>,
    /// The first request runs on until there have been this many.
    holds_first_until: usize,
    /// The requests that were running, summed over the passes: what a scheduler may have to scan.
    work: usize,
    most_running: usize,
}

/// Gives 7 its ground truth as a score, and raises on anything else.
struct Brittle;

impl RewardFunction for Brittle {
    fn call(&self, request: &str) -> Result<String> {
        let request: Value = serde_json::from_str(request).unwrap();
        if request["request"] == "set_up" {
            let function =
                json!({"name": "brittle", "is_async": false, "takes_ground_truth": true});
            return Ok(json!({"ready": function}).to_string());
        }
        let sample = &request["samples"][0];
        let outcome = match sample["solution_str"] == "#### 7" {
            true => json!({"Ok": {"value": sample["ground_truth"], "fields": {"acc": true}}}),
            false => json!({"Err": {"kind": "exception", "detail": "not 7"}}),
        };
        Ok(json!({"finished": {"id": request["id"], "outcome": [outcome]}}).to_string())
    }
}

impl Sampler for Script {
    fn generate(&mut self, requests: Vec<Generate>) -> Result<()> {
        self.requests.extend(requests.clone());
        self.running.extend(requests);
        Ok(())
    }

    fn abort(&mut self, requests: Vec<u64>) -> Result<()> {
        self.running.retain(|request| !requests.contains(&request.id));
        Ok(())
    }

    fn poll(&mut self) -> Result<Vec<Completion>> {
        self.work += self.running.len();
        self.most_running = self.most_running.max(self.running.len());
        let is_held = self.requests.len() < self.holds_first_until;
        let Some(request) =
            self.running.pop_if(|request| !(is_held && request.id == self.requests[0].id))
        else {
            return Ok(Vec::new());
        };
        let complete = |sample: usize| Completion {
            request: request.id,
            sample,
            tokens: vec![MARKER, request.prompt[sample]],
            log_probs: vec![0.0; 2],
            entropies: vec![0.0; 2],
            finish: Finish::Length,
            weight_versions: vec![0; 2],
            computed: 0,
            recomputed: 0,
        };
        Ok((0..request.streams.len()).rev().map(complete).collect())
    }
}

impl StreamingSampler for Script {
    fn drawn(&mut self) -> Result<Drawn> {
        unreachable!("nothing listens")
    }

    fn abort_sample(&mut self, _: u64, _: usize) -> Result<()> {
        unreachable!("a group ends as a whole")
    }
}

impl Classifier for Script {
    fn classify(&mut self, _: Vec<Arc<[u32]>>) -> Result<Vec<f32>> {
        unreachable!("the reward source is a function")
    }
}

fn tokenizer() -> Tokenizer {
    let folder = tempfile::tempdir().unwrap();
    let vocab = json!({"####": MARKER, "7": RIGHT, "8": WRONG});
    let file = json!({"model": {"type": "WordLevel", "vocab": vocab, "unk_token": "8"}});
    std::fs::write(folder.path().join("tokenizer.json"), file.to_string()).unwrap();
    Tokenizer::load(folder.path(), None, &Map::new()).unwrap()
}

fn indexed_prompt(number: u64, row: Row) -> IndexedPrompt {
    let ids = match row {
        Row::Mixed | Row::Unscorable => vec![RIGHT, WRONG],
        Row::Right => vec![RIGHT; 2],
        Row::Wrong => vec![WRONG; 2],
    };
    let prompt = Prompt {
        ids,
        data_source: "openai/gsm8k".into(),
        ground_truth: json!((row != Row::Unscorable).then_some("7")),
        location: format!("row {number}"),
        agent: SINGLE_TURN.into(),
        ..Prompt::default()
    };
    IndexedPrompt { index: number, epoch: 0, prompt }
}

#[derive(Default)]
struct Case {
    script: Script,
    filters: bool,
    oversamples: bool,
    greedy_baseline: bool,
    /// The passes after which the progress stops the collection.
    stop_after: Option<usize>,
    max_in_flight: Option<usize>,
    /// What [`Brittle`] gives to a right answer, if it takes the built-in scorer's place.
    brittle_score: Option<f64>,
    on_failure: OnFailure,
}

impl Case {
    fn filtered() -> Self {
        Self { filters: true, ..Self::default() }
    }

    fn collect(&mut self, groups: usize, rows: &[Row]) -> Result<Option<Collected>> {
        let mut settings = Settings::default();
        settings.algorithm.filter_groups.enable = self.filters;
        settings.algorithm.filter_groups.metric = "acc".into();
        let filter = Filter::new(&settings)?;
        let launcher =
            Launcher::new(Path::new("unused"), Arc::new(|_, _| unreachable!()), Default::default());
        let function = self.brittle_score.map(|_| Arc::new(Brittle) as Arc<dyn RewardFunction>);
        let scorer = Box::new(Scorer::start(&settings, &launcher, function)?);
        let source = RewardSource::Function { scorer, sees_prompt: false };
        let runner = GroupRunner::new(Arc::new(tokenizer()), source, None, None, self.on_failure);
        let max_failure_fraction = if self.brittle_score.is_some() { 0.75 } else { 0.25 };
        let mut collector = Collector::new(runner, max_failure_fraction, Position::default());
        let sampling = Sampling {
            params: SamplingParams {
                temperature: 1.0,
                top_k: None,
                top_p: 1.0,
                max_tokens: 2,
                stop_tokens: Vec::new(),
            },
            samples: 2,
            random: Stream::new(0, Purpose::Sampling),
            greedy_baseline: self.greedy_baseline,
        };
        let oversampling = if self.oversamples { 3.0 } else { 1.0 };
        let quota = Quota { oversampling, max_prompts: rows.len(), ..Quota::exactly(groups) };
        let (rows, brittle_score) = (rows.to_vec(), self.brittle_score);
        let prompts = Rc::new(move |draws: Range<u64>| {
            let mut inputs = Vec::from_iter(draws.map(|at| indexed_prompt(at, rows[at as usize])));
            if let Some(score) = brittle_score {
                inputs.iter_mut().for_each(|input| input.prompt.ground_truth = score.into());
            }
            Ok(inputs)
        });
        let max_in_flight = self.max_in_flight.unwrap_or(usize::MAX);
        let batch = BatchSpec { quota, sampling, filter, max_in_flight, prompts };
        let passes = Cell::new(0);
        let collected = collector.collect(&mut self.script, batch, &|_, _| {
            if Some(passes.replace(passes.get() + 1)) == self.stop_after {
                ControlFlow::Break(())
            } else {
                ControlFlow::Continue(())
            }
        });
        assert!(self.script.running.is_empty(), "requests were left running");
        collected
    }

    fn complete(&mut self, groups: usize, rows: &[Row]) -> Collected {
        self.collect(groups, rows).unwrap().expect("a collection that ends")
    }
}

fn numbers(collected: &Collected) -> Vec<u64> {
    collected.groups.iter().map(|group| group.input.index).collect()
}

#[test]
fn groups_and_samples_come_in_prompt_order_whatever_finishes_first() {
    let collected = Case::default().complete(3, &[Row::Mixed; 3]);
    assert_eq!(numbers(&collected), [0, 1, 2]);
    for group in &collected.groups {
        assert!(group.scored().map(|(_, reward)| reward.value).eq([1.0, 0.0]));
    }
}

#[test]
fn spare_prompts_that_finish_early_are_neither_taken_nor_used_up() {
    let mut rows = [Row::Mixed; 9];
    rows[1] = Row::Wrong;
    let mut case = Case { oversamples: true, ..Case::filtered() };
    let collected = case.complete(2, &rows);
    assert!(case.script.requests.len() >= 6);
    assert_eq!((numbers(&collected), collected.prompts_used()), (vec![0, 2], 3));
}

#[test]
fn a_dropped_group_is_replaced_while_an_earlier_one_runs() {
    let mut case = Case::filtered();
    case.script.holds_first_until = 4;
    case.stop_after = Some(100_000_000);
    let collected = case.complete(2, &[Row::Mixed, Row::Right, Row::Wrong, Row::Mixed, Row::Mixed]);
    assert_eq!(numbers(&collected), [0, 3]);
    assert_eq!(collected.dropped, [Dropped::AllRight, Dropped::AllWrong]);
    assert_eq!(case.script.requests.len(), 4);
}

#[test]
fn the_limit_ends_a_collection_that_cannot_be_filled() {
    let collected = Case::filtered()
        .complete(4, &[Row::Wrong, Row::Mixed, Row::Unscorable, Row::Right, Row::Wrong]);
    assert_eq!((numbers(&collected), collected.prompts_used()), (vec![1], 5));
    assert_eq!(collected.dropped[1], Dropped::Unscored);
}

#[test]
fn failures_are_counted_up_to_the_threshold_and_stop_the_run_beyond_it() {
    let mut rows = [Row::Unscorable, Row::Mixed, Row::Mixed, Row::Mixed];
    let collected = Case::default().complete(4, &rows);
    assert_eq!(collected.failures.left_out(), 2);
    assert_eq!(collected.groups[0].scored().count(), 0);

    rows[2] = Row::Unscorable;
    let message = Case::default().collect(4, &rows).err().unwrap().to_string();
    assert!(message.contains("4 of 8") && message.contains("row 0"), "{message}");
}

fn scores(collected: &Collected) -> Vec<Vec<f64>> {
    let of_group = |group: &EpisodeGroup| group.scored().map(|(_, reward)| reward.value).collect();
    collected.groups.iter().map(of_group).collect()
}

#[test]
fn a_failed_response_scores_the_lowest_of_its_group_and_at_most_zero() {
    for (score, penalty) in [(5.0, 0.0), (-2.0, -2.0)] {
        let mut case = Case { brittle_score: Some(score), ..Case::default() };
        let collected = case.complete(2, &[Row::Mixed, Row::Wrong]);
        assert_eq!(scores(&collected), [[score, penalty], [0.0, 0.0]]);
        assert_eq!((collected.failures.total(), collected.failures.left_out()), (3, 0));
        assert!(collected.groups[1].scored().all(|(_, reward)| reward.fields["acc"] == 0.0));

        case.on_failure = OnFailure::LeaveOut;
        let collected = case.complete(2, &[Row::Mixed, Row::Wrong]);
        assert_eq!(scores(&collected), [vec![score], vec![]]);
        assert_eq!(collected.failures.left_out(), 3);
    }
}

#[test]
fn dynamic_sampling_takes_a_failed_response_for_a_wrong_one() {
    let mut case = Case { brittle_score: Some(1.0), ..Case::filtered() };
    let collected = case.complete(1, &[Row::Right, Row::Wrong, Row::Mixed]);
    assert_eq!(numbers(&collected), [2]);
    assert_eq!(collected.dropped, [Dropped::AllRight, Dropped::AllWrong]);
}

#[test]
fn the_samplers_work_grows_in_proportion_to_the_rows() {
    let [few, many] = [500, 5000].map(|rows| {
        let mut case = Case { max_in_flight: Some(16), ..Case::default() };
        let collected = case.complete(rows, &vec![Row::Mixed; rows]);
        assert!(numbers(&collected).into_iter().eq(0..rows as u64));
        assert_eq!(case.script.most_running, 16);
        case.script.work
    });
    assert!(few <= 16 * 500 && many <= 16 * 5000, "{few} and {many}");
}

#[test]
fn groups_do_not_pile_up_behind_a_slow_one() {
    let mut case = Case { max_in_flight: Some(4), stop_after: Some(20_000), ..Case::default() };
    case.script.holds_first_until = usize::MAX;
    assert!(case.collect(1000, &[Row::Mixed; 1000]).unwrap().is_none());
    assert!(case.script.requests.len() <= 4 * 9, "{}", case.script.requests.len());
}

#[test]
fn the_greedy_response_is_kept_apart_from_the_samples() {
    let mut case = Case { greedy_baseline: true, ..Case::default() };
    let collected = case.complete(2, &[Row::Wrong, Row::Right]);
    let temperatures = case.script.requests.iter().map(|request| request.params.temperature);
    assert!(temperatures.eq([1.0, 0.0, 1.0, 0.0]));
    for (group, text) in collected.groups.iter().zip(["#### 8", "#### 7"]) {
        assert_eq!(group.samples.len(), 2);
        assert_eq!(group.greedy.as_ref().unwrap().text, text);
    }
}

#[test]
fn a_stopped_collection_aborts_its_requests() {
    let mut case = Case { stop_after: Some(2), ..Case::default() };
    assert!(case.collect(3, &[Row::Mixed; 3]).unwrap().is_none());
    assert_eq!(case.script.requests.len(), 3);
}
