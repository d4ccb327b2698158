//! A conversation in which the model and a loop of ours take turns.

use std::sync::Arc;

use ferl_data::Speakers;
use ferl_protocol::{Finish, SamplingParams};
use ferl_reward::Failure;
use serde_json::{Value, json};

use super::{Agents, invalid};
use crate::episode::{Episode, Event, History};

pub(super) struct Dialogue<'a, 'desk> {
    agents: &'a Agents,
    episode: &'a Episode<'desk>,
    history: History,
    tools: Vec<Value>,
    /// They only grow.
    pub messages: Vec<Value>,
    /// The first prompt as the dataset has encoded it, and perhaps truncated.
    pub first_ids: Option<&'a [u32]>,
}

pub(super) struct Reply {
    /// Without special tokens.
    pub text: String,
    /// With them, since some vocabularies mark the tags of a call as special.
    pub spelling: String,
    pub prompt: Arc<[u32]>,
    /// In tokens, with the one that ended it.
    pub length: usize,
}

impl<'a, 'desk> Dialogue<'a, 'desk> {
    /// `messages` are the dataset's own.
    pub fn new(
        agents: &'a Agents,
        episode: &'a Episode<'desk>,
        messages: Vec<Value>,
        tools: Vec<Value>,
    ) -> Self {
        let history = agents.history(episode, Speakers::Episode { from_dataset: messages.len() });
        Self { agents, episode, history, tools, messages, first_ids: None }
    }

    pub fn say(&mut self, role: &str, content: &str) {
        self.messages.push(json!({"role": role, "content": content}));
    }

    /// The model's next message, or `None` if what was said to it has used up the budget.
    pub async fn reply(&mut self) -> Result<Option<Reply>, Failure> {
        let mut question = self.history.ask_next(&self.messages, &self.tools).map_err(invalid)?;
        if let Some(ids) = self.first_ids.take() {
            question.ids = ids.into();
        }
        let Some(max_tokens) = self.agents.room(self.episode, &question.ids)? else {
            return Ok(None);
        };
        let params = SamplingParams { max_tokens, ..self.episode.params.clone() };
        let completion = self.episode.sample(question.ids.clone(), params).await;
        let stop = usize::from(completion.finish == Finish::StopToken);
        let words = &completion.tokens[..completion.tokens.len() - stop];
        let decode =
            |skip_special| self.agents.tokenizer.decode(words, skip_special).map_err(invalid);
        let reply = Reply {
            text: decode(true)?,
            spelling: decode(false)?,
            prompt: question.ids.clone(),
            length: completion.tokens.len(),
        };
        self.say("assistant", &reply.spelling);
        let message = self.messages.last().expect("just said").clone();
        self.history.note(question, &completion.tokens, message);
        Ok(Some(reply))
    }

    pub fn is_out_of_turns(&self) -> bool {
        self.agents.is_out_of_turns(self.episode)
    }

    pub fn has_tokens_left(&self) -> bool {
        self.episode.transcript().length < self.episode.params.max_tokens
    }
}

impl Drop for Dialogue<'_, '_> {
    fn drop(&mut self) {
        self.episode.conduct().add(Event::RewrittenHistory, self.history.is_rewritten().into());
    }
}
