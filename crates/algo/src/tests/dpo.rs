use std::f64::consts::LN_2;

use super::*;

const DPO: &str = "actor.policy_loss.loss_mode=dpo algorithm.adv_estimator=gae";

fn pairs(overrides: &str, groups: &[ResponseGroup]) -> Vec<(usize, usize)> {
    let Prepared { actor, critic, .. } = prepare(&format!("{DPO} {overrides}"), groups);
    assert_eq!((actor.len(), critic.len()), (1, 0));
    actor[0].rows.iter().map(|(id, _)| (id.group, id.index)).collect()
}

#[test]
fn pairs_stay_within_a_prompt_and_leave_out_ties() {
    let groups = [
        group(&[("1", 0.0), ("11", 1.0), ("1", 5.0)]),
        group(&[("1", 1.0), ("11", 1.0), ("1t", 2.0), ("11", 1.0)]),
        group(&[("1", 3.0)]),
        group(&[("1", 1.0), ("tt", 9.0), ("1", 0.0)]),
    ];
    let expected = [(0, 1), (0, 0), (1, 2), (1, 3), (3, 0), (3, 2)];
    assert_eq!(pairs("actor.ppo_mini_batch_size=1 actor.ppo_epochs=3", &groups), expected);
}

#[test]
fn a_batch_of_ties_is_empty() {
    let groups = [group(&[("1", 1.0), ("11", 1.0)])];
    assert!(prepare(DPO, &groups).actor[0].is_empty());
    assert_eq!(first_update(DPO, &groups).metrics["actor/dpo_pairs"], 0.0);
}

#[test]
fn at_the_reference_the_loss_is_ln_2_and_has_a_gradient() {
    let groups = [group(&[("1t1", 0.0), ("1", 1.0)]), group(&[("1", 1.0), ("11", 1.0)])];
    let mut algorithm = algorithm(DPO);
    let batch = &algorithm.prepare(&groups, 1).unwrap().actor[0];
    let at_reference = |(id, _): &(ResponseId, TokenData)| {
        scores(narrow(&find(&groups, *id).tokens.ref_log_probs))
    };
    let update = update(&algorithm, batch, &Vec::from_iter(batch.rows.iter().map(at_reference)), 1);
    assert_close(&[update.metrics["actor/dpo_loss"]], &[LN_2]);
    assert_close(&update.slopes(), &[-0.05, 0.05, 0.0, 0.05]);
}

#[test]
fn metrics_describe_the_pairs() {
    let mut groups = [group(&[("1", 1.0), ("1", 0.0)]), group(&[("1", 1.0), ("1", 0.0)])];
    for response in groups.iter_mut().flat_map(|group| &mut group.responses) {
        response.tokens.ref_log_probs = vec![-5.0];
    }
    let outputs = [-1.0, -7.0, -5.0, -3.0].map(|value| scores(vec![value]));
    let mut algorithm = algorithm(DPO);
    let batch = &algorithm.prepare(&groups, 1).unwrap().actor[0];
    let metrics = update(&algorithm, batch, &outputs, 1).metrics;
    let expected = [
        ("dpo_logits", 2.0),
        ("policy_chosen_logps", -3.0),
        ("reference_rejected_logps", -5.0),
        ("rewards_chosen", 0.2),
        ("rewards_rejected", 0.0),
        ("rewards_margins", 0.2),
        ("rewards_accuracies", 0.5),
    ];
    for (name, value) in expected {
        assert_close(&[metrics[&format!("actor/{name}")]], &[value]);
    }
}

#[test]
fn the_kl_penalty_takes_part_in_the_ranking() {
    let mut groups = [group(&[("1", 1.0), ("1", 0.9)])];
    groups[0].responses[0].tokens.ref_log_probs = vec![-9.0];
    assert_eq!(pairs("", &groups)[0], (0, 0));
    assert_eq!(
        pairs("algorithm.use_kl_in_reward=true algorithm.kl_ctrl.kl_coef=0.1", &groups)[0],
        (0, 1)
    );
}

#[test]
fn the_kl_loss_is_added() {
    let groups = [group(&[("111", 1.0), ("1", 0.0)])];
    let with_kl =
        format!("{DPO} actor.use_kl_loss=true actor.kl_loss_type=k1 actor.kl_loss_coef=2");
    let shifted: Vec<f64> =
        first_update(DPO, &groups).slopes().iter().map(|slope| slope + 0.5).collect();
    assert_close(&first_update(&with_kl, &groups).slopes(), &shifted);
}
