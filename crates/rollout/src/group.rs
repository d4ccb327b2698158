use ferl_data::Prompt;
use ferl_plugins::FailureKind;
use ferl_reward::{Outcome, Reward};

use crate::episode::{EpisodeStats, TokenPath, Trajectory};
use crate::failures::Floor;

/// A prompt, and its position in the run's order of prompts.
#[derive(Clone)]
pub struct IndexedPrompt {
    /// How many prompts the run has taken before this one. It keys the random streams.
    pub index: u64,
    pub epoch: usize,
    pub prompt: Prompt,
}

/// The responses to one prompt.
pub struct EpisodeGroup {
    pub input: IndexedPrompt,
    pub samples: Vec<Sample>,
    /// The greedy response, if the estimator wants one as a baseline.
    pub greedy: Option<Sample>,
}

pub struct Sample {
    pub trajectory: Trajectory,
    pub stats: EpisodeStats,
    /// The response without special tokens, for scorers and people. It is never encoded again.
    pub text: String,
    /// The reward from the reward source or the agent, or why there is none.
    pub outcome: Outcome,
    /// The reward that stands in if the outcome is a failure that counts against the response.
    pub penalty: Option<Reward>,
}

impl Sample {
    /// The reward that is trained on. `None` if the sample is left out of training.
    pub fn reward(&self) -> Option<&Reward> {
        self.outcome.as_ref().ok().or(self.penalty.as_ref())
    }

    /// An episode that failed before the model wrote anything has no response to blame.
    fn is_to_blame(&self) -> bool {
        self.outcome.as_ref().is_err_and(|failure| failure.kind != FailureKind::Skipped)
            && !self.trajectory.paths.is_empty()
    }
}

impl EpisodeGroup {
    /// The samples that have a reward. There are none if the greedy baseline has no reward.
    pub fn scored(&self) -> impl Iterator<Item = (&Sample, &Reward)> {
        let lacks_baseline = self.greedy.as_ref().is_some_and(|greedy| greedy.reward().is_none());
        let samples = if lacks_baseline { &[][..] } else { &self.samples };
        samples.iter().filter_map(|sample| Some((sample, sample.reward()?)))
    }

    /// The samples, then the greedy response.
    pub(crate) fn responses(&self) -> impl Iterator<Item = &Sample> {
        self.samples.iter().chain(&self.greedy)
    }

    /// The version of the weights that sampled its earliest token.
    pub(crate) fn oldest_version(&self) -> Option<u64> {
        let paths = self.responses().flat_map(|sample| &sample.trajectory.paths);
        let versions = paths.flat_map(|TokenPath { data, .. }| {
            // A token that a custom loop only marked has no log-prob, and no version either.
            let is_sampled = |at: &usize| data.mask[*at] && !data.rollout_log_probs[*at].is_nan();
            (0..data.weight_versions.len()).filter(is_sampled).map(|at| data.weight_versions[at])
        });
        versions.min()
    }

    /// The rewards that the function or the agent gave.
    pub fn given_rewards(&self) -> impl Iterator<Item = &Reward> {
        self.responses().filter_map(|sample| sample.outcome.as_ref().ok())
    }

    /// Gives each response that broke its reward or its agent the floor of the others' rewards.
    pub(crate) fn penalise_failures(&mut self) {
        if !self.responses().any(Sample::is_to_blame) {
            return;
        }
        let penalty = Floor::from_iter(self.given_rewards()).reward();
        for sample in self.samples.iter_mut().chain(&mut self.greedy) {
            sample.penalty = sample.is_to_blame().then(|| penalty.clone());
        }
    }
}

/// Gives each penalty a 0 for the numeric fields that only other groups have, as when its whole
/// group failed. The mean of such a field would otherwise leave that group out.
pub(crate) fn complete_penalties(groups: &mut [EpisodeGroup]) {
    let all = Floor::from_iter(groups.iter().flat_map(EpisodeGroup::given_rewards)).reward();
    let samples = groups.iter_mut().flat_map(|group| &mut group.samples);
    for penalty in samples.filter_map(|sample| sample.penalty.as_mut()) {
        for (name, _) in all.numbers() {
            penalty.fields.entry(name).or_insert(0.0.into());
        }
    }
}
