//! The loops that take an episode through its turns. Each is an ordinary `async fn`.

mod custom;
mod dialogue;
mod environment;
mod function;
mod tools;

use std::sync::Arc;

use ferl_agent::{Hosts, Kind};
use ferl_config::Settings;
use ferl_data::{Prompt, SINGLE_TURN, Speakers, TOOL_AGENT, Tokenizer};
use ferl_reward::{Failure, FailureKind, Reward};
use serde_json::{Map, Value};
use tokio::sync::Semaphore;

pub use self::function::{Call, Door, Gateway};
use crate::episode::{Episode, Event, History};

/// All that the loops beyond a single turn need.
pub struct Agents {
    hosts: Hosts,
    gateway: Option<Box<dyn Gateway>>,
    settings: Settings,
    tokenizer: Arc<Tokenizer>,
    vocabulary: usize,
    /// One for each episode that may be under way.
    places: Semaphore,
}

/// How an episode is to be scored.
pub(crate) enum Verdict {
    /// By the judge, with these fields added to the row's `extra_info`.
    Open(Map<String, Value>),
    Given(Reward),
}

pub(crate) async fn play(
    agents: Option<&Agents>,
    episode: &Episode<'_>,
    prompt: &Prompt,
) -> Result<Verdict, Failure> {
    let name = prompt.agent.as_str();
    let Some(agents) = agents.filter(|_| name != SINGLE_TURN) else {
        episode.sample_once(&prompt.ids).await;
        return Ok(Verdict::Open(Map::new()));
    };
    let _place = agents.places.acquire().await;
    let remote = agents.hosts.episode(prompt.row.clone()).seeded(episode.own_seed());
    let known = agents.hosts.catalogue().agents.iter().find(|(known, _)| known == name);
    let verdict = match known.map(|(_, kind)| kind) {
        Some(Kind::Loop) => custom::play(agents, episode, name, &remote).await,
        Some(Kind::Environment) => environment::play(agents, episode, prompt, &remote).await,
        Some(Kind::Function) => function::play(agents, episode, name, &remote).await,
        None if name == TOOL_AGENT => tools::play(agents, episode, prompt, &remote).await,
        None => Err(invalid(format!("there is no agent `{name}`"))),
    };
    episode.conduct().add(Event::LostCall, remote.lost_calls());
    let verdict = verdict?;
    if episode.transcript().paths.is_empty() {
        return Err(invalid(format!("the agent `{name}` gave nothing of the model's to train on")));
    }
    Ok(verdict)
}

impl Agents {
    /// Only functions need the gateway. `vocabulary` is the number of the model's embeddings.
    pub fn new(
        hosts: Hosts,
        gateway: Option<Box<dyn Gateway>>,
        settings: &Settings,
        tokenizer: Arc<Tokenizer>,
        vocabulary: usize,
    ) -> Self {
        let places =
            Semaphore::new(settings.rollout.agent.max_episodes.min(Semaphore::MAX_PERMITS));
        Self { hosts, gateway, settings: settings.clone(), tokenizer, vocabulary, places }
    }

    fn history(&self, episode: &Episode, speakers: Speakers) -> History {
        let follows_template = self.settings.rollout.multi_turn.use_inference_chat_template;
        History::new(
            self.tokenizer.clone(),
            speakers,
            &episode.params.stop_tokens,
            follows_template,
        )
    }

    /// Whether the model has had all the turns that it may have.
    fn is_out_of_turns(&self, episode: &Episode) -> bool {
        let (limits, replies) = (&self.settings.rollout.multi_turn, episode.conduct().replies);
        let has_reached = |limit: Option<usize>, turns| limit.is_some_and(|n| n > 0 && turns >= n);
        has_reached(limits.max_assistant_turns, replies)
            || has_reached(limits.max_user_turns, replies.saturating_sub(1))
    }

    /// The most tokens in a response to `prompt`, or `None` if there is to be none.
    fn room(&self, episode: &Episode, prompt: &[u32]) -> Result<Option<usize>, Failure> {
        if episode.transcript().paths.is_empty() {
            self.check_first_prompt(prompt)?;
        }
        let limit = self.settings.rollout.multi_turn.max_turn_length.unwrap_or(usize::MAX);
        Ok(episode.room(prompt).map(|room| room.min(limit)))
    }

    fn check_first_prompt(&self, prompt: &[u32]) -> Result<(), Failure> {
        let (length, limit) = (prompt.len(), self.settings.data.max_prompt_length);
        if length <= limit {
            return Ok(());
        }
        Err(invalid(format!(
            "the first prompt has {length} tokens; shorten it, or raise data.max_prompt_length from {limit}"
        )))
    }
}

fn invalid(detail: impl ToString) -> Failure {
    Failure { kind: FailureKind::Invalid, detail: detail.to_string() }
}

/// As for a reward function that returns a bare number.
fn bare_reward(value: f64) -> Result<Reward, Failure> {
    if !value.is_finite() {
        return Err(invalid(format!("the reward is {value}")));
    }
    Ok(Reward { value, fields: Map::from_iter([("acc".to_owned(), value.into())]) })
}
