//! Scaling, degenerate batches, and the passes that can be left out.

use ferl_config::LossAggMode;

use super::*;

const EXTRA_TERMS: &str = "actor.entropy_coeff=0.01 actor.use_kl_loss=true actor.kl_loss_coef=0.1";
const REJECTION: &str = r#"algorithm.rollout_correction.rollout_rs=["token_k2"]
    algorithm.rollout_correction.rollout_rs_threshold=[0.1]"#;
const WEIGHTS: &str = "algorithm.rollout_correction.rollout_is=token";

fn assert_any_split_agrees(
    algorithm: &Algorithm,
    batch: &MiniBatch,
    outputs: &[Scores],
    label: &str,
) {
    let whole = update(algorithm, batch, outputs, usize::MAX);
    assert!(whole.is_finite() && whole.has_gradient(), "{label}");
    for size in [1, 2, 4] {
        let split = update(algorithm, batch, outputs, size);
        assert!(is_close(&split.slopes(), &whole.slopes(), 1e-9), "{label}");
        assert!(split.metrics.keys().eq(whole.metrics.keys()), "{label}");
        for (name, &value) in &whole.metrics {
            assert!(is_close(&[split.metrics[name]], &[value], 1e-9), "{label}: {name}");
        }
    }
}

#[test]
fn gradients_and_metrics_do_not_depend_on_the_split() {
    let groups = varied_groups();
    let corrected = format!("{WEIGHTS} {REJECTION}");
    let bypassed = format!("{corrected} algorithm.rollout_correction.bypass_mode=true");
    let normalised =
        format!("{bypassed} algorithm.rollout_correction.rollout_is_batch_normalize=true");
    for loss in LOSSES {
        let variants = ["", "actor.ppo_epochs=2", EXTRA_TERMS, &corrected, &bypassed, &normalised];
        for variant in &variants[..if loss == "dpo" { 3 } else { 6 }] {
            for mode in LossAggMode::ALL {
                let overrides = format!(
                    "actor.policy_loss.loss_mode={loss} actor.loss_agg_mode={mode} {variant}"
                );
                let mut algorithm = algorithm(&overrides);
                let batch = &algorithm.prepare(&groups, 1).unwrap().actor[0];
                assert_any_split_agrees(&algorithm, batch, &outputs(batch, &groups), &overrides);
            }
        }
    }
    for mode in LossAggMode::ALL {
        let mut algorithm =
            algorithm(&format!("algorithm.adv_estimator=gae critic.loss_agg_mode={mode}"));
        let batch = &algorithm.prepare(&groups, 1).unwrap().critic[0];
        assert_any_split_agrees(&algorithm, batch, &outputs(batch, &groups), mode.name());
    }
}

#[test]
fn every_estimator_trains_with_every_loss_with_and_without_kl() {
    let groups = varied_groups();
    for estimator in ESTIMATORS {
        for loss in LOSSES {
            for kl in ["", "actor.use_kl_loss=true algorithm.use_kl_in_reward=true"] {
                let overrides = format!(
                    "algorithm.adv_estimator={estimator} actor.policy_loss.loss_mode={loss} {kl}"
                );
                let update = first_update(&overrides, &groups);
                assert!(update.is_finite() && update.has_gradient(), "{overrides}");
            }
        }
    }
}

#[test]
fn each_aggregation_divides_once_by_the_counts_of_the_mini_batch() {
    // remax makes each advantage -1, so that gpg's token losses are the outputs themselves.
    let groups = [group(&[("1t1", -0.75), ("tt", -0.75), ("1", -0.75)])];
    let outputs =
        [&[2.0, f32::NAN, 4.0][..], &[f32::NAN; 2], &[10.0]].map(|values| scores(values.to_vec()));
    let cases = [
        ("token-mean", 16.0 / 3.0, [1.0 / 3.0; 2]),
        ("token-sum", 16.0, [1.0; 2]),
        ("seq-mean-token-sum", 8.0, [0.5; 2]),
        ("seq-mean-token-mean", 6.5, [0.25, 0.5]),
        ("seq-mean-token-sum-norm data.max_response_length=20", 0.4, [0.025; 2]),
        ("seq-mean-token-sum-norm actor.loss_scale_factor=4", 2.0, [0.125; 2]),
    ];
    for (mode, loss, [first, last]) in cases {
        let mut algorithm = algorithm(&format!(
            "algorithm.adv_estimator=remax actor.policy_loss.loss_mode=gpg actor.loss_agg_mode={mode}"
        ));
        let batch = &algorithm.prepare(&groups, 1).unwrap().actor[0];
        let update = update(&algorithm, batch, &outputs, 1);
        assert_close(&[update.metrics["actor/pg_loss"]], &[loss]);
        assert_close(&update.slopes(), &[first, 0.0, first, 0.0, 0.0, last]);
    }
}

