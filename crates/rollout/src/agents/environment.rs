//! An environment in Gymnasium's style: each of the model's messages is an action.

use ferl_data::Prompt;
use ferl_plugins::Failure;
use serde_json::{Value, json};

use super::content::join;
use super::dialogue::{Dialogue, Opening};
use super::{Agents, Scoring, bare_reward};
use crate::episode::Episode;
use crate::hosts::{HostClient, ResetResult};

pub(super) async fn run(
    agents: &Agents,
    episode: &Episode<'_>,
    prompt: &Prompt,
    client: &HostClient,
) -> Result<Scoring, Failure> {
    let ResetResult { content, system_prompt, max_turn_length, is_vagen } =
        client.reset(&prompt.agent, episode.seed).await?;
    let open = |observation| opening(prompt, &system_prompt, observation);
    let mut dialogue = Dialogue::new(agents, episode, open(content), Default::default());
    dialogue.max_turn_length = max_turn_length;
    dialogue.limits_each_turn = !agents.settings.trainer.concat_multi_turn;

    let (mut info, mut sampled_tokens) = (Default::default(), 0);
    while let Some(mut action) = dialogue.reply().await? {
        // VAGEN's formats find a turn's moves only after a whole pair of tags.
        if is_vagen && action.lacks_think_tag && !action.text.trim_start().starts_with("<think>") {
            action.text.insert_str(0, "<think>");
        }
        let turn = client.step(&action.text).await?;
        sampled_tokens += action.length;
        episode.stats().turn_rewards.push((sampled_tokens - 1, turn.reward));
        info = turn.info;
        if turn.done || dialogue.is_out_of_turns() {
            break;
        }
        dialogue.add_message("user", turn.content);
        if agents.settings.window_size().is_some_and(|window| dialogue.turns() > window) {
            dialogue.forget_first_turn(open)?;
        }
    }
    if is_vagen {
        let reward = client.final_reward().await?;
        episode.stats().turn_rewards.last_mut().into_iter().for_each(|(_, last)| *last += reward);
    }
    let total = episode.stats().turn_rewards.iter().fold(0.0, |total, (_, reward)| total + reward);
    let mut reward = bare_reward(total)?;
    reward.fields.extend(info);
    Ok(Scoring::Given(reward))
}

/// The row's messages, between the environment's system prompt and an observation. Many templates
/// refuse two messages of one role in a row, so those are joined.
fn opening(prompt: &Prompt, system_prompt: &Value, observation: Value) -> Opening {
    let mut messages = prompt.messages.clone();
    let mut from_dataset = messages.len();
    if observation != "" || messages.is_empty() {
        let content = match messages.pop_if(|message| message["role"] == "user") {
            Some(mut question) => join(question["content"].take(), observation),
            None => observation,
        };
        from_dataset = messages.len();
        messages.push(json!({"role": "user", "content": content}));
    }
    if system_prompt != "" {
        let content = match messages[0]["role"] == "system" {
            true => join(system_prompt.clone(), messages.remove(0)["content"].take()),
            false => system_prompt.clone(),
        };
        messages.insert(0, json!({"role": "system", "content": content}));
        from_dataset = 0;
    }
    Opening { messages, from_dataset }
}
