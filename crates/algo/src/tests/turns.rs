//! Turns, the critic's targets among them, and the variance filter.

use super::*;

/// One episode with turns of 2 and 3 tokens, rewards of 1 and 4, and values of 0.
fn two_turns() -> Response {
    let mut response = response("11111", 5.0);
    response.tokens.turn_ends = vec![false, true, false, false, true];
    response.tokens.values.fill(0.0);
    Response { early_rewards: vec![(1, 1.0)], ..response }
}

fn one_group(responses: Vec<Response>) -> [ResponseGroup; 1] {
    [ResponseGroup { responses, ..ResponseGroup::default() }]
}

#[test]
fn the_critic_learns_only_the_tokens_that_have_a_target() {
    let groups = one_group(vec![two_turns()]);
    for (keys, targets) in [
        ("turn_wise_gae", vec![(1, 3.0), (4, 4.0)]),
        ("no_concat_gae", vec![(0, 5.0), (2, 4.0)]),
        ("no_concat_gae_last", vec![(1, 5.0), (4, 4.0)]),
        ("gae critic.use_reward_mask=true", vec![(1, 5.0), (4, 4.0)]),
        ("bi_level_gae", vec![(0, 3.0), (1, 3.0), (2, 4.0), (3, 4.0), (4, 4.0)]),
    ] {
        let keys = format!("algorithm.high_level_gamma=0.5 algorithm.adv_estimator={keys}");
        let mut algorithm = algorithm(&keys);
        let Prepared { actor, critic, .. } = algorithm.prepare(&groups, 1).unwrap();
        // With values of 0, the gradient is minus the return over the number of targets.
        let mut expected = [0.0; 5];
        targets.iter().for_each(|&(t, target)| expected[t] = -target / targets.len() as f64);
        let update = update(&algorithm, &critic[0], &[scores(vec![0.0; 5])], 1);
        assert_close(&update.slopes(), &expected);
        assert_eq!(actor[0].rows[0].1.mask, [true; 5]);
    }
}

#[test]
fn an_episode_has_the_same_advantages_as_one_row_and_as_a_row_for_each_turn() {
    let (turns, other) = (two_turns().split([2, 3]), response("11", -1.0));
    assert_eq!([turns[0].score, turns[1].score], [1.0, 4.0]);
    let whole = one_group(vec![two_turns(), other.clone()]);
    let split = one_group([turns, vec![other]].concat());
    for estimator in ["turn_wise_gae", "bi_level_gae", "no_concat_gae", "no_concat_gae_last"] {
        let [whole, split] = [&whole, &split].map(|groups| {
            let rows = prepare(&format!("algorithm.adv_estimator={estimator}"), groups).actor;
            Vec::from_iter(rows[0].rows.iter().flat_map(|(_, row)| row.advantages.clone()))
        });
        assert_eq!(whole, split, "{estimator}");
    }
}

#[test]
fn a_turn_whose_last_token_is_rejected_keeps_its_reward() {
    let mut groups = one_group(vec![two_turns()]);
    groups[0].responses[0].tokens.rollout_log_probs[1] = -9.0;
    let keys = r#"algorithm.adv_estimator=turn_wise_gae algorithm.high_level_gamma=0.5
        algorithm.rollout_correction.rollout_rs=["token_k2"]
        algorithm.rollout_correction.rollout_rs_threshold=[1]"#;
    assert_eq!(prepare(keys, &groups).critic[0].rows[0].1.returns, [3.0, 0.0, 0.0, 0.0, 4.0]);
}

#[test]
fn a_rejected_turns_reward_goes_to_the_row_before_it_but_to_no_other_episode() {
    let masked = |turns: &[usize]| {
        let mut rows = two_turns().split([2, 3]);
        turns.iter().for_each(|&turn| rows[turn].tokens.mask.fill(false));
        rows
    };
    let groups = one_group([masked(&[1]), masked(&[0, 1])].concat());
    let critic = prepare("algorithm.adv_estimator=no_concat_gae", &groups).critic;
    assert_eq!(critic[0].rows[0].1.returns, [5.0, 0.0]);
}

#[test]
fn the_filter_compares_episodes_and_not_their_turns() {
    let groups = one_group([two_turns().split([2, 3]), vec![response("11", 1.0)]].concat());
    let keys = "algorithm.adv_estimator=no_concat_gae filter.enable=true";
    assert_close(&[prepare(keys, &groups).metrics["filter/train/original/mean_variance"]], &[4.0]);
}

#[test]
fn the_filter_keeps_the_groups_that_vary_most_with_advantages_from_all() {
    // The variances are 1, 0, 9 and 4.
    let groups = [2.0, 0.0, 6.0, 4.0].map(|score| group(&[("1", 0.0), ("1", score)]));
    let whole = prepare("algorithm.adv_estimator=gae", &groups).actor.remove(0).rows;
    for (keys, kept, scale) in [
        ("", vec![2, 3], 0.5f64.sqrt()),
        ("filter.filter_kwargs.top_p=0.5", vec![2], 0.5),
        ("filter.filter_kwargs.top_p=1", vec![0, 2, 3], 0.75f64.sqrt()),
        ("filter.name=reward_variance", vec![2], 1.0),
        ("filter.name=reward_variance filter.filter_kwargs.topk=0.51", vec![0, 2, 3], 1.0),
    ] {
        let keys = format!("algorithm.adv_estimator=gae filter.enable=true {keys}");
        let Prepared { actor, critic, metrics } = prepare(&keys, &groups);
        let expected = || whole.iter().filter(|(id, _)| kept.contains(&id.group));
        for batch in [&actor[0], &critic[0]] {
            assert!(batch.rows.iter().map(|row| row.0).eq(expected().map(|row| row.0)), "{keys}");
            assert_eq!(batch.objective.aggregation.tokens, 2 * kept.len());
        }
        assert_close(
            &Vec::from_iter(actor[0].rows.iter().map(|row| row.1.advantages[0])),
            &Vec::from_iter(expected().map(|row| row.1.advantages[0] * scale)),
        );
        assert_close(&[metrics["filter/train/original/mean_variance"]], &[3.5]);
    }
}

#[test]
fn where_no_group_varies_the_nucleus_keeps_all() {
    let groups = [1.0, 2.0].map(|score| group(&[("1", score), ("1", score)]));
    assert_eq!(prepare("filter.enable=true", &groups).actor[0].rows.len(), 4);
}
