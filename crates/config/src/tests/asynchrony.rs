//! verl's asynchronous modes. Each `settings` also reads its result back from a saved file.

use serde_json::json;

use super::*;
use crate::schema::remove;
use crate::{Asynchrony, ChangeKind, changes};

const COLOCATE: &str = "trainer.v1.trainer_mode=colocate_async data.train_batch_size=10";
const SEPARATE: &str = "trainer.v1.trainer_mode=separate_async data.train_batch_size=10";
const FULLY: &str = "actor_rollout_ref.hybrid_engine=False data.train_batch_size=0 \
                     data.gen_batch_size=1 actor.ppo_mini_batch_size=10";
const THRESHOLD: &str = "trainer.v1.sampler.max_off_policy_threshold";

#[test]
fn each_mode_is_a_setting_of_one_mechanism() {
    let warm_up = "trainer.v1.colocate_async.num_warmup_batches";
    let fully = |keys: &str| format!("{FULLY} async_training={{{keys}}}");
    for (line, expected) in [
        (String::new(), (0, 0, 1, false, false)),
        (COLOCATE.into(), (7, 10, 1, true, false)),
        (format!("{COLOCATE} {warm_up}=2.55 {THRESHOLD}=null"), (u64::MAX, 25, 1, true, false)),
        (format!("{COLOCATE} {warm_up}=5 {THRESHOLD}=3"), (2, 20, 1, true, false)),
        (format!("{SEPARATE} {THRESHOLD}=1 hybrid_engine=false"), (0, 0, 1, true, true)),
        ("hybrid_engine=false data.train_batch_size=10".into(), (1, 10, 1, false, true)),
        (FULLY.into(), (31, 4, 4, true, true)),
        (fully("staleness_threshold:0"), (3, 0, 4, true, true)),
        (fully("staleness_threshold:0,trigger_parameter_sync_step:1"), (0, 0, 1, true, true)),
        (fully("staleness_threshold:0.5,require_batches:3"), (31, 60, 4, true, true)),
        ("async_training.partial_rollout=false".into(), (31, 102, 4, false, true)),
    ] {
        let Asynchrony { max_staleness, ahead, publish_every, partial_rollouts, is_separate } =
            settings(&line).asynchrony();
        let found = (max_staleness, ahead, publish_every, partial_rollouts, is_separate);
        assert_eq!(found, expected, "{line}");
    }
}

#[test]
fn fully_async_training_counts_publications_and_prompts() {
    let keys = "rollout.test_freq=5 trainer.save_freq=2 rollout.total_rollout_steps=219";
    let schedule = |line: &str| {
        let it = settings(&format!("{keys} {line}"));
        (it.data.train_batch_size, it.validate_every(), it.save_every(), it.step_limit())
    };
    let line = format!("{FULLY} async_training.require_batches=2");
    assert_eq!(schedule(&line), (20, Some(20), Some(8), Some(10)));
    assert_eq!(schedule(&format!("{line} trainer.total_training_steps=3")).3, Some(3));
    assert_eq!(schedule(COLOCATE), (10, Some(5), Some(2), None));
}

#[test]
fn a_key_of_another_mode_is_listed_as_having_no_effect() {
    let filter = "algorithm.filter_groups={enable:true,max_num_gen_batches:2}";
    for (mode, argument, is_read) in [
        ("", &*format!("{THRESHOLD}=3"), false),
        ("hybrid_engine=false", &format!("{THRESHOLD}=null"), false),
        (FULLY, &format!("{THRESHOLD}=3"), true),
        (SEPARATE, "trainer.v1.colocate_async.num_warmup_batches=2", false),
        (COLOCATE, "trainer.v1.separate_async.parameter_sync_step=3", false),
        (COLOCATE, "rollout.nnodes=1", false),
        (SEPARATE, "rollout.nnodes=1", true),
        (SEPARATE, "rollout.total_rollout_steps=1", false),
        (SEPARATE, "rollout.checkpoint_engine.backend=nixl", false),
        (&format!("{COLOCATE} {filter}"), "data.gen_batch_size=1", false),
        (&format!("{COLOCATE} {filter}"), "data.gen_batch_size=30", true),
        (&format!("{FULLY} {filter}"), "data.gen_batch_size=1", false),
    ] {
        let inert = resolved::<Settings>(&sources(&format!("{mode} {argument}"))).inert;
        let listed = inert.iter().filter(|key| argument.starts_with(*key)).count();
        assert_eq!(listed, usize::from(!is_read), "{mode} {argument}");
    }
}

