//! Checks the rows that name one of VAGEN's environments.

use std::collections::HashMap;

use ferl_base::{Error, Problems, count};
use ferl_config::GYM_AGENT;
use ferl_data::{EnvironmentRows, PromptSet};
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
