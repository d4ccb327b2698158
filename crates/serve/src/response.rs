//! A generation as one JSON object, or as a stream of them.

use ferl_rollout::formats::ToolCall;
use futures_util::stream::{self, Stream, StreamExt};
use serde_json::{Map, Value, json};

use crate::ServedModel;
use crate::choice::{Delta, FinishReason, LogProbs, TokenLogProb};
use crate::generation::Generation;
use crate::message::Message;
use crate::openai::{ApiError, CompletionRequest, Endpoint, now, random};

pub struct ResponseBuilder {
    endpoint: Endpoint,
    /// The fields that every chunk repeats.
    envelope: Value,
    choices: usize,
    prompt_tokens: usize,
    has_log_probs: bool,
    includes_usage: bool,
}

impl ResponseBuilder {
    pub fn new(request: &CompletionRequest, model: &ServedModel) -> Self {
        let (prefix, object) = match (request.endpoint, request.streams) {
            (Endpoint::Chat, false) => ("chatcmpl", "chat.completion"),
            (Endpoint::Chat, true) => ("chatcmpl", "chat.completion.chunk"),
            (Endpoint::Completions, _) => ("cmpl", "text_completion"),
        };
        Self {
            endpoint: request.endpoint,
            envelope: json!({
                "id": format!("{prefix}-{:016x}", random()),
                "object": object,
                "created": now(),
                "model": model.name,
            }),
            choices: request.choices(),
            prompt_tokens: request.prompts.iter().map(|prompt| prompt.ids.len()).sum(),
            has_log_probs: request.options.log_probs.is_some(),
            includes_usage: request.includes_usage,
        }
    }

    pub async fn whole(self, mut generation: Generation) -> Result<Value, ApiError> {
        let mut sums: Vec<_> = (0..self.choices).map(|_| Delta::default()).collect();
        while let Some((index, delta)) = generation.next().await? {
            sums[index].append(delta);
        }
        let choices = (sums.iter().enumerate())
            .map(|(index, sum)| self.choice(index, sum, "message", whole_message));
        Ok(self.wrap(choices.collect(), Some(&generation)))
    }

    /// The chunks of a streamed response. After an error, that is the last chunk.
    pub fn chunks(self, generation: Generation) -> impl Stream<Item = Value> + Send + 'static {
        let roles: Vec<_> = (0..self.choices)
            .filter(|_| self.endpoint == Endpoint::Chat)
            .map(|index| {
                let role = json!({"role": "assistant", "content": ""});
                let choice =
                    json!({"index": index, "delta": role, "logprobs": null, "finish_reason": null});
                self.wrap(vec![choice], None)
            })
            .collect();
        let rest = stream::unfold(Some((self, generation)), |state| async {
            let (reply, mut generation) = state?;
            match generation.next().await {
                Ok(Some((index, delta))) => {
                    let choice = reply.choice(index, &delta, "delta", message_delta);
                    Some((reply.wrap(vec![choice], None), Some((reply, generation))))
                }
                Ok(None) if reply.includes_usage => {
                    Some((reply.wrap(Vec::new(), Some(&generation)), None))
                }
                Ok(None) => None,
                Err(error) => Some((error.body(), None)),
            }
        });
        stream::iter(roles).chain(rest)
    }

    fn wrap(&self, choices: Vec<Value>, finished: Option<&Generation>) -> Value {
        let mut reply = self.envelope.clone();
        reply["choices"] = choices.into();
        reply["usage"] = json!(finished.map(|generation| json!({
            "prompt_tokens": self.prompt_tokens,
            "completion_tokens": generation.completion_tokens,
            "total_tokens": self.prompt_tokens + generation.completion_tokens,
        })));
        reply
    }

    /// A chat's choice has its `message` under `key`.
    fn choice(
        &self,
        index: usize,
        delta: &Delta,
        key: &str,
        message: fn(&Message) -> Value,
    ) -> Value {
        let entries = self.has_log_probs.then_some(&delta.log_probs[..]);
        let (key, content, log_probs) = match self.endpoint {
            Endpoint::Chat => (key, message(&delta.message), entries.map(chat_log_probs)),
            Endpoint::Completions => {
                ("text", json!(delta.message.content), entries.map(text_log_probs))
            }
        };
        let reason = delta.finish_reason.map(|finish_reason| match finish_reason {
            FinishReason::Stop => "stop",
            FinishReason::Length => "length",
            FinishReason::ToolCalls => "tool_calls",
        });
        json!({"index": index, key: content, "logprobs": log_probs, "finish_reason": reason})
    }
}

fn whole_message(sum: &Message) -> Value {
    let has_content = !sum.content.is_empty() || sum.calls.is_empty();
    let content = has_content.then_some(&sum.content);
    let mut message = json!({"role": "assistant", "content": content, "refusal": null});
    if !sum.reasoning.is_empty() {
        message["reasoning_content"] = json!(sum.reasoning);
    }
    if !sum.calls.is_empty() {
        message["tool_calls"] = sum.calls.iter().map(|(_, call)| tool_call(call)).collect();
    }
    message
}

fn message_delta(delta: &Message) -> Value {
    let numbered = |(index, call): &(usize, ToolCall)| {
        let mut call = tool_call(call);
        call["index"] = json!(index);
        call
    };
    let mut message = json!({});
    for (key, text) in [("reasoning_content", &delta.reasoning), ("content", &delta.content)] {
        if !text.is_empty() {
            message[key] = json!(text);
        }
    }
    if !delta.calls.is_empty() {
        message["tool_calls"] = delta.calls.iter().map(numbered).collect();
    }
    message
}

fn tool_call(call: &ToolCall) -> Value {
    json!({
        "id": call.id.clone().unwrap_or_else(random_call_id),
        "type": "function",
        "function": {"name": call.name, "arguments": json!(call.arguments).to_string()},
    })
}

/// Nine letters and digits, since Mistral's templates refuse any other id.
fn random_call_id() -> String {
    const RADIX: u32 = 36;
    (0..9).filter_map(|_| char::from_digit(random() as u32 % RADIX, RADIX)).collect()
}

fn chat_log_probs(entries: &[LogProbs]) -> Value {
    let describe = |candidate: &TokenLogProb| json!({"token": name(candidate), "logprob": candidate.log_prob, "bytes": candidate.bytes});
    let entry = |at: &LogProbs| {
        let mut entry = describe(&at.sampled);
        entry["top_logprobs"] = at.alternatives.iter().map(describe).collect();
        entry
    };
    json!({"content": Value::from_iter(entries.iter().map(entry)), "refusal": null})
}

/// The form of `/v1/completions`, in columns, where the alternatives include the sampled token.
fn text_log_probs(entries: &[LogProbs]) -> Value {
    let column = |cell: fn(&LogProbs) -> Value| Value::from_iter(entries.iter().map(cell));
    json!({
        "tokens": column(|at| name(&at.sampled).into()),
        "token_logprobs": column(|at| at.sampled.log_prob.into()),
        "top_logprobs": column(|at| {
            let all = at.alternatives.iter().chain([&at.sampled]);
            Map::from_iter(all.map(|candidate| (name(candidate), candidate.log_prob.into()))).into()
        }),
        "text_offset": column(|at| at.offset.into()),
    })
}

/// A part of a character is written as OpenAI does, so that different tokens keep different names.
fn name(TokenLogProb { bytes, .. }: &TokenLogProb) -> String {
    String::from_utf8(bytes.clone()).unwrap_or_else(|_| {
        let escaped: Vec<_> = bytes.iter().map(|byte| format!("\\x{byte:02x}")).collect();
        format!("bytes:{}", escaped.concat())
    })
}
