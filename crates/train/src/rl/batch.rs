//! A step's scored responses, as the algorithm and as the worker see them.

use std::time::Duration;

use ferl_algo::{Needs, Response, ResponseGroup, ResponseId};
use ferl_base::Result;
use ferl_config::Settings;
use ferl_protocol::{Role, Score, Sequence, Worker};
use ferl_reward::Reward;
use ferl_rollout::{EpisodeGroup, Sample, TokenPath, Trajectory};

use super::routes::{RouteStore, Stage};
use crate::Metrics;
use crate::metrics::{MetricsExt, gib, mean, means};

/// A step's scored responses, without unscored samples or empty groups. The algorithm sees an
/// episode as the model's own tokens, end to end: one response, or one for each of its sequences.
pub(super) struct Batch<'a> {
    pub groups: Vec<ResponseGroup>,
    sequences: Vec<Vec<Sequence>>,
    routes: &'a mut RouteStore,
    /// Every log-prob is taken at the sampling temperature, or at 1 after greedy sampling.
    pub temperature: f32,
}

/// Whether an episode's own tokens are trained on.
pub(super) fn is_trained(trajectory: &Trajectory, settings: &Settings) -> bool {
    !(settings.trainer.remove_clip && trajectory.is_cut_off)
}

fn response(sample: &Sample, reward: &Reward, settings: &Settings) -> Response {
    let mut tokens = sample.trajectory.sampled_tokens();
    tokens.mask.fill(is_trained(&sample.trajectory, settings));
    let mut response = Response {
        tokens,
        score: reward.value,
        early_rewards: sample.stats.turn_rewards.clone(),
        reward_fields: reward.numbers().map(|(name, value)| (name.to_owned(), value)).collect(),
        continues_episode: false,
    };
    if !settings.algorithm.use_multi_turn_reward {
        response.early_rewards.clear();
    }
    if sample.penalty.is_some() {
        // The penalty is all that the episode earns, in every field that is read.
        response.early_rewards.clear();
        for name in &settings.algorithm.gdpo_reward_keys {
            response.reward_fields.entry(name.clone()).or_default();
        }
    }
    response
}

/// The rows of an episode, each for the algorithm and for the worker.
fn rows(sample: &Sample, reward: &Reward, settings: &Settings) -> Vec<(Response, Sequence)> {
    let (whole, trajectory) = (response(sample, reward, settings), &sample.trajectory);
    if settings.trainer.concat_multi_turn {
        return vec![(whole, trajectory.sequence())];
    }
    let parts = whole.split(trajectory.paths.iter().map(TokenPath::sampled_length));
    parts.into_iter().zip(trajectory.paths.iter().map(TokenPath::sequence)).collect()
}

impl<'a> Batch<'a> {
    pub fn new(
        groups: &[EpisodeGroup],
        routes: &'a mut RouteStore,
        settings: &Settings,
        sampled_at: f32,
    ) -> Self {
        let view = |group: &EpisodeGroup| {
            let (responses, sequences): (Vec<_>, _) =
                group.scored().flat_map(|(sample, reward)| rows(sample, reward, settings)).unzip();
            let greedy_score =
                group.greedy.as_ref().and_then(|greedy| Some(greedy.reward()?.value));
            let left_out = group.samples.len() - group.scored().count();
            (ResponseGroup { responses, greedy_score, left_out }, sequences)
        };
        let (groups, sequences) =
            groups.iter().map(view).filter(|(group, _)| !group.responses.is_empty()).unzip();
        let temperature = if sampled_at > 0.0 { sampled_at } else { 1.0 };
        Self { groups, sequences, routes, temperature }
    }

    pub fn sequence(&self, role: Role, id: ResponseId) -> Sequence {
        let versions = &self.groups[id.group].responses[id.index].tokens.weight_versions;
        self.routes.attach(role, &self.sequences[id.group][id.index], versions)
    }

    /// Fills in the actor's log-probs for tokens that a custom loop marked, but that were not sampled.
    pub fn complete_log_probs(&mut self, worker: &mut dyn Worker) -> Result<()> {
        let responses = self.groups.iter_mut().flat_map(|group| &mut group.responses);
        let (lacking, sequences): (Vec<_>, Vec<_>) = (responses
            .zip(self.sequences.iter().flatten()))
        .filter(|(response, _)| {
            response.tokens.rollout_log_probs.iter().any(|value| value.is_nan())
        })
        .map(|(response, sequence)| {
            let versions = &response.tokens.weight_versions;
            let sequence = self.routes.attach(Role::Actor, sequence, versions);
            (response, sequence)
        })
        .unzip();
        if lacking.is_empty() {
            return Ok(());
        }
        let scores =
            worker.score(Score { role: Role::Actor, sequences, temperature: self.temperature })?;
        for (response, scores) in lacking.into_iter().zip(scores) {
            let pairs = response.tokens.rollout_log_probs.iter_mut().zip(scores.values);
            pairs
                .filter(|(value, _)| value.is_nan())
                .for_each(|(value, score)| *value = score.into());
        }
        Ok(())
    }

