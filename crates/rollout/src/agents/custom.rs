//! A user's `AgentLoopBase`, which deals in tokens itself.

use ferl_plugins::Failure;
use ferl_protocol::{Finish, SamplingParams, Token};
use serde_json::{Map, Value, json};
use tokio::sync::mpsc::unbounded_channel;

use super::{Agents, Scoring, bare_reward, invalid};
use crate::episode::{Counter, Episode, Listener, TokenPath};
use crate::hosts::{GenerateRequest, HostClient, LoopOutput, TokenOutput};

pub(super) async fn run(
    agents: &Agents,
    episode: &Episode<'_>,
    name: &str,
    client: &HostClient,
) -> Result<Scoring, Failure> {
    let SamplingParams { temperature, top_k, top_p, .. } = episode.params;
    let offered = json!({
        "temperature": temperature,
        "top_p": top_p,
        "top_k": top_k.map_or(-1, |k| k as i64),
        "repetition_penalty": 1.0,
        "logprobs": true,
    });
    let generate = async |request: GenerateRequest| generate(agents, episode, request).await;
    let output = client.run_loop(name, offered, generate).await?;
    adopt(agents, episode, &output)?;
    match output.reward_score {
        Some(score) => bare_reward(score).map(Scoring::Given),
        None => Ok(Scoring::Deferred(output.extra_fields)),
    }
}

async fn generate(
    agents: &Agents,
    episode: &Episode<'_>,
    request: GenerateRequest,
) -> Result<TokenOutput, String> {
    check_ids(agents, "prompt_ids", &request.prompt_ids)?;
    let (mut params, stops) = read_params(request.sampling_params, episode.params.clone())?;
    let data = &agents.settings.data;
    let context = data.max_prompt_length + data.max_response_length;
    let limit = agents.settings.rollout.multi_turn.max_turn_length.unwrap_or(usize::MAX);
    params.max_tokens =
        params.max_tokens.min(limit).min(context.saturating_sub(request.prompt_ids.len()));
    if params.max_tokens == 0 {
        return Ok(TokenOutput { token_ids: Vec::new(), log_probs: Vec::new(), is_cut_off: true });
    }
    if !stops.is_empty() {
        return generate_until(agents, episode, &request.prompt_ids, params, &stops).await;
    }
    let completion = episode.sample(request.prompt_ids.into(), params).await;
    let is_cut_off = completion.finish == Finish::Length;
    Ok(TokenOutput { token_ids: completion.tokens, log_probs: completion.log_probs, is_cut_off })
}

/// As in vLLM, the answer ends with the token that completes a stop string.
async fn generate_until(
    agents: &Agents,
    episode: &Episode<'_>,
    prompt: &[u32],
    params: SamplingParams,
    stops: &[String],
) -> Result<TokenOutput, String> {
    let (sender, mut stream) = unbounded_channel();
    let on_token = Box::new(move |token: Token| drop(sender.send(token)));
    let turn = episode.begin(prompt.into(), params, Some(Listener { alternatives: 0, on_token }));
    // A token has at least one byte, and the first that is decoded may lose its space.
    let window = 1 + stops.iter().map(String::len).max().unwrap_or(0);
    let (mut used_tokens, mut token_ids) = (Vec::new(), Vec::new());
    while let Some(token) = stream.recv().await {
        token_ids.push(token.id);
        used_tokens.push(token);
        let tail = &token_ids[token_ids.len().saturating_sub(window)..];
        let tail = agents.tokenizer.decode(tail, false).map_err(|error| error.to_string())?;
        if stops.iter().any(|stop| tail.contains(stop)) {
            break;
        }
    }
    episode.finish_at(turn, &used_tokens);
    let is_cut_off = used_tokens.last().is_some_and(|last| last.finish == Some(Finish::Length));
    let log_probs = used_tokens.iter().map(|token| token.log_prob).collect();
    Ok(TokenOutput { token_ids, log_probs, is_cut_off })
}

