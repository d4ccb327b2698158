//! The keys of VAGEN's scripts.

use super::*;

const CLASSIC: &str = "data.train_batch_size=16 data.max_response_length=200 \
    data.max_trajectory_length=2400 actor.ppo_mini_batch_size=32 algorithm.kl_ctrl.kl_coef=0.001 \
    rollout_manager.n_trajectory=8 rollout.n=1 rollout_manager.max_turns=3 \
    rollout_manager.use_multi_turn_reward=False rollout_manager.use_loss_mask=True \
    rollout_manager.timeout=300";

#[test]
fn a_classic_script_is_read_in_ferls_terms() {
    let Resolved::<Settings> { settings, inert, .. } = resolved(&with_recipe("vagen", CLASSIC));
    let Settings { data, actor, critic, rollout, algorithm, .. } = settings;
    let turns = rollout.multi_turn;
    assert_eq!((rollout.n, actor.ppo_mini_batch_size, critic.ppo_mini_batch_size), (8, 4, 4));
    assert_eq!((data.max_response_length, turns.max_turn_length), (2400, Some(200)));
    assert_eq!((turns.max_assistant_turns, turns.window_size), (Some(3), Some(5)));
    assert!(algorithm.use_kl_in_reward && !algorithm.use_multi_turn_reward);
    assert_eq!((actor.entropy_coeff, inert), (0.001, vec!["rollout_manager.timeout".into()]));
}

#[test]
fn classics_kl_penalty_gives_way_to_a_kl_loss_and_its_defaults_reach_no_other_script() {
    assert!(!settings(&format!("{CLASSIC} actor.use_kl_loss=True")).algorithm.use_kl_in_reward);
    let lite = resolved::<Settings>(&with_recipe("vagen", "+env_registry.Maze=maze.Maze")).settings;
    assert!(!lite.algorithm.use_kl_in_reward && lite.rollout.multi_turn.window_size.is_none());
    assert_eq!(lite.env_registry["Maze"], "maze.Maze");
    assert_eq!(settings("rollout_manager.window_size=0").rollout.multi_turn.window_size, Some(0));
}

#[test]
fn what_ferl_does_not_compute_is_refused_by_name() {
    assert_problem(&sources("rollout_manager.use_gae_mask=False"), &["use_gae_mask", "observ"]);
    assert_problem(&sources("rollout_manager.use_service=True"), &["use_service", "HTTP"]);
    let keys = "trainer.concat_multi_turn=false algorithm.adv_estimator=no_concat_gae";
    let by_turn = |rest: &str| sources(&format!("{keys} {rest}"));
    let in_maze = |rest| by_turn(&format!("+env_registry.Maze=maze.Maze {rest}"));
    assert_problem(&in_maze("algorithm.adv_estimator=gae"), &["`gae`", "no_concat_gae"]);
    assert_problem(&in_maze("algorithm.adv_estimator=grpo"), &["`grpo`", "window_size=0"]);
    assert_problem(&in_maze("trainer.remove_clip=true"), &["concat_multi_turn", "remove_clip"]);
    assert_problem(&by_turn(""), &["concat_multi_turn", "no environment"]);
    assert_problem(&by_turn("rollout.agent.environment=a.py:A"), &["max_assistant_turns"]);
}

#[test]
fn an_environment_replaces_the_recipes_agent_but_not_a_chosen_one() {
    let agent = |rest: &str| {
        let sources = with_recipe("vagen", &format!("rollout.agent.environment=a.py:A {rest}"));
        resolved::<Settings>(&sources).settings.rollout.agent.default_agent_loop
    };
    assert_eq!(agent(""), "environment");
    assert_eq!(agent("rollout.agent.default_agent_loop=gym_agent"), crate::GYM_AGENT);
}

#[test]
fn lites_registry_chooses_its_agent_and_its_dataset_class_is_ferls_own() {
    let Settings { data, rollout, .. } = settings(
        "+env_registry.Maze=maze.Maze data.custom_cls.path=vagen/gym_agent_dataset.py \
         data.custom_cls.name=AgenticDataset",
    );
    assert_eq!(
        (&*rollout.agent.default_agent_loop, data.custom_cls.path),
        (crate::GYM_AGENT, None)
    );
}
