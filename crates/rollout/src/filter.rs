//! Dynamic sampling: a group whose responses all do equally well teaches nothing.

use ferl_base::{Error, Result};
use ferl_config::Settings;
use ferl_reward::Reward;

use crate::group::EpisodeGroup;

const KEY: &str = "algorithm.filter_groups.metric";

#[derive(Clone)]
pub struct Filter {
    /// The reward's field that is compared, or `None` for the score itself.
    field: Option<String>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Dropped {
    /// Every response has the same value, above 0.
    AllRight,
    AllWrong,
    /// Every response is left out.
    Unscored,
}

impl Filter {
    pub fn new(settings: &Settings) -> Result<Option<Self>> {
        let filter = &settings.algorithm.filter_groups;
        if filter.enable
            && filter.metric == "seq_final_reward"
            && settings.algorithm.use_kl_in_reward
        {
            return Err(Error::new(
                KEY,
                "after the KL penalty no two rewards are equal, so `seq_final_reward` would keep every group",
                "use seq_reward, the score before the penalty",
            ));
        }
        Ok(filter.enable.then(|| Self { field: filter.field().map(str::to_owned) }))
    }

    /// `None` keeps the group. As in verl, a group of one is kept.
    pub(crate) fn drop_reason(&self, group: &EpisodeGroup) -> Result<Option<Dropped>> {
        let values = group
            .scored()
            .map(|(sample, reward)| match self.value(reward, group) {
                // A penalty has only the fields that the others in its group have.
                Err(_) if sample.penalty.is_some() => Ok(0.0),
                value => value,
            })
            .collect::<Result<Vec<_>>>()?;
        Ok(match values.first() {
            None => Some(Dropped::Unscored),
            Some(_) if group.samples.len() == 1 || !is_constant(&values) => None,
            Some(&value) if value > 0.0 => Some(Dropped::AllRight),
            Some(_) => Some(Dropped::AllWrong),
        })
    }

    fn value(&self, reward: &Reward, group: &EpisodeGroup) -> Result<f64> {
        let Some(field) = &self.field else {
            return Ok(reward.value);
        };
        let number = |field: &str| reward.numbers().find(|(name, _)| *name == field);
        // A function that returns a bare number has it recorded as `acc` alone.
        let found = number(field).or_else(|| number("acc").filter(|_| field == "score"));
        // Likewise the score of any other reward that has no `acc` stands in for it.
        let score = || number("score").map_or(reward.value, |(_, score)| score);
        found.map(|(_, value)| value).or_else(|| (field == "acc").then(score)).ok_or_else(|| {
            let names: Vec<_> =
                ["reward"].into_iter().chain(reward.numbers().map(|(name, _)| name)).collect();
            Error::new(
                KEY,
                format!(
                    "the reward for {} has no number called `{field}`",
                    group.input.prompt.location
                ),
                format!("return that field, or set the key to one of: {}", names.join(", ")),
            )
        })
    }
}

/// Whether all values are exactly equal, so that a group has nothing to compare.
pub fn is_constant(values: &[f64]) -> bool {
    values.windows(2).all(|pair| pair[0] == pair[1])
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_exactly_equal_values_are_constant() {
        for value in [0.1, 0.7, 0.95, 6.3, -1e9 / 7.0] {
            assert!((1..20).all(|size| is_constant(&vec![value; size])));
        }
        assert!(!is_constant(&[0.1, 0.1, 0.1f64.next_up()]));
    }
}
