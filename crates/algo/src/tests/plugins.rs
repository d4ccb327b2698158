use std::sync::Arc;

use ferl_base::Result;

use super::*;

/// remax with a baseline of 0 on whole responses, after `spoil` has had its way.
struct RawReward {
    spoil: fn(&mut Matrix),
}

impl CustomEstimator for RawReward {
    fn estimate(&self, inputs: &EstimatorInputs) -> Result<EstimatorOutputs> {
        assert_eq!(inputs.index, [0, 0, 0, 0, 1, 1, 2, 2, 2]);
        let rewards = &inputs.token_level_rewards;
        let rows = rewards.values.chunks(rewards.columns);
        let values = rows.flat_map(|row| vec![row.iter().sum(); row.len()]).collect();
        let returns = Matrix { values, ..rewards.clone() };
        let mut advantages = returns.clone();
        (self.spoil)(&mut advantages);
        Ok(EstimatorOutputs { advantages, returns })
    }
}

/// gpg with importance weights, averaged over tokens.
struct Reinforce {
    spoil: fn(&mut LossOutputs),
}

impl CustomLoss for Reinforce {
    fn evaluate(&self, inputs: &LossInputs) -> Result<LossOutputs> {
        let log_prob = &inputs.columns["log_prob"];
        let slope = |i: usize| {
            let weight =
                inputs.columns.get("rollout_is_weights").map_or(1.0, |weights| weights.values[i]);
            let share = inputs.response_mask.values[i] / inputs.aggregation.tokens as f64;
            -inputs.columns["advantages"].values[i] * weight * share
        };
        let values: Vec<f64> = (0..log_prob.values.len()).map(slope).collect();
        let mut outputs = LossOutputs {
            loss: values.iter().zip(&log_prob.values).map(|(slope, x)| slope * x).sum(),
            gradient: Matrix { values, ..log_prob.clone() },
            metrics: [("actor/mine".into(), -3.0), ("actor/undefined".into(), f64::NAN)].into(),
        };
        (self.spoil)(&mut outputs);
        Ok(outputs)
    }
}

fn with_plugins(
    overrides: &str,
    estimator: fn(&mut Matrix),
    loss: fn(&mut LossOutputs),
) -> Algorithm {
    let mut plugins = Plugins::default();
    plugins.estimators.insert("raw".into(), Arc::new(RawReward { spoil: estimator }));
    plugins.losses.insert("mine".into(), Arc::new(Reinforce { spoil: loss }));
    let overrides =
        format!("algorithm.adv_estimator=raw actor.policy_loss.loss_mode=mine {overrides}");
    Algorithm::new(&settings(&overrides), &plugins).unwrap()
}

#[test]
fn plug_ins_match_the_built_in_algorithm_that_they_restate() {
    let mut groups = varied_groups();
    groups.iter_mut().for_each(|group| group.greedy_score = Some(0.0));
    let terms = "actor.entropy_coeff=0.01 actor.use_kl_loss=true algorithm.rollout_correction.rollout_is=token";
    let built_in = first_update(
        &format!("algorithm.adv_estimator=remax actor.policy_loss.loss_mode=gpg {terms}"),
        &groups,
    );

    // What a plug-in leaves at a masked position does not matter.
    let mut algorithm =
        with_plugins(terms, |m| m.values[1] = f64::NAN, |o| o.gradient.values[1] = f64::NAN);
    let batch = &algorithm.prepare(&groups, 1).unwrap().actor[0];
    let mut custom = update(&algorithm, batch, &outputs(batch, &groups), 2);
    assert_close(&custom.slopes(), &built_in.slopes());
    assert_eq!(custom.metrics.remove("actor/mine"), Some(-3.0));
    assert!(custom.metrics.keys().eq(built_in.metrics.keys()));
    assert_close(
        &Vec::from_iter(custom.metrics.into_values()),
        &Vec::from_iter(built_in.metrics.into_values()),
    );
    assert_eq!(empty_tally(&batch.objective).finish()["actor/pg_loss"], 0.0);
}

#[test]
fn a_plug_in_is_weighted_once_for_stale_tokens_whether_or_not_it_reads_its_weights() {
    /// The same loss, written with no thought of importance weights.
    struct Unweighted(Reinforce);

    impl CustomLoss for Unweighted {
        fn evaluate(&self, inputs: &LossInputs) -> Result<LossOutputs> {
            let mut inputs = inputs.clone();
            inputs.columns.remove("rollout_is_weights");
            self.0.evaluate(&inputs)
        }
    }

    let (groups, loss) = (varied_groups(), || Reinforce { spoil: |_| () });
    let mut plugins = Plugins::default();
    plugins.losses.insert("reads".into(), Arc::new(loss()));
    plugins.losses.insert("ignores".into(), Arc::new(Unweighted(loss())));
    for keys in ["", "actor.ppo_epochs=2", "algorithm.rollout_correction.rollout_is=sequence"] {
        let [built_in, reads, ignores] = ["gpg", "reads", "ignores"].map(|name| {
            let keys = format!("hybrid_engine=false actor.policy_loss.loss_mode={name} {keys}");
            let mut algorithm = Algorithm::new(&settings(&keys), &plugins).unwrap();
            let batch = &algorithm.prepare(&groups, 1).unwrap().actor[0];
            update(&algorithm, batch, &outputs(batch, &groups), 2).slopes()
        });
        assert_close(&reads, &built_in);
        assert_close(&ignores, &built_in);
    }
}

#[test]
fn bad_results_name_the_plug_in_and_the_fault() {
    let error = |estimator, loss| {
        let groups = varied_groups();
        let mut algorithm = with_plugins("", estimator, loss);
        let result = algorithm.prepare(&groups, 1).and_then(|mut prepared| {
            let outputs = outputs(&prepared.actor[0], &groups);
            algorithm.linearise(prepared.actor.remove(0), &outputs)
        });
        let problem = result.unwrap_err().problems()[0].clone();
        format!("{} {}", problem.subject, problem.cause)
    };
    assert_eq!(
        error(|m| *m = Matrix { rows: 9, columns: 1, values: vec![0.0; 9] }, |_| ()),
        "the advantage estimator `raw` gave advantages of shape [9, 1], but `response_mask` has shape [9, 32]"
    );
    assert_eq!(
        error(|m| m.values[33] = f64::INFINITY, |_| ()),
        "the advantage estimator `raw` gave inf in advantages at [1, 1]"
    );
    assert_eq!(error(|_| (), |o| o.loss = f64::NAN), "the policy loss `mine` gave a loss of NaN");
    assert_eq!(
        error(|_| (), |o| o.gradient.values[0] = f64::NAN),
        "the policy loss `mine` gave NaN in a gradient at [0, 0]"
    );
}