#[test]
fn rejected_tokens_stay_in_the_denominator() {
    let mut groups = [group(&[("1111", -0.75)])];
    let response = &mut groups[0].responses[0];
    response.tokens.rollout_log_probs = response.tokens.old_log_probs.clone();
    response.tokens.rollout_log_probs[1] -= 3.0;
    let overrides =
        format!("algorithm.adv_estimator=remax actor.policy_loss.loss_mode=gpg {REJECTION}");
    assert_eq!(first_update(&overrides, &groups).slopes(), [0.25, 0.0, 0.25, 0.25]);
}

#[test]
fn a_batch_with_no_tokens_is_empty_and_finite() {
    let groups = [group(&[("tt", 1.0), ("t", 0.0), ("", 0.0)])];
    for estimator in ESTIMATORS {
        for loss in LOSSES {
            let correction = if loss == "dpo" { "" } else { WEIGHTS };
            let mut algorithm = algorithm(&format!(
                "algorithm.adv_estimator={estimator} actor.policy_loss.loss_mode={loss} \
                 algorithm.use_kl_in_reward=true {EXTRA_TERMS} {correction}"
            ));
            let Prepared { actor, critic, metrics } = algorithm.prepare(&groups, 1).unwrap();
            assert!(metrics.values().all(|value| value.is_finite()), "{metrics:?}");
            for batch in actor.iter().chain(&critic) {
                let update = update(&algorithm, batch, &outputs(batch, &groups), 1);
                assert!(batch.is_empty() && update.is_finite() && !update.has_gradient());
                assert!(update.metrics.keys().eq(empty_tally(&batch.objective).finish().keys()));
            }
        }
    }
}

#[test]
fn a_single_token_can_be_whitened() {
    for estimator in ESTIMATORS {
        let overrides = format!("algorithm.adv_estimator={estimator}");
        assert!(first_update(&overrides, &[group(&[("1", 1.0)])]).is_finite(), "{estimator}");
    }
}

#[test]
fn weights_that_are_all_zero_leave_finite_metrics() {
    let overrides = format!(
        r#"{WEIGHTS} algorithm.rollout_correction.rollout_is_threshold="50_60"
           algorithm.rollout_correction.rollout_is_batch_normalize=true"#
    );
    let metrics = prepare(&overrides, &varied_groups()).metrics;
    assert_eq!(metrics["rollout_corr/rollout_is_eff_sample_size"], 0.0);
    let update = first_update(&overrides, &varied_groups());
    assert!(update.is_finite() && !update.has_gradient());
}

#[test]
fn leaving_out_inert_rows_changes_no_gradient_or_loss() {
    let groups = varied_groups();
    for loss in LOSSES {
        for variant in
            ["", "actor.ppo_epochs=2", "actor.entropy_coeff=0.1", "actor.use_kl_loss=true"]
        {
            let mut algorithm = algorithm(&format!("actor.policy_loss.loss_mode={loss} {variant}"));
            let batch = &algorithm.prepare(&groups, 1).unwrap().actor[0];
            let outputs = outputs(batch, &groups);
            let targets: Vec<&TokenData> = batch.rows.iter().map(|(_, tokens)| tokens).collect();
            let all =
                loss::differentiate(&batch.objective, &targets, &outputs, &Plugins::default())
                    .unwrap();
            let live = update(&algorithm, batch, &outputs, usize::MAX);
            assert_eq!(live.gradients, all.gradients, "{loss} {variant}");
            if loss == "vanilla" {
                let all = all.tally.finish();
                for name in ["actor/pg_loss", "actor/pg_clipfrac"] {
                    assert_close(&[live.metrics[name]], &[all[name]]);
                }
            }
        }
    }
}

#[test]
fn rows_with_no_advantage_get_a_pass_only_if_some_term_needs_it() {
    let inert = |overrides| {
        let batch = prepare(overrides, &varied_groups()).actor.remove(0);
        (0..batch.rows.len()).filter(|&row| !batch.needs_pass(row)).count()
    };
    assert_eq!(inert(""), 3);
    assert_eq!(inert("actor.policy_loss.loss_mode=dro"), 3);
    assert_eq!(inert("actor.policy_loss.loss_mode=dro actor.ppo_epochs=2"), 1);
    assert_eq!(inert("actor.use_kl_loss=true"), 1);
}

#[test]
fn one_update_a_batch_needs_no_old_log_probs_and_loses_nothing() {
    let groups = varied_groups();
    let mut without_old = groups.clone();
    without_old
        .iter_mut()
        .flat_map(|group| &mut group.responses)
        .for_each(|r| r.tokens.old_log_probs.clear());
    for loss in LOSSES.iter().filter(|&&loss| loss != "bypass_mode" && loss != "dpo") {
        let run = |epochs: usize, given: &[ResponseGroup]| {
            let mut algorithm =
                algorithm(&format!("actor.policy_loss.loss_mode={loss} actor.ppo_epochs={epochs}"));
            let prepared = algorithm.prepare(given, 1).unwrap();
            let unmoved = |(id, _): &(ResponseId, TokenData)| {
                scores(narrow(&find(&groups, *id).tokens.old_log_probs))
            };
            let outputs: Vec<Scores> = prepared.actor[0].rows.iter().map(unmoved).collect();
            update(&algorithm, &prepared.actor[0], &outputs, 2)
        };
        let (once, twice) = (run(1, &without_old), run(2, &groups));
        assert_eq!(once.gradients, twice.gradients, "{loss}");
        assert!(twice.metrics.iter().all(|(name, value)| once.metrics[name] == *value), "{loss}");
    }
}

