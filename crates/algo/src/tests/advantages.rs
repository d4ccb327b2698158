//! Degenerate groups, and where our advantages differ from verl's.

use super::*;

fn advantages(overrides: &str, groups: &[ResponseGroup]) -> Vec<Vec<f64>> {
    let batch = prepare(overrides, groups).actor.remove(0);
    batch.rows.into_iter().map(|(_, tokens)| tokens.advantages).collect()
}

fn with(estimator: &str) -> String {
    format!("algorithm.adv_estimator={estimator}")
}

fn one_token_each(scores: &[f64]) -> ResponseGroup {
    group(&Vec::from_iter(scores.iter().map(|&score| ("1", score))))
}

#[test]
fn uneven_groups_each_have_their_own_baseline() {
    let groups = [&[3.0, 3.0, 3.0][..], &[9.0], &[0.0, 1.0]].map(one_token_each);
    let unit = 0.5 / (0.5f64.sqrt() + 1e-6);
    assert_close(&advantages("", &groups).concat(), &[0.0, 0.0, 0.0, 9.0, -unit, unit]);
    for estimator in ["rloo", "rloo_vectorized"] {
        assert_eq!(advantages(&with(estimator), &groups).concat(), [0.0, 0.0, 0.0, 9.0, -1.0, 1.0]);
    }
}

#[test]
fn a_group_that_is_cut_down_to_one_response_has_no_advantage_and_changes_no_other() {
    let whole = [group(&[("111", 1.0), ("1", 0.0)]), group(&[("1", 2.0), ("11", 0.5)])];
    let survivor = ResponseGroup { left_out: 1, ..group(&[("11", 9.0)]) };
    let groups = [whole[0].clone(), survivor.clone(), whole[1].clone()];
    for estimator in ESTIMATORS {
        let mut found = advantages(&with(estimator), &groups);
        let of_survivor = found.remove(2);
        if estimator.contains("gae") || ["reinforce_plus_plus", "remax"].contains(&estimator) {
            assert!(of_survivor.iter().all(|&advantage| advantage > 0.0), "{estimator}");
            continue;
        }
        assert_eq!(of_survivor, [0.0; 2], "{estimator}");
        assert_eq!(found, advantages(&with(estimator), &whole), "{estimator}");
        assert_eq!(advantages(&with(estimator), std::slice::from_ref(&survivor)), [[0.0; 2]]);
    }
}

#[test]
fn the_token_baseline_teaches_nothing_where_all_the_others_are_masked() {
    let groups = [group(&[("11", 1.0), ("tt", 0.0)])];
    for estimator in ["optimal_token_baseline", "tir_optimal_token_baseline", "opo"] {
        assert_eq!(advantages(&with(estimator), &groups).concat(), [0.0; 4], "{estimator}");
    }
}

#[test]
fn pass_at_k_teaches_nothing_from_a_group_of_one() {
    let groups = [&[9.0][..], &[1.0, 4.0, 3.0]].map(one_token_each);
    let overrides = with("grpo_passk") + " algorithm.norm_adv_by_std_in_grpo=false";
    assert_eq!(advantages(&overrides, &groups).concat(), [0.0, 0.0, 1.0, 0.0]);
}

#[test]
fn equal_scores_give_exactly_no_advantage() {
    let masks: Vec<String> = (1..=8).map(|length| "1".repeat(length)).collect();
    let compare_with_group =
        ESTIMATORS[1..11].iter().filter(|&&name| name != "reinforce_plus_plus");
    for estimator in compare_with_group {
        for score in [0.95, 0.7, 6.3, 0.1] {
            let groups = [group(&Vec::from_iter(masks.iter().map(|mask| (mask.as_str(), score))))];
            assert_eq!(advantages(&with(estimator), &groups).concat(), [0.0; 36], "{estimator}");
        }
    }
}

#[test]
fn one_outlier_among_equal_scores_gets_a_moderate_advantage() {
    let groups = [one_token_each(&[0.0, 0.95, 0.95, 0.95, 0.95, 0.95, 0.95, 0.95])];
    assert_close(&advantages(&with("rloo"), &groups).concat()[..2], &[-0.95, 0.95 / 7.0]);
    assert_close(&advantages("", &groups)[1], &[8f64.sqrt().recip()]);
}

