//! The loops that take an episode through its turns. Each is an ordinary `async fn`.

mod content;
mod custom;
mod dialogue;
mod environment;
mod function;
mod placeholders;
mod tools;

use std::mem::replace;
use std::sync::Arc;

use ferl_base::count;
use ferl_config::Settings;
use ferl_data::{Prompt, Row, SINGLE_TURN, Speakers, TOOL_AGENT, Tokenizer};
use ferl_media::Modality;
use ferl_plugins::{Failure, FailureKind};
use ferl_protocol::SamplingParams;
use ferl_reward::Reward;
use serde_json::{Map, Value};
use tokio::sync::Semaphore;

pub use self::function::{Endpoint, Gateway, GatewayEvent};
use crate::episode::{Counter, Episode, History};
use crate::executor::block_on;
use crate::formats::Format;
use crate::hosts::{AgentHosts, AgentKind, EpisodeMedia};

/// All that the loops beyond a single turn need.
pub struct Agents {
    hosts: Arc<AgentHosts>,
    gateway: Option<Box<dyn Gateway>>,
    settings: Settings,
    tokenizer: Arc<Tokenizer>,
    format: &'static Format,
    vocabulary: usize,
    /// One permit for each episode that may be under way.
    permits: Semaphore,
}

/// How an episode is to be scored.
pub(crate) enum Scoring {
    /// By the reward source, with these fields added to the row's `extra_info`.
    Deferred(Map<String, Value>),
    /// The agent has given the reward itself.
    Given(Reward),
}

pub(crate) async fn run_episode(
    agents: Option<&Agents>,
    episode: &Episode<'_>,
    prompt: &Prompt,
) -> Result<Scoring, Failure> {
    let name = prompt.agent.as_str();
    let Some(agents) = agents.filter(|_| name != SINGLE_TURN) else {
        episode.sample_once(&prompt.ids).await;
        return Ok(Scoring::Deferred(Map::new()));
    };
    let _permit = agents.permits.acquire().await;
    let media = EpisodeMedia::new(agents.tokenizer.media().cloned(), &prompt.media);
    let client =
        agents.hosts.episode(prompt.row.clone()).seeded(episode.own_seed()).with_media(media);
    let known = agents.hosts.catalogue().agents.iter().find(|(known, _)| known == name);
    let scoring = match known.map(|(_, kind)| kind) {
        Some(AgentKind::Loop) => custom::run(agents, episode, name, &client).await,
        Some(AgentKind::Environment) => environment::run(agents, episode, prompt, &client).await,
        Some(AgentKind::Function) => function::run(agents, episode, prompt, &client).await,
        None if name == TOOL_AGENT => tools::run(agents, episode, prompt, &client).await,
        None => Err(invalid(format!("there is no agent `{name}`"))),
    };
    episode.stats().add(Counter::LostCall, client.lost_calls());
    let scoring = scoring?;
    if episode.trajectory().paths.is_empty() {
        return Err(invalid(format!("the agent `{name}` gave nothing of the model's to train on")));
    }
    Ok(scoring)
}

impl Agents {
    /// Only functions need the gateway. `vocabulary` is the number of the model's embeddings.
    pub fn new(
        hosts: Arc<AgentHosts>,
        gateway: Option<Box<dyn Gateway>>,
        settings: &Settings,
        tokenizer: Arc<Tokenizer>,
        format: &'static Format,
        vocabulary: usize,
    ) -> Self {
        let permits =
            Semaphore::new(settings.rollout.agent.max_episodes.min(Semaphore::MAX_PERMITS));
        Self { hosts, gateway, settings: settings.clone(), tokenizer, format, vocabulary, permits }
    }

    /// Says whether sampling is paused for an update. The wait counts towards no time limit of an
    /// episode or of an HTTP client. Episodes hear of it when they are next polled.
    pub(crate) fn set_paused(&self, is_paused: bool) {
        self.hosts.is_paused.send_if_modified(|was| replace(was, is_paused) != is_paused);
    }

