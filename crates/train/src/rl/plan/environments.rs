//! Checks the rows that name one of VAGEN's environments.

use std::collections::HashMap;

use ferl_base::{Error, Problems, count};
use ferl_config::{GYM_AGENT, MultiTurnSettings};
use ferl_data::{EnvironmentRows, PromptSet, Row};
use ferl_rollout::Agents;

/// Rows may each have a config of their own, and a simulator may be slow to start.
const CONFIGS_TRIED: usize = 4;

/// Resets each environment, with its first few configs.
pub(super) fn try_each<'a>(
    agents: &Agents,
    sets: impl Iterator<Item = &'a PromptSet>,
    problems: &mut Problems,
) {
    let mut tried: HashMap<&str, Vec<&str>> = HashMap::new();
    for ((name, config), rows) in sets.flat_map(|set| &set.summary().environments) {
        let configs = tried.entry(name).or_default();
        if configs.len() == CONFIGS_TRIED || configs.contains(&config.as_str()) {
            continue;
        }
        configs.push(config);
        if let Err(failure) = agents.try_reset(GYM_AGENT, rows.first_row.clone()) {
            let cause = format!("the environment `{name}` does not start:\n{failure}");
            let remedy = "correct the row's name or config, or the environment";
            problems.add(Error::new(&rows.first_location, cause, remedy));
        }
    }
}

/// A warning, if validation would play games that training plays too.
pub(super) fn shared_seeds(training: &PromptSet, validation: &PromptSet) -> Option<String> {
    let shared = |(kind, EnvironmentRows { seeds, .. }): (_, &EnvironmentRows)| {
        Some(training.summary().environments.get(kind)?.seeds.intersection(seeds).count())
    };
    let total: usize = validation.summary().environments.iter().filter_map(shared).sum();
    (total > 0).then(|| {
        format!(
            "training has {} of the validation data too, with the same environment and config, \
             so the scores are not held out; give the two other seeds",
            count(total, "seed")
        )
    })
}

/// The limit on an episode's turns in the settings, or else the highest in each config's first row.
pub(super) fn most_turns(limits: &MultiTurnSettings, prompts: Option<&PromptSet>) -> usize {
    /// What `gym_agent` gives a row with no limit.
    const DEFAULT: usize = 5;
    let set = |limit: Option<usize>| limit.filter(|&turns| turns > 0);
    let of_row = |row: &Row| Some(row.get("max_turns")?.as_u64()? as usize);
    let configs = prompts.iter().flat_map(|prompts| prompts.summary().environments.values());
    (set(limits.max_assistant_turns))
        .or(set(limits.max_user_turns).map(|turns| turns.saturating_add(1)))
        .or(configs.map(|rows| of_row(&rows.first_row).unwrap_or(DEFAULT)).max())
        .unwrap_or(DEFAULT)
}
