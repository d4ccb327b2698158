//! From the scored groups of a step to its mini-batches.

use std::collections::BTreeMap;
use std::iter::zip;

use ferl_base::{Error, Purpose, Result, Stream};
use ferl_protocol::{ActorLoss, Loss, OldPolicy, Role, Tally, TokenData};

use crate::advantage::{Estimate, of_trained_tokens, resample};
use crate::correction::Comparison;
use crate::loss::actor::correction;
use crate::loss::dpo::pairs;
use crate::row::{self, Row};
use crate::statistics::{count_unmasked, variance};
use crate::turns::Targets;
use crate::{Algorithm, MiniBatch, ResponseGroup, variance_filter};

#[derive(Debug, Clone)]
pub struct Prepared {
    /// A mini-batch for each optimiser step, in order, over all epochs.
    pub actor: Vec<MiniBatch>,
    pub critic: Vec<MiniBatch>,
    pub metrics: BTreeMap<String, f64>,
}

impl Algorithm {
    /// `groups` come in the order of their prompts. `step` counts from 1, and keys the random streams.
    pub fn prepare(&mut self, groups: &[ResponseGroup], step: u64) -> Result<Prepared> {
        let field_names = self.estimator.as_ref().map_or(&[][..], |found| &found.field_names);
        let mut rows = Row::read(groups, self.needs(), field_names)?;
        let mut tally = Tally::default();
        self.loss.fresh_version = self.loss.fresh_version.map(|_| step - 1);
        if self.loss.old_policy == OldPolicy::Sampler {
            for Row { tokens, .. } in &mut rows {
                tokens.old_log_probs = tokens.rollout_log_probs.clone();
            }
        }
        if let Some(penalty) = &mut self.penalty {
            penalty.apply(&mut rows, &mut tally);
        }
        if self.loss.old_policy == OldPolicy::Recomputed {
            self.correct(&mut rows, &mut tally);
        }
        row::credit_masked_rewards(&mut rows);
        tally.add_range("critic/score", &Vec::from_iter(rows.iter().map(|row| row.score)));
        tally.add_range("critic/rewards", &Vec::from_iter(rows.iter().map(|row| row.reward)));

        let (actor, critic) = match &self.estimator {
            Some(estimator) => {
                let Estimate { advantages, returns } = estimator.estimate(&rows)?;
                for (Row { tokens, .. }, columns) in rows.iter_mut().zip(zip(advantages, returns)) {
                    (tokens.advantages, tokens.returns) = columns;
                }
                self.report(&rows, estimator.targets, &mut tally);
                if let Some(filter) = &self.filter {
                    variance_filter::apply(filter, &mut rows, &mut tally);
                }
                let groups = self.members(&rows, step);
                (
                    self.actor_batches(&rows, &groups, step)?,
                    self.critic_batches(&rows, estimator.targets, &groups, step),
                )
            }
            None => (vec![self.preference_batch(&rows)], Vec::new()),
        };
        Ok(Prepared { actor, critic, metrics: tally.finish() })
    }

    /// Applies the rollout correction to the recomputed old log-probs.
    fn correct(&self, rows: &mut [Row], tally: &mut Tally) {
        let comparisons =
            rows.iter().map(|Row { tokens, .. }| Comparison::new(tokens, &tokens.old_log_probs));
        let corrected = correction(&self.loss).apply(
            &Vec::from_iter(comparisons),
            self.loss.fresh_version,
            tally,
        );
        let mut weights = corrected.weights.into_iter().flatten();
        for (Row { tokens, .. }, mask) in rows.iter_mut().zip(corrected.masks) {
            tokens.mask = mask;
            tokens.rollout_is_weights = weights.next().unwrap_or_default();
        }
    }

