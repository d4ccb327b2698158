//! A conversation in which the model and a built-in agent loop take turns.

use std::num::NonZero;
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
    /// Messages are only ever appended, unless a turn is forgotten.
    pub messages: Vec<Value>,
    /// The tokens of each of the model's messages.
    replies: Vec<Vec<u32>>,
    /// The first prompt as the dataset has encoded it, and perhaps truncated.
    pub first_ids: Option<&'a [u32]>,
    /// A limit of this episode's own, beside that of the settings.
    pub max_turn_length: Option<NonZero<usize>>,
    /// Whether the limits on a prompt and a response hold for each turn, and not for the episode.
    pub limits_each_turn: bool,
}

/// The messages before the model's first.
pub(super) struct Opening {
    pub messages: Vec<Value>,
    /// How many of the first are the dataset's own.
    pub from_dataset: usize,
}

pub(super) struct Reply {
    /// The words, with reasoning only if that is in `<think>` tags.
    pub text: String,
    /// Whether the template has written the `<think>` with which the text would begin.
    pub lacks_think_tag: bool,
    /// Each call, or the reason that a block is none. Empty if the dialogue has no tools.
    pub calls: Vec<Result<ToolCall, String>>,
    /// The number of tokens, the stop token included.
    pub length: usize,
}

impl<'a, 'queue> Dialogue<'a, 'queue> {
    pub fn new(
        agents: &'a Agents,
        episode: &'a Episode<'queue>,
        Opening { messages, from_dataset }: Opening,
        tools: Arc<[Value]>,
    ) -> Self {
        let history = agents.history(episode, Speakers::Episode { from_dataset });
        let (replies, first_ids, max_turn_length, limits_each_turn) = Default::default();
        Self {
            agents,
            episode,
            history,
            tools,
            messages,
            replies,
            first_ids,
            max_turn_length,
            limits_each_turn,
        }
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
        let Some(max_tokens) = self.token_budget(&chat.ids)? else {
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
            lacks_think_tag: in_reasoning && format.has_think_tags(),
            calls: parsed.calls().map(|call| call.cloned().map_err(str::to_owned)).collect(),
            length: completion.tokens.len(),
        };
        self.messages.push(message.clone());
        self.history.record_reply(chat, &completion.tokens, message);
        self.replies.push(completion.tokens);
        Ok(Some(reply))
    }

    fn token_budget(&self, prompt: &[u32]) -> Result<Option<usize>, Failure> {
        let budget = if self.limits_each_turn {
            let turn = self.episode.stats().replies + 1;
            self.agents.check_prompt(prompt, &format!("the prompt of turn {turn}"))?;
            Some(self.episode.params.max_tokens.min(self.agents.max_turn_length()))
        } else {
            self.agents.token_budget(self.episode, prompt)?
        };
        Ok(budget.map(|budget| budget.min(self.max_turn_length.map_or(usize::MAX, NonZero::get))))
    }

    /// The number of the model's turns that it still sees.
    pub fn turns(&self) -> usize {
        self.replies.len()
    }

    /// Takes the oldest turn out of a dialogue in which one message follows each reply. `open`
    /// makes a new opening from the content that followed that turn. The other replies keep the
    /// tokens that were sampled.
    pub fn forget_first_turn(&mut self, open: impl Fn(Value) -> Opening) -> Result<(), Failure> {
        self.replies.remove(0);
        let kept = self.messages.split_off(self.messages.len() - 2 * self.replies.len());
        let mut answer = self.messages.pop().expect("the message after the first reply");
        let Opening { messages, from_dataset } = open(answer["content"].take());
        self.messages = messages;
        self.history = self.agents.history(self.episode, Speakers::Episode { from_dataset });
        let mut context = Vec::new();
        for (turn, tokens) in kept.chunks(2).zip(&self.replies) {
            let chat = self.history.encode_next(&self.messages, &self.tools).map_err(invalid)?;
            context = [&chat.ids[..], tokens].concat();
            self.history.record_reply(chat, tokens, turn[0].clone());
            self.messages.extend_from_slice(turn);
        }
        self.episode.trajectory().repeat(&context);
        Ok(())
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