    /// Resets an environment and closes it again, to find its mistakes before a model is loaded.
    pub fn try_reset(&self, agent: &str, row: Row) -> Result<(), Failure> {
        let media = EpisodeMedia::new(self.tokenizer.media().cloned(), &[]);
        let client = self.hosts.episode(row).with_media(media);
        block_on(client.reset(agent, 0)).map(drop)
    }

    fn history(&self, episode: &Episode, speakers: Speakers) -> History {
        let follows_template = self.settings.rollout.multi_turn.use_inference_chat_template;
        let mut endings = self.stop_tokens(episode);
        endings.extend(self.format.rewritten_stop_token(&self.tokenizer));
        History::new(self.tokenizer.clone(), speakers, endings, follows_template)
    }

    /// How to sample one turn. The learner's log-probs are right only for the run's own way.
    fn turn_params(&self, episode: &Episode, max_tokens: usize) -> SamplingParams {
        let stop_tokens = self.stop_tokens(episode);
        SamplingParams { max_tokens, stop_tokens, ..episode.params.clone() }
    }

    fn stop_tokens(&self, episode: &Episode) -> Vec<u32> {
        let mut ids = episode.params.stop_tokens.clone();
        if !self.settings.rollout.ignore_eos {
            ids.extend(self.format.stop_tokens(&self.tokenizer));
        }
        ids
    }

    /// Whether the model has had all the turns that it may have.
    fn is_out_of_turns(&self, episode: &Episode) -> bool {
        let (limits, replies) = (&self.settings.rollout.multi_turn, episode.stats().replies);
        let has_reached = |limit: Option<usize>, turns| limit.is_some_and(|n| n > 0 && turns >= n);
        has_reached(limits.max_assistant_turns, replies)
            || has_reached(limits.max_user_turns, replies.saturating_sub(1))
    }

    /// The most tokens in a response to `prompt`, or `None` if there is to be none.
    fn token_budget(&self, episode: &Episode, prompt: &[u32]) -> Result<Option<usize>, Failure> {
        if episode.trajectory().paths.is_empty() {
            self.check_first_prompt(prompt)?;
        } else if self.check_images(prompt).is_err() {
            episode.trajectory().is_cut_off = true;
            return Ok(None);
        }
        Ok(episode.token_budget(prompt).map(|budget| budget.min(self.max_turn_length())))
    }

    fn max_turn_length(&self) -> usize {
        self.settings.rollout.multi_turn.max_turn_length.unwrap_or(usize::MAX)
    }

    fn check_images(&self, prompt: &[u32]) -> Result<(), String> {
        let (Some(limit), Ok(store)) = (self.settings.rollout.limit_images, self.tokenizer.media())
        else {
            return Ok(());
        };
        let items = store.leases_in(prompt).map_err(|error| error.to_string())?;
        let images = items.iter().filter(|item| item.modality == Modality::Image).count();
        if images <= limit {
            return Ok(());
        }
        let images = count(images, "image");
        Err(format!(
            "a prompt has {images}; show fewer, or raise rollout.limit_images from {limit}"
        ))
    }

    fn check_first_prompt(&self, prompt: &[u32]) -> Result<(), Failure> {
        self.check_prompt(prompt, "the first prompt")
    }

    fn check_prompt(&self, prompt: &[u32], name: &str) -> Result<(), Failure> {
        self.check_images(prompt).map_err(invalid)?;
        let (length, limit) = (prompt.len(), self.settings.data.max_prompt_length);
        if length <= limit {
            return Ok(());
        }
        Err(invalid(format!(
            "{name} has {length} tokens; shorten it, or raise data.max_prompt_length from {limit}"
        )))
    }
}

fn invalid(detail: impl ToString) -> Failure {
    Failure::new(FailureKind::Invalid, detail.to_string())
}

/// A reward with its value as `acc`, as when a reward function returns a bare number.
fn bare_reward(value: f64) -> Result<Reward, Failure> {
    if !value.is_finite() {
        return Err(invalid(format!("the reward is {value}")));
    }
    Ok(Reward { value, fields: Map::from_iter([("acc".to_owned(), value.into())]) })
}