#[test]
fn the_gap_to_the_sampler_is_measured_even_when_nothing_is_learned() {
    let groups = [group(&[("111", 0.0), ("t", 0.0), ("11", 0.0)])];
    let mut algorithm = algorithm("");
    let batch = &algorithm.prepare(&groups, 1).unwrap().actor[0];
    let inert: Vec<bool> = (0..batch.rows.len()).map(|row| !batch.needs_pass(row)).collect();
    assert_eq!(inert, [true, true, false]);

    let shifted = |response: &Response| {
        scores(
            narrow(&response.tokens.rollout_log_probs)
                .iter()
                .map(|log_prob| log_prob - 0.25)
                .collect(),
        )
    };
    let update =
        update(&algorithm, batch, &Vec::from_iter(groups[0].responses.iter().map(shifted)), 1);
    assert!(!batch.is_empty() && !update.has_gradient());
    assert_close(
        &[update.metrics["rollout_corr/kl"], update.metrics["actor/pg_loss"]],
        &[0.25, 0.0],
    );
}

#[test]
fn geo_mean_averages_over_the_mini_batch_and_drops_a_response_with_a_zero_weight() {
    let mut groups = [group(&[("11", 1.25), ("1111", 2.25)])];
    for response in &mut groups[0].responses {
        response.tokens.rollout_log_probs = response.tokens.old_log_probs.clone();
        response.tokens.values.fill(0.0);
    }
    let overrides = format!(
        r#"algorithm.adv_estimator=remax actor.policy_loss.loss_mode=geo_mean {WEIGHTS}
           algorithm.rollout_correction.rollout_is_threshold="0.5_2.0""#
    );
    assert_close(&first_update(&overrides, &groups).slopes(), &[-0.25; 6]);
    groups[0].responses[1].tokens.rollout_log_probs[0] -= 3.0;
    assert_eq!(first_update(&overrides, &groups).slopes(), [-0.25, -0.25, 0.0, 0.0, 0.0, 0.0]);
}

#[test]
fn clip_cov_drops_its_share_of_the_mini_batch_by_a_keyed_draw() {
    let groups = varied_groups();
    let at_step = |step| {
        let mut algorithm = algorithm(
            "actor.policy_loss.loss_mode=clip_cov actor.policy_loss.clip_cov_ratio=0.1 \
             actor.policy_loss.clip_cov_lb=-9",
        );
        let batch = &algorithm.prepare(&groups, step).unwrap().actor[0];
        update(&algorithm, batch, &outputs(batch, &groups), 1)
    };
    assert_close(&[at_step(1).metrics["actor/pg_clipfrac"]], &[5.0 / 53.0]);
    assert_eq!(at_step(1).gradients, at_step(1).gradients);
    assert_ne!(at_step(1).gradients, at_step(2).gradients);
}

#[test]
fn bypass_mode_weighs_only_the_losses_that_have_no_ratio() {
    let groups = varied_groups();
    let bypass = "algorithm.rollout_correction.bypass_mode=true";
    let cases = [
        ("algorithm.rollout_correction.loss_type=ppo_clip", false),
        ("algorithm.rollout_correction.loss_type=reinforce", true),
        ("actor.policy_loss.loss_mode=cispo", false),
        ("actor.policy_loss.loss_mode=gpg", true),
    ];
    for (loss, weighs) in cases {
        let [plain, weighted] =
            ["", WEIGHTS].map(|keys| first_update(&format!("{bypass} {loss} {keys}"), &groups));
        assert_eq!(plain.gradients != weighted.gradients, weighs, "{loss}");
    }
}

#[test]
fn supervised_learning_is_the_mean_negative_log_prob() {
    let batch = MiniBatch::supervised(vec![vec![false, true, true], vec![false], vec![true, true]]);
    let outputs =
        [&[f32::NAN, -1.0, -2.0][..], &[-9.0], &[-3.0, -6.0]].map(|values| scores(values.to_vec()));
    let update = update(&algorithm(""), &batch, &outputs, 1);
    assert_eq!(batch.rows[2].0, ResponseId { group: 2, index: 0 });
    assert_eq!(update.metrics, [("train/loss".to_owned(), 3.0)].into());
    assert_eq!(update.slopes(), [0.0, -0.25, -0.25, 0.0, -0.25, -0.25]);
}

#[test]
fn outputs_of_the_wrong_length_are_an_error() {
    let batch = MiniBatch::supervised(vec![vec![true, true]]);
    let short = scores(vec![-1.0]);
    assert!(evaluate(&batch.objective, &[&batch.rows[0].1], &[short]).is_err());
}
