//! Gives a growing conversation its tokens, without ever encoding what the model sampled.
//!
//! The exchanges form a tree, and each holds only what it adds to its parent.

use std::iter::successors;
use std::sync::Arc;

use ferl_base::Result;
use ferl_data::{Conversation, Endings, Speakers, Tokenizer, TurnSuffix};
use serde_json::Value;

/// An encoded conversation that waits for the model's reply.
#[derive(Clone)]
pub struct ChatPrompt {
    pub ids: Arc<[u32]>,
    branch: Branch,
}

impl ChatPrompt {
    /// How many of its messages an earlier prompt had. The next is the reply to that one.
    pub fn repeated_messages(&self) -> usize {
        self.branch.length - self.branch.new_messages.len()
    }
}

/// Where a prompt lies in the tree.
#[derive(Clone)]
struct Branch {
    /// The index of the exchange that it continues.
    parent: Option<usize>,
    /// The messages after the parent's prompt. The first repeats the parent's reply.
    new_messages: Arc<[Value]>,
    /// The number of messages, the parent's included.
    length: usize,
    /// How many ids come from the parent: all of the parent's, or 0 if they were encoded anew.
    inherited_ids: usize,
    tools: Arc<[Value]>,
}

struct Exchange {
    branch: Branch,
    /// The prompt's ids that are not inherited, and then the reply's.
    new_ids: Vec<u32>,
    reply: Value,
}

pub struct History {
    tokenizer: Arc<Tokenizer>,
    speakers: Speakers,
    /// The tokens that end a turn, as the model samples them or as the template writes them.
    endings: Vec<u32>,
    /// Whether to obey a template that rewrites earlier turns, or keep them as they were sampled.
    follows_template: bool,
    /// A parent comes before its children.
    exchanges: Vec<Exchange>,
    is_rewritten: bool,
}

impl History {
    pub(crate) fn new(
        tokenizer: Arc<Tokenizer>,
        speakers: Speakers,
        endings: Vec<u32>,
        follows_template: bool,
    ) -> Self {
        let exchanges = Vec::new();
        Self { tokenizer, speakers, endings, follows_template, exchanges, is_rewritten: false }
    }

    /// Encodes a conversation. If it continues a recorded reply, it reuses that reply's ids.
    pub fn encode(&mut self, messages: &[Value], tools: &[Value]) -> Result<ChatPrompt> {
        let mut begins: Vec<bool> = Vec::with_capacity(self.exchanges.len());
        for exchange in &self.exchanges {
            let Branch { parent, tools: offered, .. } = &exchange.branch;
            let is_reached = parent.map_or_else(|| **offered == *tools, |parent| begins[parent]);
            begins.push(is_reached && exchange.is_repeated_in(messages));
        }
        let earlier = (0..begins.len()).filter(|&index| begins[index]);
        let parent = earlier.max_by_key(|&index| self.exchanges[index].branch.length);
        self.encode_after(parent, messages, tools)
    }

    /// Like [`Self::encode`], for messages that are known to continue the last recorded reply.
    pub(crate) fn encode_next(
        &mut self,
        messages: &[Value],
        tools: &[Value],
    ) -> Result<ChatPrompt> {
        self.encode_after(self.exchanges.len().checked_sub(1), messages, tools)
    }

    /// `reply` is the assistant message that stands for `tokens`.
    pub fn record_reply(
        &mut self,
        ChatPrompt { ids, branch }: ChatPrompt,
        tokens: &[u32],
        reply: Value,
    ) {
        let new_ids = [&ids[branch.inherited_ids..], tokens].concat();
        self.exchanges.push(Exchange { branch, new_ids, reply });
    }

    pub(crate) fn is_rewritten(&self) -> bool {
        self.is_rewritten
    }

    fn encode_after(
        &mut self,
        parent: Option<usize>,
        messages: &[Value],
        tools: &[Value],
    ) -> Result<ChatPrompt> {
        let conversation = Conversation::new(messages, tools, self.speakers);
        let suffix = parent.map_or(Ok(None), |parent| self.suffix(parent, conversation))?;
        let (ids, inherited_ids) = match parent.zip(suffix) {
            Some((parent, suffix)) => {
                let ids = self.join(parent, &suffix);
                let inherited = ids.len() - suffix.len();
                (ids, inherited)
            }
            None => {
                (self.tokenizer.encode_rendered(&self.tokenizer.render_prompt(conversation)?)?, 0)
            }
        };
        let earlier = parent.map(|parent| &self.exchanges[parent].branch);
        let branch = Branch {
            parent,
            new_messages: messages[earlier.map_or(0, |earlier| earlier.length)..].into(),
            length: messages.len(),
            inherited_ids,
            tools: earlier.map_or_else(|| tools.into(), |earlier| earlier.tools.clone()),
        };
        Ok(ChatPrompt { ids: ids.into(), branch })
    }

    /// The ids that follow the parent's reply, or `None` if the messages must be encoded anew.
    fn suffix(&mut self, parent: usize, conversation: Conversation) -> Result<Option<Vec<u32>>> {
        let Exchange { branch, new_ids, .. } = &self.exchanges[parent];
        let is_sampled = new_ids.last().is_some_and(|last| self.endings.contains(last));
        let endings = Endings { ids: &self.endings, is_sampled };
        let TurnSuffix { ids, rewrites } =
            self.tokenizer.turn_suffix(conversation, branch.length, endings)?;
        self.is_rewritten |= rewrites;
        Ok(ids.filter(|_| !(rewrites && self.follows_template)))
    }

    /// All ids through the reply of an exchange, and then `suffix`.
    fn join(&self, exchange: usize, suffix: &[u32]) -> Vec<u32> {
        let lineage = successors(Some(&self.exchanges[exchange]), |Exchange { branch, .. }| {
            branch.parent.filter(|_| branch.inherited_ids > 0).map(|index| &self.exchanges[index])
        });
        let mut pieces = vec![suffix];
        pieces.extend(lineage.map(|exchange| &exchange.new_ids[..]));
        pieces.reverse();
        pieces.concat()
    }
}

impl Exchange {
    /// Whether `messages` hold this exchange's messages and its reply, at the same positions.
    fn is_repeated_in(&self, messages: &[Value]) -> bool {
        let Branch { new_messages, length, .. } = &self.branch;
        messages.get(*length).is_some_and(|echo| {
            echo["role"] == "assistant"
                && content(echo).trim() == content(&self.reply).trim()
                && calls(echo).eq(calls(&self.reply))
                && messages[..*length].ends_with(new_messages)
        })
    }
}

fn content(message: &Value) -> &str {
    message["content"].as_str().unwrap_or_default()
}

/// A message's tool calls without their ids, which an agent may make up.
fn calls(message: &Value) -> impl Iterator<Item = &Value> {
    message["tool_calls"].as_array().into_iter().flatten().map(|call| &call["function"])
}