/// Applies a loop's `sampling_params` to `params`. Also returns its stop strings.
fn read_params(
    given: Map<String, Value>,
    mut params: SamplingParams,
) -> Result<(SamplingParams, Vec<String>), String> {
    if given.get("ignore_eos").is_some_and(|value| *value == true) {
        params.stop_tokens.clear();
    }
    let mut stops: Vec<String> = Vec::new();
    for (name, value) in given.into_iter().filter(|(_, value)| !value.is_null()) {
        let unusable = || format!("ferl cannot sample with {name}={value}; change or remove it");
        let within =
            |low, high| value.as_f64().filter(|x| (low..=high).contains(x)).ok_or_else(unusable);
        match name.as_str() {
            "temperature" => {
                params.temperature = SamplingParams::usable_temperature(within(0.0, 1e6)?)
            }
            "top_p" => params.top_p = within(0.0, 1.0)? as f32,
            "top_k" => params.top_k = Some(within(-1.0, f64::MAX)? as usize).filter(|&k| k > 0),
            "max_tokens" | "max_new_tokens" => {
                params.max_tokens = within(f64::MIN, f64::MAX)? as usize
            }
            "stop_token_ids" => {
                let ids: Vec<u32> =
                    serde_json::from_value(value.clone()).map_err(|_| unusable())?;
                params.stop_tokens.extend(ids);
            }
            "stop" => {
                let list = if value.is_string() { json!([value]) } else { value.clone() };
                stops = serde_json::from_value(list).map_err(|_| unusable())?;
                if stops.iter().any(String::is_empty) {
                    return Err(unusable());
                }
            }
            "repetition_penalty" | "n" => drop(within(1.0, 1.0)?),
            "frequency_penalty" | "presence_penalty" | "min_p" => drop(within(0.0, 0.0)?),
            // The last three shape only the text, which a loop is not given.
            "ignore_eos"
            | "logprobs"
            | "include_stop_str_in_output"
            | "no_stop_trim"
            | "skip_special_tokens" => {}
            _ => return Err(unusable()),
        }
    }
    Ok((params, stops))
}

fn check_ids(agents: &Agents, name: &str, ids: &[u32]) -> Result<(), String> {
    match ids.iter().max() {
        None => Err(format!("{name} is empty; give at least one token")),
        Some(&id) if id as usize >= agents.vocabulary => {
            Err(format!("{name} holds {id}; give ids below {}", agents.vocabulary))
        }
        Some(_) => Ok(()),
    }
}

/// What the loop returns is trained on, with the log-probs that were recorded as it sampled.
fn adopt(agents: &Agents, episode: &Episode, output: &LoopOutput) -> Result<(), Failure> {
    let LoopOutput { prompt_ids, response_ids, response_mask, .. } = output;
    check_ids(agents, "prompt_ids", prompt_ids).map_err(invalid)?;
    check_ids(agents, "response_ids", response_ids).map_err(invalid)?;
    agents.check_first_prompt(prompt_ids)?;
    if response_mask.len() != response_ids.len() {
        let (mask, ids) = (response_mask.len(), response_ids.len());
        return Err(invalid(format!("response_mask has {mask} entries for {ids} response_ids")));
    }
    let length = response_ids.len().min(episode.params.max_tokens);
    let (response, mut trajectory) = (response_ids[..length].to_vec(), episode.trajectory());
    let data = trajectory.recall(prompt_ids, &response, &response_mask[..length]);
    let unsampled = data.rollout_log_probs.iter().filter(|value| value.is_nan()).count();
    let prompt = prompt_ids.as_slice().into();
    trajectory.replace(TokenPath { prompt, response, data, last_turn: 0 });
    trajectory.is_cut_off |= length < response_ids.len();
    drop(trajectory);
    episode.stats().add(Counter::UnsampledToken, unsampled);
    episode.stats().reported_turns = Some(output.num_turns);
    Ok(())
}