    fn report(&self, rows: &[Row], targets: Targets, tally: &mut Tally) {
        let advantages = of_trained_tokens(rows.iter().map(|row| &row.tokens.advantages), rows);
        tally.add_range("critic/advantages", &advantages);
        let rows = Vec::from_iter(rows.iter().map(|row| for_critic(row, targets)));
        let column = |pick: fn(&TokenData) -> &Vec<f64>| {
            of_trained_tokens(rows.iter().map(|row| pick(&row.tokens)), &rows)
        };
        let returns = column(|tokens| &tokens.returns);
        tally.add_range("critic/returns", &returns);
        if self.needs().pass_of(Role::Critic) {
            let values = column(|tokens| &tokens.values);
            let errors: Vec<f64> = returns.iter().zip(&values).map(|(g, v)| g - v).collect();
            tally.add_range("critic/values", &values);
            let unexplained = variance(&errors) / (variance(&returns) + 1e-5);
            tally.set("critic/vf_explained_var", 1.0 - unexplained);
        }
    }

    /// The positions in `rows` that each group trains on: its own, or as many resampled ones.
    fn members(&self, rows: &[Row], step: u64) -> Vec<Vec<usize>> {
        let mut positions = match &self.resampling {
            Some(settings) => {
                let scores: Vec<f64> = rows.iter().map(|row| row.score).collect();
                let stream = Stream::new(self.actor.seed, Purpose::Resampling).child(step);
                resample(&scores, settings, stream).into_iter()
            }
            None => Vec::from_iter(0..rows.len()).into_iter(),
        };
        row::groups(rows).map(|group| positions.by_ref().take(group.len()).collect()).collect()
    }

    fn actor_batches(
        &self,
        rows: &[Row],
        groups: &[Vec<usize>],
        step: u64,
    ) -> Result<Vec<MiniBatch>> {
        let cuts = self.actor.cut(groups, step);
        if cuts.len() > 1 && self.loss.old_policy == OldPolicy::Current {
            let cause = format!("{} groups are more than `data.train_batch_size`", groups.len());
            return Err(Error::internal("the batch", cause));
        }
        let mini_batch = |(number, cut): (u64, Vec<usize>)| {
            let stream = self.loss.stream.child(step).child(number);
            let loss = Loss::Actor(Box::new(ActorLoss { stream, ..self.loss.clone() }));
            let mut batch =
                self.actor.mini_batch(loss, cut.into_iter().map(|i| for_actor(&rows[i])));
            if self.loss.old_policy != OldPolicy::Recomputed {
                batch.ensure_one_pass();
            }
            batch
        };
        Ok((0..).zip(cuts).map(mini_batch).collect())
    }

    fn preference_batch(&self, rows: &[Row]) -> MiniBatch {
        let paired = row::groups(rows).flat_map(pairs).flatten();
        let loss = Loss::Actor(Box::new(self.loss.clone()));
        self.actor.mini_batch(loss, paired.map(for_actor))
    }

    fn critic_batches(
        &self,
        rows: &[Row],
        targets: Targets,
        groups: &[Vec<usize>],
        step: u64,
    ) -> Vec<MiniBatch> {
        if !self.needs().pass_of(Role::Critic) {
            return Vec::new();
        }
        let rows = Vec::from_iter(rows.iter().map(|row| for_critic(row, targets)));
        let mini_batch = |cut: Vec<usize>| {
            let loss = Loss::Value { clip_range: self.value_clip_range };
            self.critic
                .mini_batch(loss, cut.into_iter().map(|i| (&rows[i], rows[i].tokens.clone())))
        };
        self.critic.cut(groups, step).into_iter().map(mini_batch).collect()
    }
}

/// The actor's workers get every column but those that only estimators and the critic read.
fn for_actor(row: &Row) -> (&Row, TokenData) {
    let mut tokens = row.tokens.clone();
    (tokens.positions, tokens.sum_pi_squared, tokens.rewards) = Default::default();
    (tokens.turn_ends, tokens.values, tokens.returns) = Default::default();
    (row, tokens)
}

/// The row as the critic learns it. Tokens without a target do not count in its denominators.
fn for_critic(row: &Row, targets: Targets) -> Row {
    let (values, returns) = (row.tokens.values.clone(), row.tokens.returns.clone());
    let mask = targets.mask(row);
    let sampled = if targets == Targets::EveryToken { row.sampled } else { count_unmasked(&mask) };
    let tokens = TokenData { mask, values, returns, ..TokenData::default() };
    Row { id: row.id, tokens, sampled, ..Row::default() }
}
