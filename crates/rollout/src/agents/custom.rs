//! A user's `AgentLoopBase`, which deals in tokens itself.

use std::mem::take;

use ferl_media::{Lease, is_visual};
use ferl_plugins::Failure;
use ferl_protocol::{Finish, SamplingParams, Token, TokenData};
use serde_json::{Map, Value, json};
use tokio::sync::mpsc::unbounded_channel;

use super::placeholders::{Ending, place_images};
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
    let generate = async |mut request: GenerateRequest| {
        let images = client.media.find_or_add(take(&mut request.images)).await;
        let images = images.map_err(|failure| failure.detail)?;
        let digests = images.iter().map(|image| image.digest.to_string()).collect();
        Ok(TokenOutput { digests, ..generate(agents, episode, request, &images).await? })
    };
    let mut output = client.run_loop(name, offered, generate).await?;
    let images = client.media.find_or_add(take(&mut output.images)).await?;
    adopt(agents, episode, &output, images)?;
    match output.reward_score {
        Some(score) => bare_reward(score).map(Scoring::Given),
        None => Ok(Scoring::Deferred(output.extra_fields)),
    }
}

async fn generate(
    agents: &Agents,
    episode: &Episode<'_>,
    request: GenerateRequest,
    images: &[Lease],
) -> Result<TokenOutput, String> {
    check_ids(agents, "prompt_ids", &request.prompt_ids)?;
    let prompt = with_images(agents, episode, request.prompt_ids, images, Ending::Whole)
        .map_err(|cause| format!("in image_data: {cause}"))?;
    agents.check_images(&prompt)?;
    let (mut params, stops) = read_params(request.sampling_params, episode.params.clone())?;
    let data = &agents.settings.data;
    let context = data.max_prompt_length + data.max_response_length;
    let limit = agents.settings.rollout.multi_turn.max_turn_length.unwrap_or(usize::MAX);
    params.max_tokens = params.max_tokens.min(limit).min(context.saturating_sub(prompt.len()));
    if params.max_tokens == 0 {
        return Ok(TokenOutput { is_cut_off: true, ..TokenOutput::default() });
    }
    if !stops.is_empty() {
        return generate_until(agents, episode, &prompt, params, &stops).await;
    }
    let completion = episode.sample(prompt.into(), params).await;
    let is_cut_off = completion.finish == Finish::Length;
    let (token_ids, log_probs) = (completion.tokens, completion.log_probs);
    Ok(TokenOutput { token_ids, log_probs, is_cut_off, digests: Vec::new() })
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
    Ok(TokenOutput { token_ids, log_probs, is_cut_off, digests: Vec::new() })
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

fn with_images(
    agents: &Agents,
    episode: &Episode,
    ids: Vec<u32>,
    images: &[Lease],
    ending: Ending,
) -> Result<Vec<u32>, String> {
    let of_images = images.first().map(|image| image.layout.placeholder);
    match of_images.or(agents.hosts.catalogue().image_placeholder) {
        Some(placeholder) => place_images(ids, placeholder, images, &episode.trajectory(), ending),
        None => Ok(ids),
    }
}

/// What the loop returns is trained on, with the log-probs that were recorded as it sampled.
fn adopt(
    agents: &Agents,
    episode: &Episode,
    output: &LoopOutput,
    images: Vec<Lease>,
) -> Result<(), Failure> {
    let LoopOutput { prompt_ids, response_ids, response_mask, .. } = output;
    check_ids(agents, "prompt_ids", prompt_ids).map_err(invalid)?;
    check_ids(agents, "response_ids", response_ids).map_err(invalid)?;
    if response_mask.len() != response_ids.len() {
        let (mask, ids) = (response_mask.len(), response_ids.len());
        return Err(invalid(format!("response_mask has {mask} entries for {ids} response_ids")));
    }
    let length = response_ids.len().min(episode.params.max_tokens);
    let plain = [prompt_ids, &response_ids[..length]].concat();
    let in_output = |cause: String| invalid(format!("in multi_modal_data: {cause}"));
    let whole =
        with_images(agents, episode, plain, &images, Ending::MayBeCut).map_err(in_output)?;
    let (prompt, response) = (whole.split_at_checked(prompt_ids.len()))
        .ok_or_else(|| invalid("prompt_ids has only a part of an image; give all of its ids"))?;
    agents.check_first_prompt(prompt)?;
    agents.check_images(&whole).map_err(invalid)?;
    if response_mask[response.len()..length].contains(&true) {
        return Err(in_output(
            "an image has too few placeholders, and the model's tokens follow them; give each \
             image at the size that gave its ids"
                .into(),
        ));
    }
    if response.iter().zip(response_mask).any(|(&id, &is_own)| is_own && is_visual(id)) {
        return Err(invalid(
            "response_mask is 1 on an image; give 0 to all but the model's tokens",
        ));
    }
    let (length, mut trajectory) = (response.len(), episode.trajectory());
    let mut data = trajectory.recall(prompt, response, &response_mask[..length]);
    let unsampled = data.rollout_log_probs.iter().filter(|value| value.is_nan()).count();
    if unsampled > 0 && agents.settings.asynchrony().max_staleness > 0 {
        mask_unsampled(&mut data)?;
    }
    let (prompt, response) = (prompt.into(), response.into());
    trajectory.lease(images);
    trajectory.replace(TokenPath { prompt, response, data, last_turn: 0 });
    trajectory.is_cut_off |= length < response_ids.len();
    drop(trajectory);
    episode.stats().add(Counter::UnsampledToken, unsampled);
    episode.stats().reported_turns = Some(output.num_turns);
    Ok(())
}

/// Leaves the tokens without a log-prob out of the loss. They may come of older weights, and no
/// importance weight could correct for that.
fn mask_unsampled(data: &mut TokenData) -> Result<(), Failure> {
    for (log_prob, is_own) in data.rollout_log_probs.iter_mut().zip(&mut data.mask) {
        if log_prob.is_nan() {
            (*log_prob, *is_own) = (0.0, false);
        }
    }
    if data.mask.contains(&true) {
        return Ok(());
    }
    Err(invalid(
        "asynchronous training needs the sampler's log-probs, and no token in response_mask was \
         sampled after the ids before it; return the ids that `generate` took and gave, as they are",
    ))
}
