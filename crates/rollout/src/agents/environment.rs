//! An environment in Gymnasium's style: each of the model's messages is an action.

use ferl_agent::Remote;
use ferl_data::Prompt;
use ferl_reward::Failure;

use super::dialogue::Dialogue;
use super::{Agents, Verdict, bare_reward};
use crate::episode::Episode;

pub(super) async fn play(
    agents: &Agents,
    episode: &Episode<'_>,
    prompt: &Prompt,
    remote: &Remote,
) -> Result<Verdict, Failure> {
    let observation = remote.reset(&prompt.agent, episode.seed).await?;
    let mut messages = prompt.messages.clone();
    let shows_observation = !observation.is_empty() || messages.is_empty();
    // Many templates refuse two of the user's messages in a row.
    let question = messages.pop_if(|message| shows_observation && message["role"] == "user");
    let mut dialogue = Dialogue::new(agents, episode, messages, Vec::new());
    if shows_observation {
        let question = question.as_ref().and_then(|message| message["content"].as_str());
        let parts = Vec::from_iter(question.into_iter().chain([observation.as_str()]));
        dialogue.say("user", &parts.join("\n\n"));
    }

    let (mut total, mut info, mut own_tokens) = (0.0, Default::default(), 0);
    while let Some(action) = dialogue.reply().await? {
        let turn = remote.step(&action.text).await?;
        own_tokens += action.length;
        episode.conduct().turn_rewards.push((own_tokens - 1, turn.reward));
        (total, info) = (total + turn.reward, turn.info);
        if turn.done || dialogue.is_out_of_turns() {
            break;
        }
        dialogue.say("user", &turn.text);
    }
    let mut reward = bare_reward(total)?;
    reward.fields.extend(info);
    Ok(Verdict::Given(reward))
}
