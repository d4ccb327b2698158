use serde_json::json;

use super::*;

/// The alerts of a run whose metrics `names` all follow `curve`.
fn raised(settings: Value, names: &[&str], curve: &[f64]) -> Vec<Alert> {
    let mut alerts = Alerts::new(&settings);
    let lines = (1..).zip(curve).flat_map(|(step, &value)| {
        alerts.observe(step, &names.iter().map(|&name| (name.into(), value)).collect())
    });
    lines.collect()
}

fn steps(settings: Value, name: &str, curve: &[f64]) -> Vec<u64> {
    raised(settings, &[name], curve).iter().map(|alert| alert.step).collect()
}

#[test]
fn an_alert_is_raised_at_its_onset_and_again_only_after_a_long_pause() {
    let (bad, good) = (|steps| vec![0.3; steps], |steps| vec![0.0; steps]);
    let curve = [bad(100), good(20), bad(10), good(60), bad(5)].concat();
    assert_eq!(steps(Value::Null, "reward/unscored_ratio", &curve), [3, 193]);
}

#[test]
fn a_large_batch_shows_equal_rewards_sooner() {
    for (batch, step) in [(1024, 1), (32, 2), (4, 8)] {
        let settings = json!({"data": {"train_batch_size": batch}});
        let found = raised(settings, &["critic/score/max", "critic/score/min"], &[0.0; 20]);
        assert_eq!(Vec::from_iter(found.iter().map(|alert| alert.step)), [step]);
    }
}

#[test]
fn a_batch_of_one_response_may_vary_from_step_to_step() {
    let curve = [0.0, 1.0].repeat(10);
    assert_eq!(raised(Value::Null, &["critic/score/max", "critic/score/min"], &curve), []);
}

#[test]
fn constant_groups_raise_no_alert_with_an_estimator_that_compares_them() {
    for (estimator, expected) in [("grpo", 1), ("gae", 0)] {
        let settings = json!({"algorithm": {"adv_estimator": estimator}});
        let names = ["critic/score/max", "reward/constant_groups_ratio"];
        assert_eq!(raised(settings, &names, &[1.0; 9]).len(), expected);
    }
}

#[test]
fn cut_off_responses_raise_no_alert_while_they_get_fewer_or_if_they_are_meant() {
    const NAME: &str = "response_length/clip_ratio";
    assert_eq!(steps(Value::Null, NAME, &[0.75, 0.8].repeat(9)), [10]);
    assert_eq!(steps(Value::Null, NAME, &[1.0; 9]), [4]);
    assert!(steps(Value::Null, NAME, &[[0.9; 5], [0.7; 5], [0.55; 5]].concat()).is_empty());
    assert!(steps(json!({"rollout": {"ignore_eos": true}}), NAME, &[1.0; 9]).is_empty());
}

#[test]
fn entropy_that_was_always_low_has_not_collapsed() {
    assert!(steps(Value::Null, "actor/entropy", &[0.01; 20]).is_empty());
    let curve = [vec![1.0], vec![0.3; 30], vec![0.01; 9]].concat();
    assert_eq!(steps(Value::Null, "actor/entropy", &curve), [36]);
}

#[test]
fn each_jump_names_its_own_key() {
    for (name, key) in [
        ("actor/kl_loss", "actor.kl_loss_coef"),
        ("actor/reward_kl_penalty", "algorithm.kl_ctrl.kl_coef"),
        ("actor/ppo_kl", "actor.ppo_epochs"),
        ("actor/grad_norm", "actor.optim.lr"),
        ("critic/grad_norm", "critic.optim.lr"),
        ("train/grad_norm", " optim.lr"),
    ] {
        let found = raised(Value::Null, &[name], &[0.02, 0.01, 0.03, f64::NAN, 0.02, 0.01, 0.5]);
        assert!(matches!(&found[..], [one] if one.step == 7 && one.advice.contains(key)), "{name}");
    }
}

#[test]
fn a_divergence_that_grows_from_zero_is_no_jump() {
    for power in [2, 4] {
        let curve = Vec::from_iter((0..200).map(|step| 1e-6 * f64::from(step).powi(power)));
        assert!(steps(Value::Null, "actor/kl_loss", &curve).is_empty());
    }
}

