//! An environment in Gymnasium's style: each of the model's messages is an action.

use ferl_data::Prompt;
use ferl_plugins::Failure;

use super::content::join;
use super::dialogue::Dialogue;
use super::{Agents, Scoring, bare_reward};
use crate::episode::Episode;
use crate::hosts::HostClient;

pub(super) async fn run(
    agents: &Agents,
    episode: &Episode<'_>,
    prompt: &Prompt,
    client: &HostClient,
) -> Result<Scoring, Failure> {
    let observation = client.reset(&prompt.agent, episode.seed).await?;
    let mut messages = prompt.messages.clone();
    let shows_observation = observation != "" || messages.is_empty();
    // Many templates refuse two of the user's messages in a row.
    let question = messages.pop_if(|message| shows_observation && message["role"] == "user");
    let mut dialogue = Dialogue::new(agents, episode, messages, Default::default());
    if shows_observation {
        let content = match question {
            Some(mut question) => join(question["content"].take(), observation),
            None => observation,
        };
        dialogue.add_message("user", content);
    }

    let (mut total, mut info, mut sampled_tokens) = (0.0, Default::default(), 0);
    while let Some(action) = dialogue.reply().await? {
        let turn = client.step(&action.text).await?;
        sampled_tokens += action.length;
        episode.stats().turn_rewards.push((sampled_tokens - 1, turn.reward));
        (total, info) = (total + turn.reward, turn.info);
        if turn.done || dialogue.is_out_of_turns() {
            break;
        }
        dialogue.add_message("user", turn.content);
    }
    let mut reward = bare_reward(total)?;
    reward.fields.extend(info);
    Ok(Scoring::Given(reward))
}
