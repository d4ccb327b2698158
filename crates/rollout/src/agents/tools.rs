//! verl's `tool_agent`: the model calls tools, and an interaction answers the turns with no call.

use ferl_config::{TruncatedSide, scrub};
use ferl_data::{Prompt, tool_name};
use ferl_plugins::{Failure, FailureKind};
use futures_util::future::join_all;
use serde_json::{Map, Value, json};

use super::content::truncate;
use super::dialogue::{Dialogue, Opening};
use super::{Agents, Scoring};
use crate::episode::{Counter, Episode};
use crate::formats::ToolCall;
use crate::hosts::{HostClient, ToolResult};

pub(super) async fn run(
    agents: &Agents,
    episode: &Episode<'_>,
    prompt: &Prompt,
    client: &HostClient,
) -> Result<Scoring, Failure> {
    let options = &agents.settings.rollout.multi_turn;
    let names: Vec<_> = prompt.tools.iter().filter_map(tool_name).collect();
    episode.stats().has_tools = !names.is_empty();
    let opening =
        Opening { messages: prompt.messages.clone(), from_dataset: prompt.messages.len() };
    let mut dialogue = Dialogue::new(agents, episode, opening, prompt.tools.clone());
    dialogue.first_ids = Some(&prompt.ids);
    let (mut tool_rewards, mut turn_scores, mut fields) = (Vec::new(), Vec::new(), Map::new());

    while let Some(reply) = dialogue.reply().await? {
        if dialogue.is_out_of_turns() || !dialogue.has_tokens_left() {
            break;
        }
        let mut calls = reply.calls;
        if calls.is_empty() {
            let Some(interaction) = &prompt.interaction else { break };
            let turn = client.interact(interaction, &dialogue.messages).await?;
            turn_scores.push(turn.reward);
            if turn.done {
                break;
            }
            dialogue.add_message("user", turn.content);
            continue;
        }
        let ignored = calls.split_off(calls.len().min(options.max_parallel_calls));
        episode.stats().add(Counter::IgnoredCall, ignored.len());
        let messages = &dialogue.messages;
        let running =
            calls.into_iter().map(|call| call_tool(call, &names, messages, episode, client));
        let mut contents = Vec::new();
        for result in join_all(running).await {
            // As in verl, a call that failed has a reward of 0, and its message is shown whole.
            let (content, reward) = result.map_or_else(
                |message| (message.into(), Some(0.0)),
                |ToolResult { content, reward, extra_fields }| {
                    fields.extend(extra_fields);
                    let limit = options.max_tool_response_length;
                    (truncate(content, limit, options.tool_response_truncate_side), reward)
                },
            );
            tool_rewards.extend(reward);
            contents.push(content);
        }
        dialogue.add_results(contents);
    }
    fields.insert("tool_rewards".into(), json!(tool_rewards));
    fields.insert("turn_scores".into(), json!(turn_scores));
    Ok(Scoring::Deferred(fields))
}

/// Runs one tool call. The error is the text of a message for the model.
async fn call_tool(
    call: Result<ToolCall, String>,
    names: &[&str],
    messages: &[Value],
    episode: &Episode<'_>,
    client: &HostClient,
) -> Result<ToolResult, String> {
    /// An exception's text may quote a whole input.
    const LONGEST_CAUSE: usize = 500;
    let refuse = |event, message: String| {
        episode.stats().add(event, 1);
        // An exception may quote a secret, which must reach neither the model nor a rollout file.
        let cause = truncate(scrub(&message).into(), LONGEST_CAUSE, TruncatedSide::Middle);
        format!("Error: {}", cause.as_str().expect("text stays text"))
    };
    episode.stats().add(Counter::ToolCall, 1);
    let ToolCall { name, arguments, .. } = call.map_err(|cause| {
        refuse(Counter::MalformedCall, format!("the tool call is invalid: {cause}"))
    })?;
    if !names.contains(&name.as_str()) {
        let message = format!("there is no tool `{name}`. The tools are: {}", names.join(", "));
        return Err(refuse(Counter::UnknownTool, message));
    }
    client.tool(&name, arguments, messages).await.map_err(|failure| {
        let is_timeout = failure.kind == FailureKind::Timeout;
        let event = if is_timeout { Counter::ToolTimeout } else { Counter::ToolException };
        let cause = failure.detail.lines().next_back().unwrap_or_default();
        let message = refuse(event, format!("`{name}` failed: {cause}"));
        episode.stats().tool_failure.get_or_insert((name.clone(), failure));
        message
    })
}
