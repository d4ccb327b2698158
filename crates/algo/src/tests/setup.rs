//! What the settings make of an algorithm: refusals, needs, state and mini-batches.

use super::*;

fn refusal(overrides: &str) -> ferl_base::Error {
    Algorithm::new(&settings(overrides), &Plugins::default()).err().expect(overrides)
}

#[test]
fn misspelt_names_are_reported_together_with_suggestions() {
    let error = refusal("algorithm.adv_estimator=GPRO actor.policy_loss.loss_mode=vanila");
    let remedies: Vec<&str> =
        error.problems().iter().map(|problem| problem.remedy.as_str()).collect();
    assert_eq!(remedies, ["did you mean `grpo`?", "did you mean `vanilla`?"]);

    let listed = |overrides| refusal(overrides).problems()[0].remedy.clone();
    assert!(listed("algorithm.adv_estimator=x").ends_with(&ESTIMATORS.join(", ")));
    assert!(listed("actor.policy_loss.loss_mode=x").ends_with(&LOSSES.join(", ")));
}

#[test]
fn each_refusal_names_its_key() {
    let rs = "algorithm.rollout_correction.rollout_rs";
    let dpo = "actor.policy_loss.loss_mode=dpo";
    let cases = [
        ("algorithm.adv_estimator=gae critic.enable=false".to_owned(), "critic.enable"),
        ("algorithm.adv_estimator=grpo_passk rollout.n=1".into(), "rollout.n"),
        ("algorithm.adv_estimator=gdpo algorithm.gdpo_reward_keys=[]".into(), "gdpo_reward_keys"),
        ("algorithm.adv_estimator=gdpo algorithm.gdpo_reward_weights=[1,2]".into(), "gdpo_reward_weights"),
        ("algorithm.use_pf_ppo=true".into(), "use_pf_ppo"),
        ("actor.policy_loss.loss_mode=dro actor.policy_loss.dro_beta=null".into(), "dro_beta"),
        (
            "algorithm.use_kl_in_reward=true algorithm.kl_ctrl.type=adaptive algorithm.kl_ctrl.horizon=3".into(),
            "horizon",
        ),
        (
            "actor.policy_loss.loss_mode=gspo algorithm.rollout_correction.bypass_mode=true \
             algorithm.rollout_correction.loss_type=reinforce".into(),
            "loss_type",
        ),
        (format!(r#"{rs}=["token_k1"]"#), "rollout_rs_threshold"),
        (format!(r#"{rs}=["token_k1"] {rs}_threshold=[0.5]"#), "rollout_rs_threshold"),
        (format!(r#"{rs}=["token_k2"] {rs}_threshold=["0.5_2.0"]"#), "rollout_rs_threshold"),
        (format!("{dpo} rollout.n=1"), "rollout.n"),
        (format!("{dpo} critic.enable=true"), "critic.enable"),
        (format!("{dpo} algorithm.use_pf_ppo=true"), "use_pf_ppo"),
        (format!("{dpo} algorithm.rollout_correction.rollout_is=token"), "rollout_correction"),
        (format!("{dpo} algorithm.adv_estimator=x"), "adv_estimator"),
    ];
    for (overrides, key) in cases {
        let error = refusal(&overrides);
        assert!(matches!(error.problems(), [problem] if problem.subject.ends_with(key)), "{error}");
    }
}

#[test]
fn only_what_is_read_is_needed() {
    use Role::{Actor, Critic, Reference};
    let of = |roles: &[Role]| Needs { passes: roles.iter().copied().collect(), ..Needs::default() };
    let cases = [
        ("", of(&[])),
        ("actor.ppo_epochs=2", of(&[Actor])),
        ("actor.ppo_mini_batch_size=4", of(&[Actor])),
        ("actor.ppo_epochs=2 algorithm.rollout_correction.bypass_mode=true", of(&[])),
        ("algorithm.rollout_correction.rollout_is=token", of(&[Actor])),
        ("actor.use_kl_loss=true", of(&[Reference])),
        ("algorithm.use_kl_in_reward=true", of(&[Actor, Reference])),
        ("algorithm.adv_estimator=gae", of(&[Critic])),
        ("critic.enable=true", of(&[Critic])),
        ("algorithm.adv_estimator=remax", Needs { greedy_baseline: true, ..of(&[]) }),
        ("algorithm.adv_estimator=optimal_token_baseline", of(&[Actor])),
        (
            "algorithm.adv_estimator=gae actor.policy_loss.loss_mode=dpo actor.ppo_mini_batch_size=4",
            of(&[Reference]),
        ),
    ];
    for (overrides, needs) in cases {
        assert_eq!(algorithm(overrides).needs(), &needs, "{overrides}");
    }
}

#[test]
fn an_input_that_was_needed_and_left_out_is_an_error() {
    let mut groups = varied_groups();
    groups[1].responses[0].tokens.ref_log_probs.clear();
    let error = algorithm("actor.use_kl_loss=true").prepare(&groups, 1).unwrap_err();
    assert_eq!(error.problems()[0].subject, "response 0 of group 1");
}

#[test]
fn settings_that_are_not_read_get_a_note() {
    assert_eq!(algorithm("").notes(), [""; 0]);
    let cases = [
        ("actor.policy_loss.loss_mode=sapo", "actor.loss_agg_mode"),
        ("actor.policy_loss.loss_mode=dpo", "algorithm.adv_estimator"),
        (
            "algorithm.rollout_correction.loss_type=reinforce",
            "algorithm.rollout_correction.loss_type",
        ),
        (
            "actor.policy_loss.loss_mode=bypass_mode algorithm.rollout_correction.rollout_is=token",
            "algorithm.rollout_correction.rollout_is",
        ),
    ];
    for (overrides, key) in cases {
        assert!(algorithm(overrides).notes()[0].starts_with(key), "{overrides}");
    }
}

#[test]
fn only_an_adaptive_kl_coefficient_is_restored() {
    let groups = varied_groups();
    let adaptive = "algorithm.use_kl_in_reward=true algorithm.kl_ctrl.type=adaptive";
    let coefficient = |algorithm: &mut Algorithm| algorithm.prepare(&groups, 1).unwrap().metrics["actor/reward_kl_penalty_coeff"];
    let mut original = algorithm(adaptive);
    assert_eq!(coefficient(&mut original), 0.001);
    let [mut resumed, mut fixed] = [adaptive, "algorithm.use_kl_in_reward=true"].map(algorithm);
    resumed.restore(sent(&original.state()));
    fixed.restore(original.state());
    let next = coefficient(&mut original);
    assert_ne!(next, 0.001);
    assert_eq!([coefficient(&mut resumed), coefficient(&mut fixed)], [next, 0.001]);
}

/// The group of each row of each mini-batch.
fn members(batches: &[MiniBatch]) -> Vec<Vec<usize>> {
    batches.iter().map(|batch| batch.rows.iter().map(|(id, _)| id.group).collect()).collect()
}

#[test]
fn mini_batches_hold_whole_groups_in_draw_order() {
    let overrides = "algorithm.adv_estimator=gae actor.ppo_mini_batch_size=2 actor.ppo_epochs=2";
    let Prepared { actor, critic, .. } = prepare(overrides, &varied_groups());
    let (first, last) = (vec![0, 0, 0, 0, 1, 1], vec![2, 2, 2]);
    assert_eq!(members(&critic), [[first.clone(), last.clone()].concat()]);
    assert_eq!(members(&actor), [first.clone(), last.clone(), first, last]);
}

#[test]
fn shuffling_is_keyed_by_step_and_epoch() {
    let groups = vec![group(&[("1", 0.0), ("1", 1.0)]); 12];
    let order = |step| {
        let mut algorithm =
            algorithm("actor.shuffle=true actor.ppo_mini_batch_size=1 actor.ppo_epochs=2");
        let members = members(&algorithm.prepare(&groups, step).unwrap().actor);
        assert!(members.iter().all(|rows| matches!(rows[..], [a, b] if a == b)));
        Vec::from_iter(members.iter().map(|rows| rows[0]))
    };
    let mut first = order(1);
    assert_eq!(first, order(1));
    assert_ne!(first, order(2));
    assert_ne!(first[..12], first[12..]);
    first[..12].sort_unstable();
    assert_eq!(first[..12], Vec::from_iter(0..12));
}

#[test]
fn pf_ppo_trains_actor_and_critic_on_the_same_resampled_rows() {
    let groups = [group(&[("1", 0.0), ("11", 1.0)]), group(&[("1", 0.0), ("1", 0.0)])];
    let Prepared { actor, critic, metrics } =
        prepare("algorithm.adv_estimator=gae algorithm.use_pf_ppo=true", &groups);
    for batch in [&actor[0], &critic[0]] {
        let ids: Vec<ResponseId> = batch.rows.iter().map(|&(id, _)| id).collect();
        assert_eq!(ids, [ResponseId { group: 0, index: 1 }; 4]);
        assert_eq!(batch.objective.aggregation.tokens, 8);
    }
    assert_eq!(metrics["critic/score/mean"], 0.25);
}
