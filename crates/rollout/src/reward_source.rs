//! Gives responses their rewards, from a function or from a model.

use std::collections::HashSet;
use std::fmt::Display;
use std::sync::Arc;
use std::time::Duration;

use ferl_base::{Error, Problems, Result, count};
use ferl_data::{Conversation, Prompt, PromptSummary, Speakers, Tokenizer};
use ferl_plugins::{Failure, FailureKind};
use ferl_protocol::Classifier;
use ferl_reward::{Outcome, Reward, RewardInput, Scorer};
use serde_json::{Map, Value, json};

use crate::episode::Trajectory;

/// How long an idle collector waits for rewards before it looks for an interrupt.
const POLL_INTERVAL: Duration = Duration::from_millis(50);

pub enum RewardSource {
    /// A function or a built-in scorer. It works in the background, while sampling goes on.
    Function {
        scorer: Box<Scorer>,
        /// The scorer is given the prompt and the response, with their special tokens.
        sees_prompt: bool,
    },
    /// A reward model. It shares the device with the sampler, so it scores many responses at once.
    Model {
        tokenizer: Box<Tokenizer>,
        /// Each response's id, and its conversation's tokens.
        waiting: Vec<(u64, Arc<[u32]>)>,
    },
}

impl RewardSource {
    /// Checks that the rows that were read at start-up can be scored. `split` names their dataset.
    ///
    /// Returns a warning if the user's function takes a ground truth and would never get one.
    pub fn check_rows(
        &self,
        split: &str,
        rows: &PromptSummary,
        problems: &mut Problems,
    ) -> Option<String> {
        let Self::Function { scorer, .. } = self else {
            if rows.media.rows > 0 && !rows.data_sources.is_empty() {
                problems.add(unseen_media(format!("the {split} data")));
            }
            return None;
        };
        let columns = Vec::from_iter(rows.columns.iter().map(|name| format!("`{name}`")));
        let remedy = format!(
            "put it in the column answer or in reward_model.ground_truth, or name its column in \
             data.answer_key; the columns are {}",
            columns.join(", ")
        );
        for (name, source) in &rows.data_sources {
            if problems.check(scorer.check_source(name, &source.first_row)).is_some()
                && scorer.needs_ground_truth()
                && let Some(row) = &source.first_row_without_ground_truth
            {
                let cause =
                    format!("the scorer for {name:?} needs a ground truth, and the row has none");
                problems.add(Error::new(row, cause, &remedy));
            }
        }
        let sources = || rows.data_sources.values();
        let has_none = sources().len() > 0 && !sources().any(|source| source.has_ground_truth);
        (has_none && scorer.takes_ground_truth()).then(|| {
            format!(
                "no row of the {split} data has a ground truth ({} checked), and the reward \
                 function takes one. If it needs one, {remedy}",
                count(rows.checked, "row")
            )
        })
    }

    pub(crate) fn submit(
        &mut self,
        id: u64,
        prompt: &Prompt,
        trajectory: &Trajectory,
        text: &str,
        extra_info: Map<String, Value>,
        policy: &Tokenizer,
    ) -> Result<()> {
        match self {
            Self::Function { scorer, sees_prompt } => {
                let solution = if *sees_prompt {
                    let (prompt, response) = trajectory.conversation();
                    policy.decode(&[prompt, &response].concat(), false)?
                } else {
                    text.to_owned()
                };
                let (data_source, ground_truth) =
                    (prompt.data_source.clone(), prompt.ground_truth.clone());
                scorer.submit(id, RewardInput { data_source, solution, ground_truth, extra_info });
            }
            Self::Model { .. } if !(prompt.media.is_empty() && trajectory.media.is_empty()) => {
                return Err(unseen_media(&prompt.location));
            }
            Self::Model { tokenizer, waiting } => {
                waiting.push((id, encode_for_model(tokenizer, prompt, text)?.into()));
            }
        }
        Ok(())
    }

    pub(crate) fn is_model(&self) -> bool {
        matches!(self, Self::Model { .. })
    }

    /// Scores the responses with these `ids`, where they are scored together. A model's outcomes
    /// are returned, and a function's come later.
    pub(crate) fn release(
        &mut self,
        ids: &HashSet<u64>,
        model: Option<&mut (impl Classifier + ?Sized)>,
    ) -> Result<Vec<(u64, Outcome)>> {
        match self {
            Self::Function { scorer, .. } => {
                scorer.flush(|id| ids.contains(&id));
                Ok(Vec::new())
            }
            Self::Model { waiting, .. } => {
                let model = model.ok_or_else(|| Error::internal("reward", "its model is busy"))?;
                classify(model, waiting.extract_if(.., |(id, _)| ids.contains(id)).collect())
            }
        }
    }

    /// A function's outcomes that are ready.
    pub(crate) fn outcomes(&mut self, may_wait: bool) -> Result<Vec<(u64, Outcome)>> {
        let Self::Function { scorer, .. } = self else { return Ok(Vec::new()) };
        scorer.wait(if may_wait { POLL_INTERVAL } else { Duration::ZERO })
    }

    pub(crate) fn cancel_all(&mut self) {
        match self {
            Self::Function { scorer, .. } => scorer.cancel_all(),
            Self::Model { waiting, .. } => waiting.clear(),
        }
    }
}

/// A score that ignored what the policy saw would teach it to ignore that too.
fn unseen_media(subject: impl Display) -> Error {
    let cause = "the policy sees an image or a video, and a reward model reads only text";
    Error::new(subject, cause, "score these rows with a reward function, which may call any model")
}

/// The prompt's messages and the response `text`, in the reward model's own chat template.
fn encode_for_model(tokenizer: &Tokenizer, prompt: &Prompt, text: &str) -> Result<Vec<u32>> {
    let messages =
        [&prompt.messages[..], &[json!({"role": "assistant", "content": text})]].concat();
    let speakers = Speakers::Episode { from_dataset: prompt.messages.len() };
    let conversation = Conversation::new(&messages, &[], speakers);
    if let Some(lost) = tokenizer.left_out(conversation) {
        return Err(Error::new(
            &prompt.location,
            format!("for the reward model, the row has {lost}"),
            "give the rows only messages that the reward model's chat template prints",
        ));
    }
    tokenizer.encode_rendered(&tokenizer.render_closed(conversation)?)
}

/// Scores the `waiting` responses with the reward model.
fn classify(
    model: &mut (impl Classifier + ?Sized),
    mut waiting: Vec<(u64, Arc<[u32]>)>,
) -> Result<Vec<(u64, Outcome)>> {
    // In prompt order, so that a group's conversations share their prompt in one micro-batch.
    waiting.sort_by_key(|(id, _)| *id);
    let scores = model.classify(waiting.iter().map(|(_, ids)| ids.clone()).collect())?;
    let scored = waiting.into_iter().zip(scores).map(|((id, _), score)| {
        if !score.is_finite() {
            let detail = format!("the reward model gave {score}");
            return (id, Err(Failure::new(FailureKind::Invalid, detail)));
        }
        (id, Ok(Reward { value: score.into(), fields: Map::new() }))
    });
    Ok(scored.collect())
}