#[test]
fn a_gradient_after_steps_without_any_is_no_jump() {
    let curve = [vec![1.0; 3], vec![0.0; 7], vec![2.0]].concat();
    assert!(steps(Value::Null, "actor/grad_norm", &curve).is_empty());
}

#[test]
fn the_gap_of_bf16_or_of_bypass_modes_own_updates_is_no_disagreement() {
    const NAME: &str = "rollout_corr/k3_kl";
    assert_eq!(steps(Value::Null, NAME, &[5e-5, 2e-3, 0.05, 1e-4, 0.05, 0.05]), [6]);
    let bypass = |epochs| json!({"actor": {"ppo_epochs": epochs, "policy_loss": {"loss_mode": "bypass_mode"}}});
    assert_eq!(steps(bypass(1), NAME, &[0.05; 3]), [2]);
    assert!(steps(bypass(2), NAME, &[0.05; 3]).is_empty());
}

/// The alerts of a run with staleness. Each step has its gap, and that of its fresh tokens if any.
fn raised_when_stale(settings: Value, gaps: &[(f64, Option<f64>)]) -> Vec<(u64, &'static str)> {
    let mut alerts = Alerts::new(&settings);
    let lines = (1..).zip(gaps).flat_map(|(step, &(all, fresh))| {
        let mut metrics = Metrics::new();
        let of_all = ["rollout_corr/k3_kl", "rollout_corr/kl", "actor/ppo_kl"];
        metrics.extend(of_all.map(|name| (name.into(), all)));
        metrics.extend(fresh.map(|gap| ("rollout_corr/fresh_k3_kl".into(), gap)));
        metrics.insert("rollout_corr/fresh_token_ratio".into(), fresh.map_or(0.0, |_| 0.5));
        alerts.observe(step, &metrics)
    });
    lines.map(|alert| (alert.step, alert.metric)).collect()
}

#[test]
fn stale_tokens_are_no_disagreement_but_hide_none() {
    let raised = |gaps: &[_]| raised_when_stale(Value::Null, gaps);
    let (stale, mixed, faulty) = ((0.1, None), (0.1, Some(1e-5)), (0.1, Some(0.1)));
    assert_eq!(raised(&[mixed, stale, stale, mixed, mixed, faulty, mixed]), []);
    assert_eq!(raised(&[mixed, faulty, faulty]), [(3, "rollout_corr/k3_kl")]);
    // One step off, only the first step is fresh.
    assert_eq!(raised(&[faulty, stale]), [(2, "rollout_corr/k3_kl")]);
    assert_eq!(raised(&[mixed, (2.0, None), (2.0, None), (2.0, None)]), [(4, "rollout_corr/kl")]);
    assert!(steps(Value::Null, "rollout_corr/kl", &[2.0; 4]).is_empty());
}

#[test]
fn an_old_batch_is_no_jump_in_bypass_mode() {
    let gaps = [vec![(0.005, None); 6], vec![(0.2, None)]].concat();
    let bypass = json!({"algorithm": {"rollout_correction": {"bypass_mode": true}}});
    assert_eq!(raised_when_stale(bypass, &gaps), []);
    assert_eq!(raised_when_stale(Value::Null, &gaps), [(7, "actor/ppo_kl")]);
}

#[test]
fn a_line_of_validation_breaks_no_series() {
    let mut alerts = Alerts::default();
    let line = |name: &str| Metrics::from([(name.into(), 1.0)]);
    assert_eq!(alerts.observe(1, &line("rollout_corr/k3_kl")), []);
    assert_eq!(alerts.observe(1, &line("val-core/toy/acc/mean@1")), []);
    assert_eq!(alerts.observe(2, &line("rollout_corr/k3_kl")).len(), 1);
}

/// `demo.json` has the curves of `make demo` with three of its methods.
#[test]
fn the_demo_raises_no_alert() {
    let methods: BTreeMap<String, BTreeMap<String, Vec<f64>>> =
        serde_json::from_str(include_str!("demo.json")).unwrap();
    for (method, curves) in methods {
        let mut alerts = Alerts::new(&json!({"data": {"train_batch_size": 8}}));
        for step in 0..curves["actor/entropy"].len() {
            let metrics = curves.iter().map(|(name, curve)| (name.clone(), curve[step])).collect();
            assert_eq!(alerts.observe(step as u64 + 1, &metrics), [], "{method}");
        }
    }
}
