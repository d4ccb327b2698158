//! A conversation in which the model and a built-in agent loop take turns.

use std::sync::Arc;

use ferl_data::Speakers;
use ferl_plugins::Failure;
use ferl_protocol::{Finish, SamplingParams};
use serde_json::{Value, json};

use super::{Agents, invalid};
use crate::episode::{Counter, Episode, History};

pub(super) struct Dialogue<'a, 'queue> {
    agents: &'a Agents,
    episode: &'a Episode<'queue>,
    history: History,
    tools: Vec<Value>,
    /// Messages are only ever appended.
    pub messages: Vec<Value>,
    /// The first prompt as the dataset has encoded it, and perhaps truncated.
    pub first_ids: Option<&'a [u32]>,
}

pub(super) struct Reply {
    /// Decoded without special tokens.
    pub text: String,
    /// Decoded with special tokens, since some vocabularies mark the tags of a call as special.
    pub raw_text: String,
    pub prompt: Arc<[u32]>,
    /// The number of tokens, the stop token included.
    pub length: usize,
}

impl<'a, 'queue> Dialogue<'a, 'queue> {
    /// `messages` are the dataset's own.
    pub fn new(
        agents: &'a Agents,
        episode: &'a Episode<'queue>,
        messages: Vec<Value>,
        tools: Vec<Value>,
    ) -> Self {
        let history = agents.history(episode, Speakers::Episode { from_dataset: messages.len() });
        Self { agents, episode, history, tools, messages, first_ids: None }
    }

    pub fn add_message(&mut self, role: &str, content: &str) {
        self.messages.push(json!({"role": role, "content": content}));
    }

    /// The model's next message, or `None` if the prompt has used up the token budget.
    pub async fn reply(&mut self) -> Result<Option<Reply>, Failure> {
        let mut chat = self.history.encode_next(&self.messages, &self.tools).map_err(invalid)?;
        if let Some(ids) = self.first_ids.take() {
            chat.ids = ids.into();
        }
        let Some(max_tokens) = self.agents.token_budget(self.episode, &chat.ids)? else {
            return Ok(None);
        };
        let params = SamplingParams { max_tokens, ..self.episode.params.clone() };
        let completion = self.episode.sample(chat.ids.clone(), params).await;
        let stop = usize::from(completion.finish == Finish::StopToken);
        let tokens = &completion.tokens[..completion.tokens.len() - stop];
        let decode =
            |skip_special| self.agents.tokenizer.decode(tokens, skip_special).map_err(invalid);
        let reply = Reply {
            text: decode(true)?,
            raw_text: decode(false)?,
            prompt: chat.ids.clone(),
            length: completion.tokens.len(),
        };
        self.add_message("assistant", &reply.raw_text);
        let message = self.messages.last().expect("just added").clone();
        self.history.record_reply(chat, &completion.tokens, message);
        Ok(Some(reply))
    }

    pub fn is_out_of_turns(&self) -> bool {
        self.agents.is_out_of_turns(self.episode)
    }

    pub fn has_tokens_left(&self) -> bool {
        self.episode.trajectory().length < self.episode.params.max_tokens
    }
}

impl Drop for Dialogue<'_, '_> {
    fn drop(&mut self) {
        self.episode.stats().add(Counter::RewrittenHistory, self.history.is_rewritten().into());
    }
}
