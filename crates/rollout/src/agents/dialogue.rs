//! A conversation in which the model and a built-in agent loop take turns.

use std::sync::Arc;

use ferl_data::Speakers;
use ferl_plugins::Failure;
use ferl_protocol::Finish;
use serde_json::{Value, json};

use super::{Agents, invalid};
use crate::episode::{Counter, Episode, History};
use crate::formats::{ParsedReply, ToolCall};

pub(super) struct Dialogue<'a, 'queue> {
    agents: &'a Agents,
    episode: &'a Episode<'queue>,
    history: History,
    tools: Arc<[Value]>,
    /// Messages are only ever appended.
    pub messages: Vec<Value>,
    /// The first prompt as the dataset has encoded it, and perhaps truncated.
    pub first_ids: Option<&'a [u32]>,
}

pub(super) struct Reply {
    /// The words, with reasoning only if that is in `<think>` tags.
    pub text: String,
    /// Each call, or the reason that a block is none. Empty if the dialogue has no tools.
    pub calls: Vec<Result<ToolCall, String>>,
    /// The number of tokens, the stop token included.
    pub length: usize,
}

impl<'a, 'queue> Dialogue<'a, 'queue> {
    /// `messages` are the dataset's own.
    pub fn new(
        agents: &'a Agents,
        episode: &'a Episode<'queue>,
        messages: Vec<Value>,
        tools: Arc<[Value]>,
    ) -> Self {
        let history = agents.history(episode, Speakers::Episode { from_dataset: messages.len() });
        Self { agents, episode, history, tools, messages, first_ids: None }
    }

    /// The episode's `HostClient` leases the images in `content`.
    pub fn add_message(&mut self, role: &str, content: Value) {
        self.messages.push(json!({"role": role, "content": content}));
    }

    /// Adds the results of the first calls of the last message, in their order.
    pub fn add_results(&mut self, contents: Vec<Value>) {
        let reply = self.messages.last().expect("the model's reply");
        let numbered = contents.into_iter().enumerate();
        let results = numbered.map(|(index, content)| ParsedReply::result(reply, index, content));
        self.messages.extend(Vec::from_iter(results));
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
        let params = self.agents.turn_params(self.episode, max_tokens);
        let completion = self.episode.sample(chat.ids.clone(), params).await;
        let stop = usize::from(completion.finish == Finish::StopToken);
        let tokens = &completion.tokens[..completion.tokens.len() - stop];
        let Agents { tokenizer, format, settings, .. } = self.agents;
        let decode = |skip_special| tokenizer.decode(tokens, skip_special).map_err(invalid);
        let tools = Some(self.tools.clone()).filter(|tools| !tools.is_empty());
        let in_reasoning = format.opens_reasoning(tokenizer, &chat.ids).map_err(invalid)?;
        let parsed =
            ParsedReply::new(format, decode(false)?, tools, in_reasoning, completion.finish);
        let max_calls = settings.rollout.multi_turn.max_parallel_calls;
        let message = parsed.message(self.messages.len(), max_calls);
        let reply = Reply {
            // Without its special tokens, any other reasoning could not be told from the answer.
            text: match format.has_think_tags() {
                true => decode(true)?,
                false => message["content"].as_str().unwrap_or_default().to_owned(),
            },
            calls: parsed.calls().map(|call| call.cloned().map_err(str::to_owned)).collect(),
            length: completion.tokens.len(),
        };
        self.messages.push(message.clone());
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