#[test]
fn keys_that_disagree_are_refused() {
    let partial = "async_training.partial_rollout=true";
    for (line, parts) in [
        (format!("{COLOCATE} {partial}"), ["trainer_mode", "async_training=null"]),
        (format!("trainer.v1.trainer_mode=sync {partial}"), ["`sync`", "fully async"]),
        (format!("hybrid_engine=true {partial}"), ["hybrid_engine", "colocate_async"]),
        (format!("{COLOCATE} hybrid_engine=false"), ["hybrid_engine", "separate_async"]),
        (format!("{COLOCATE} {THRESHOLD}=0"), [THRESHOLD, "above 0"]),
        (format!("{COLOCATE} data.train_batch_size=0"), ["train_batch_size", "above 0"]),
        (format!("{FULLY} {partial} data.train_batch_size=30"), ["= 10 prompts", "set it to 0"]),
        (format!("{FULLY} rollout.total_rollout_steps=9"), ["counts prompts", "at least 10"]),
        (format!("{SEPARATE} trainer.v1.separate_async.parameter_sync_step=2"), ["2 mini", "10"]),
        ("async_training.stalenes_threshold=1".into(), ["did you mean", "staleness_threshold"]),
        ("trainer.v1.trainer_mod=sync".into(), ["did you mean", "trainer_mode"]),
    ] {
        assert_problem(&sources(&line), &parts);
    }
}

#[test]
fn scripts_that_rely_on_the_samplers_log_probs_get_bypass_mode() {
    let (sampled, proximal) =
        ("async_training.use_rollout_log_probs", "async_training.compute_prox_log_prob");
    let rejects = "algorithm.rollout_correction={rollout_rs:token_k1,rollout_rs_threshold:2}";
    let no_bypass = "algorithm.rollout_correction.bypass_mode=false";
    for (line, bypass) in [
        (String::new(), false),
        (format!("{sampled}=true"), true),
        (format!("{sampled}=false {proximal}=false"), false),
        (format!("{sampled}=true {proximal}=true {rejects}"), false),
        (rejects.into(), false),
    ] {
        let correction = settings(&format!("{FULLY} {line}")).algorithm.rollout_correction;
        assert_eq!(correction.bypass_mode, bypass, "{line}");
    }
    assert_problem(&sources(&format!("{sampled}=true {no_bypass}")), &[sampled, "bypass_mode"]);
}

#[test]
fn saved_settings_take_another_mode() {
    let (file, sizes) = (tempfile::NamedTempFile::new().unwrap(), "actor.ppo_mini_batch_size=10");
    let modes = [
        "hybrid_engine=true async_training=null trainer.v1.trainer_mode=sync",
        "hybrid_engine=true async_training=null trainer.v1.trainer_mode=colocate_async",
        "~trainer.v1 async_training.staleness_threshold=0.5",
    ];
    let fresh = |mode| sources(&format!("data.train_batch_size=10 {sizes} {mode}"));
    for (before, after) in modes.into_iter().flat_map(|it| modes.map(|after| (it, after))) {
        std::fs::write(&file, resolved::<Settings>(&fresh(before)).to_yaml()).unwrap();
        let resumed = Sources { file: Some(file.path().into()), ..sources(after) };
        let resumed = resolved::<Settings>(&resumed);
        assert_eq!(resumed.settings, resolved::<Settings>(&fresh(after)).settings);
        assert_eq!(resumed.inert, [""; 0]);
    }
}

#[test]
fn a_checkpoint_without_these_keys_has_not_changed() {
    let now = json!(settings(""));
    let mut before = now.clone();
    for key in ["hybrid_engine", "async_training", "trainer.v1", "rollout.checkpoint_engine"] {
        remove(&mut before, key);
    }
    assert_eq!(changes(&before, &now), []);

    let longer = json!(settings("rollout.total_rollout_steps=9 rollout.n_workers_per_node=2"));
    let kinds = Vec::from_iter(changes(&now, &longer).iter().map(|change| change.kind));
    assert_eq!(kinds, [ChangeKind::Resources, ChangeKind::Length]);
}