    /// Runs only the forward passes that the algorithm reads, and times them.
    pub fn score_needed(
        &mut self,
        worker: &mut dyn Worker,
        needs: &Needs,
        metrics: &mut Metrics,
    ) -> Result<()> {
        for &role in &needs.passes {
            // verl's names for the timings.
            let name = match role {
                Role::Actor => "old_log_prob",
                Role::Critic => "values",
                other => other.name(),
            };
            metrics.time(name, || self.score(worker, role))?;
        }
        Ok(())
    }

    /// Gives every response the outputs of one model.
    fn score(&mut self, worker: &mut dyn Worker, role: Role) -> Result<()> {
        let responses = self.groups.iter().flat_map(|group| &group.responses);
        let sequences = (responses.zip(self.sequences.iter().flatten()))
            .map(|(it, sequence)| self.routes.attach(role, sequence, &it.tokens.weight_versions))
            .collect();
        let stage = Stage::Scoring(role);
        self.routes.begin(stage, worker)?;
        let scores = worker.score(Score { role, sequences, temperature: self.temperature })?;
        self.routes.end(stage, worker)?;
        let responses = self.groups.iter_mut().flat_map(|group| &mut group.responses);
        let widen = |column: Vec<f32>| column.into_iter().map(f64::from).collect();
        for (Response { tokens, .. }, scores) in responses.zip(scores) {
            *tokens.outputs_of(role) = widen(scores.values);
            if role == Role::Actor {
                tokens.sum_pi_squared = widen(scores.sum_pi_squared);
            }
        }
        Ok(())
    }
}

/// The metrics that come from the samples and the clock alone.
pub(super) fn describe(
    groups: &[EpisodeGroup],
    settings: &Settings,
    step: u64,
    elapsed: Duration,
) -> Metrics {
    let samples = || groups.iter().flat_map(|group| &group.samples);
    let trajectories = || samples().map(|sample| &sample.trajectory);
    let (prompts, responses): (Vec<f64>, Vec<f64>) = match settings.trainer.concat_multi_turn {
        true => (
            trajectories().filter_map(|it| Some(it.first_prompt()?.len() as f64)).collect(),
            trajectories().map(|trajectory| trajectory.length as f64).collect(),
        ),
        false => (trajectories().flat_map(|trajectory| &trajectory.paths))
            .map(|path| (path.prompt.len() as f64, path.response.len() as f64))
            .unzip(),
    };
    let mut metrics = Metrics::new();
    for (name, lengths, limit) in [
        ("prompt_length", &prompts, settings.data.max_prompt_length),
        ("response_length", &responses, settings.data.max_response_length),
    ] {
        metrics.set_range(name, lengths);
        let is_clipped = lengths.iter().map(|&length| f64::from(length == limit as f64));
        metrics.set(format!("{name}/clip_ratio"), mean(is_clipped));
    }
    let fields = |(_, reward): (_, &Reward)| {
        reward.numbers().map(|(name, value)| (format!("reward/field/{name}"), value)).collect()
    };
    metrics.extend(means(groups.iter().flat_map(EpisodeGroup::scored).map(fields)));
    let turns = Vec::from_iter(samples().map(|sample| sample.stats.turns() as f64));
    metrics.set_range("num_turns", &turns);
    let entropies = trajectories().flat_map(|trajectory| &trajectory.entropies);
    metrics.set("actor/entropy", mean(entropies.map(|&entropy| entropy.into())));
    let (tokens, seconds) = (prompts.iter().chain(&responses).sum::<f64>(), elapsed.as_secs_f64());
    metrics.set("training/global_step", step as f64);
    metrics.set("timing_s/step", seconds);
    metrics.set("perf/time_per_step", seconds);
    metrics.set("perf/total_num_tokens", tokens);
    metrics.set("perf/throughput", tokens / seconds);
    metrics.set("perf/cpu_memory_used_gb", ferl_worker::machine::peak_memory().map(gib));
    metrics
}