#[test]
fn a_score_on_a_masked_token_goes_to_the_last_trained_one() {
    let mut ends_in_tool = [group(&[("11tt", 2.0), ("111", 0.5)])];
    let mut cut_short = ends_in_tool.clone();
    cut_short[0].responses[0] = response("11", 2.0);
    for response in [&mut ends_in_tool[0].responses[0], &mut cut_short[0].responses[0]] {
        for column in [
            &mut response.tokens.values,
            &mut response.tokens.old_log_probs,
            &mut response.tokens.sum_pi_squared,
        ] {
            column[..2].fill(-0.5);
        }
        response.tokens.sum_pi_squared[..2].fill(0.5);
    }
    for estimator in ESTIMATORS {
        let [long, short] =
            [&ends_in_tool, &cut_short].map(|groups| advantages(&with(estimator), groups));
        assert_eq!(long[0], [short[0][0], short[0][1], 0.0, 0.0], "{estimator}");
        assert_eq!(long[1], short[1], "{estimator}");
    }
    assert_eq!(advantages(&with("remax"), &ends_in_tool)[0], [1.75, 1.75, 0.0, 0.0]);
}

#[test]
fn a_score_outlives_the_rejection_of_its_token() {
    let mut groups = [group(&[("111", 2.0)])];
    groups[0].responses[0].tokens.rollout_log_probs[2] = -9.0;
    let overrides = with("remax")
        + r#" algorithm.rollout_correction.rollout_rs=["token_k2"]
              algorithm.rollout_correction.rollout_rs_threshold=[1]"#;
    assert_eq!(advantages(&overrides, &groups), [[1.75, 1.75, 0.0]]);
}

#[test]
fn every_form_of_grpo_obeys_the_deviation_switch() {
    let groups = [&[0.0, 1.0][..], &[0.0, 3.0]].map(one_token_each);
    let unscaled = |estimator| {
        advantages(&(with(estimator) + " algorithm.norm_adv_by_std_in_grpo=false"), &groups)
            .concat()
    };
    let centred = [-0.5, 0.5, -1.5, 1.5];
    assert_eq!(unscaled("grpo_vectorized"), centred);
    assert_close(&unscaled("gdpo"), &centred.map(|value| value / (5.0f64 / 3.0).sqrt()));
}

#[test]
fn the_token_baseline_is_zero_just_where_a_response_is_alone() {
    let mut groups = [group(&[("11t11", 1.0), ("1t11", 0.0)])];
    for response in &mut groups[0].responses {
        // Each trained token then adds 1/2 to its response's weight.
        response.tokens.old_log_probs.fill(0.5f32.ln().into());
        response.tokens.sum_pi_squared.fill(0.5);
    }
    let by_position = advantages(&with("optimal_token_baseline"), &groups);
    assert_close(&by_position.concat(), &[0.5, 1.0, 0.0, 0.5, 1.0, -0.5, 0.0, 0.0, -0.5]);
}

#[test]
fn the_kl_penalty_reaches_every_estimator() {
    let groups = varied_groups();
    for estimator in ESTIMATORS {
        let penalised =
            with(estimator) + " algorithm.use_kl_in_reward=true algorithm.kl_ctrl.kl_coef=0.5";
        let [plain, penalised] =
            [with(estimator), penalised].map(|keys| advantages(&keys, &groups).concat());
        assert!(!is_close(&plain, &penalised, 1e-3), "{estimator}");
    }
}

#[test]
fn a_missing_reward_field_is_named_with_those_that_exist() {
    let mut algorithm =
        algorithm(r#"algorithm.adv_estimator=gdpo algorithm.gdpo_reward_keys=["format"]"#);
    let error = algorithm.prepare(&varied_groups(), 1).unwrap_err().to_string();
    assert!(error.contains("no number for `format`; its numeric fields are [acc]"), "{error}");
}

#[test]
fn ppo_reports_its_batch_and_trains_the_critic_on_unwhitened_returns() {
    let mut groups = [group(&[("1t1", 1.0), ("1", 4.0)])];
    groups[0].responses[0].tokens.values = vec![0.0, f64::NAN, 1.0];
    groups[0].responses[1].tokens.values = vec![2.0];
    let Prepared { critic, metrics, .. } = prepare(&with("gae"), &groups);
    assert_eq!(critic[0].rows[0].1.returns, [1.0, 0.0, 1.0]);
    assert_eq!(critic[0].rows[0].1.values, [0.0, 0.0, 1.0]);
    let expected = [
        ("score/mean", 2.5),
        ("rewards/min", 1.0),
        ("returns/mean", 2.0),
        ("values/max", 2.0),
        ("advantages/mean", 0.0),
        ("advantages/max", 1.0),
        ("vf_explained_var", 1.0 - 1.0 / (3.0 + 1e-5)),
    ];
    for (name, value) in expected {
        assert_close(&[metrics[&format!("critic/{name}")]], &[value]);
    }
}
