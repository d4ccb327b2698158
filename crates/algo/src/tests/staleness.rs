//! The correction of stale tokens.

use super::*;

const STALE: &str = "trainer.v1.trainer_mode=colocate_async";
const CORRECTION: &str = "algorithm.rollout_correction";

/// The first update of step 3, and the metrics of the whole step. The weights have not moved, so
/// the model gives the old log-probs.
fn unmoved(overrides: &str, groups: &[ResponseGroup], rows_in_pass: usize) -> Update {
    let mut algorithm = algorithm(overrides);
    let Prepared { actor, metrics, .. } = algorithm.prepare(groups, 3).unwrap();
    let old = |&(id, _): &(ResponseId, _)| scores(narrow(&find(groups, id).tokens.old_log_probs));
    let outputs = Vec::from_iter(actor[0].rows.iter().map(old));
    let mut update = update(&algorithm, &actor[0], &outputs, rows_in_pass);
    update.metrics.extend(metrics);
    update
}

/// Each token's probability under the learner over that under the sampler, truncated at `cap`.
fn weights(groups: &[ResponseGroup], cap: f64) -> impl Iterator<Item = f64> {
    let rows = groups.iter().flat_map(|group| &group.responses).map(|it| &it.tokens);
    let pairs = rows.flat_map(|row| row.old_log_probs.iter().zip(&row.rollout_log_probs));
    // `min` turns a masked token's NaN into the cap.
    pairs.map(move |(old, sampled)| (old - sampled).exp().min(cap))
}

#[test]
fn every_loss_weighs_stale_tokens_alike_with_or_without_a_pass_for_old_log_probs() {
    let groups = varied_groups();
    for name in LOSSES.into_iter().filter(|name| !["dpo", "bypass_mode"].contains(name)) {
        let plain = format!("actor.policy_loss.loss_mode={name}");
        let keys = format!("{plain} {CORRECTION}.rollout_is_threshold=1.2");
        let in_loss = unmoved(&format!("{STALE} {keys}"), &groups, 2);
        let beforehand = unmoved(&format!("{keys} {CORRECTION}.rollout_is=token"), &groups, 9);
        assert_close(&in_loss.slopes(), &beforehand.slopes());
        assert_close(&[in_loss.metrics["actor/pg_loss"]], &[beforehand.metrics["actor/pg_loss"]]);
        assert_eq!(in_loss.metrics["rollout_corr/rollout_is_max"], 1.2);

        let unweighted = unmoved(&plain, &groups, 9).slopes();
        assert!(!is_close(&in_loss.slopes(), &unweighted, 1e-4), "{name}");
        // That loss gives a response the geometric mean of its weights.
        if name != "geo_mean" {
            let expected = unweighted.iter().zip(weights(&groups, 1.2)).map(|(x, w)| x * w);
            assert_close(&in_loss.slopes(), &Vec::from_iter(expected));
        }
    }
}

#[test]
fn the_default_is_the_update_that_token_weights_give() {
    let mut groups = varied_groups();
    groups[0].responses[3].tokens.rollout_log_probs[0] = -9.0;
    for keys in [
        "",
        "actor.ppo_mini_batch_size=1",
        "algorithm.adv_estimator=gae algorithm.use_kl_in_reward=true",
        "algorithm.adv_estimator=optimal_token_baseline",
        "actor.use_kl_loss=true",
        &format!("{CORRECTION}.rollout_is_batch_normalize=true"),
        &format!(r#"{CORRECTION}.rollout_rs=["token_k1"] {CORRECTION}.rollout_rs_threshold=[1.2]"#),
        &format!("{CORRECTION}.bypass_mode=true {CORRECTION}.loss_type=reinforce"),
    ] {
        let chosen = unmoved(&format!("{keys} {CORRECTION}.rollout_is=token"), &groups, 9).slopes();
        assert!(!is_close(&chosen, &unmoved(keys, &groups, 9).slopes(), 1e-4), "{keys}");
        for no_choice in ["rollout_is=null", "rollout_is_threshold=null"] {
            let stale = unmoved(&format!("{STALE} {keys} {CORRECTION}.{no_choice}"), &groups, 2);
            assert_close(&stale.slopes(), &chosen);
        }
    }
}

#[test]
fn a_chosen_correction_and_an_on_policy_run_stay_as_they_are() {
    let groups = varied_groups();
    for (keys, words) in [
        (&*format!("{CORRECTION}.rollout_is=sequence"), "each sequence, truncated at 2"),
        (&format!("{CORRECTION}.bypass_mode=true"), "the old policy is the sampler"),
        ("actor.policy_loss.loss_mode=dpo", "of any sampler"),
    ] {
        let stale = format!("{STALE} {keys}");
        assert_close(&unmoved(&stale, &groups, 2).slopes(), &unmoved(keys, &groups, 2).slopes());
        assert!(algorithm(&stale).stale_correction().unwrap().ends_with(words), "{keys}");
    }
    let bounded = format!("{STALE} trainer.v1.sampler.max_off_policy_threshold=1");
    let [bounded_update, synchronous] = [&bounded, ""].map(|keys| unmoved(keys, &groups, 2));
    assert_eq!(bounded_update.slopes(), synchronous.slopes());
    assert_eq!(bounded_update.metrics, synchronous.metrics);
    assert_eq!(algorithm(&bounded).stale_correction(), None);
}

#[test]
fn weights_take_no_pass_of_their_own_where_a_step_has_one_update() {
    for (keys, has_pass) in [
        ("", false),
        ("algorithm.adv_estimator=gae", false),
        (&format!("{CORRECTION}.rollout_is=sequence"), false),
        (&format!("{CORRECTION}.rollout_is_batch_normalize=true"), true),
        ("actor.ppo_epochs=2", true),
    ] {
        let algorithm = algorithm(&format!("{STALE} {keys}"));
        assert_eq!(algorithm.needs().pass_of(Role::Actor), has_pass, "{keys}");
    }
}

#[test]
fn the_gap_of_fresh_tokens_is_measured_apart() {
    let mut groups = vec![group(&[("1t1", 1.0), ("11", 0.0)])];
    let mut measure = |versions: [&[u64]; 2], keys: &str| {
        for (response, versions) in groups[0].responses.iter_mut().zip(versions) {
            let tokens = &mut response.tokens;
            tokens.weight_versions = versions.to_vec();
            let gaps = versions.iter().map(|&version| if version == 2 { 0.1 } else { 1.0 });
            let sampled = tokens.old_log_probs.iter().zip(gaps).map(|(old, gap)| old - gap);
            tokens.rollout_log_probs = sampled.collect();
        }
        let metrics = unmoved(&format!("{STALE} {keys}"), &groups, 1).metrics;
        let fresh = metrics.get("rollout_corr/fresh_k3_kl").copied();
        (metrics["rollout_corr/fresh_token_ratio"], fresh)
    };
    for keys in ["", "actor.ppo_epochs=2", "actor.policy_loss.loss_mode=dpo"] {
        let (share, gap) = measure([&[1, 2, 2], &[0, 1]], keys);
        assert_close(&[share, gap.unwrap()], &[0.25, 0.1f64.exp() - 1.1]);
        assert_eq!(measure([&[1, 2, 1], &[0, 1]], keys), (0.0, None));
    }
}
