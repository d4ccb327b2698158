use serde_json::json;

use super::*;
use crate::{Alert, Alerts, Metrics};

/// A step of one second, with the same backlog as any other.
fn step(workers: [u32; 2], per_node: u32, idle: [f64; 2]) -> Metrics {
    let metrics = [
        ("perf/learners", workers[0].into()),
        ("perf/samplers", workers[1].into()),
        ("perf/workers_per_node", per_node.into()),
        (LEARNERS_IDLE, idle[0]),
        (SAMPLERS_IDLE, idle[1]),
        ("timing_s/step", 1.0),
        ("fully_async/monitor/active_tasks_size", 8.0),
        ("fully_async/monitor/queue/mq_queue_size", 0.0),
    ];
    metrics.map(|(name, value)| (name.into(), value)).into()
}

fn with(mut metrics: Metrics, name: &str, value: f64) -> Metrics {
    metrics.insert(name.into(), value);
    metrics
}

fn raised(settings: &Value, steps: impl IntoIterator<Item = Metrics>) -> Vec<Alert> {
    let mut alerts = Alerts::new(settings);
    (1..).zip(steps).flat_map(|(step, metrics)| alerts.observe(step, &metrics)).collect()
}

/// The one alert, if any, of a run whose steps are all like this.
fn steady(settings: &Value, step: Metrics) -> Option<Alert> {
    let mut alerts = raised(settings, vec![step; 40]);
    assert!(alerts.len() <= 1, "{alerts:?}");
    alerts.pop()
}

fn advice(settings: &Value, step: Metrics) -> String {
    steady(settings, step).expect("an alert").advice
}

#[test]
fn the_idle_side_is_named_and_its_devices_go_to_the_other() {
    let settings = json!({"trainer": {"n_gpus_per_node": 6}, "rollout": {"n_gpus_per_node": 2}});
    let alert = steady(&settings, step([6, 2], 8, [0.8, 0.0])).unwrap();
    assert_eq!(
        alert.to_string(),
        "step 8: the learners are often idle: over 4 steps, 6 learners waited 80% of the time, and \
         2 samplers 0% (fully_async/trainer/idle_ratio)\nhint: set trainer.n_gpus_per_node=3 \
         rollout.n_gpus_per_node=5, if --dry-run shows that the models then fit"
    );
    let alert = steady(&Value::Null, step([1, 3], 4, [0.05, 0.9])).unwrap();
    assert!(alert.metric == SAMPLERS_IDLE && alert.finding.starts_with("the samplers"));
    assert!(alert.advice.contains("trainer.n_workers_per_node=3 rollout.n_workers_per_node=1"));
}

#[test]
fn a_side_gets_whole_nodes_or_the_same_part_of_each() {
    let settings =
        json!({"trainer": {"nnodes": 2, "n_gpus_per_node": 8}, "rollout": {"nnodes": 2}});
    let sizes = |idle| advice(&settings, step([16, 16], 8, [idle, 0.0])).replace("n_gpus_", "");
    let whole = "set trainer.nnodes=1 trainer.per_node=8 rollout.nnodes=3 rollout.per_node=8,";
    assert!(sizes(0.67).starts_with(whole));
    let parts = "set trainer.nnodes=4 trainer.per_node=1 rollout.nnodes=4 rollout.per_node=7,";
    assert!(sizes(0.9).starts_with(parts));

    let unequal = with(step([8, 4], 0, [0.75, 0.0]), "perf/workers_per_node", f64::NAN);
    assert!(advice(&settings, unequal).contains("4 learners and 8 samplers"));
}

#[test]
fn a_tensor_split_that_is_in_use_is_kept() {
    let split = |size| json!({"actor": {"tensor_model_parallel_size": size}});
    let learners = |size| advice(&split(size), step([6, 2], 8, [0.8, 0.0]));
    assert!(learners(2).starts_with("set trainer.n_workers_per_node=4 "));
    assert!(learners(4).starts_with("set trainer.n_workers_per_node=3 "));
}

#[test]
fn a_side_of_one_worker_is_not_asked_to_give_it_up() {
    for idle in [[0.8, 0.0], [0.0, 0.8]] {
        assert!(advice(&Value::Null, step([1, 1], 2, idle)).contains("colocate_async"));
    }
    assert_eq!(steady(&Value::Null, step([7, 1], 8, [0.0, 0.95])), None);
}

/// Whatever the work, the sizes use the same workers, and a run that takes them is not moved again.
#[test]
fn following_the_advice_shortens_the_step_and_settles_the_sizes() {
    let mut followed = 0;
    for (learners, tenths) in (1..8).flat_map(|it| (1..60).map(move |tenths| (it, tenths))) {
        let work = [1.0, f64::from(tenths) / 10.0];
        let run = |workers: [u32; 2]| {
            let times = [0, 1].map(|side| work[side] / f64::from(workers[side]));
            let time = times[0].max(times[1]);
            let alert = steady(&Value::Null, step(workers, 8, times.map(|it| 1.0 - it / time)));
            let advice = alert.map(|it| it.advice).unwrap_or_default();
            let sizes = advice.split(['=', ' ', ',']).filter_map(|it| it.parse().ok());
            (time, <[u32; 2]>::try_from(Vec::from_iter(sizes)).ok())
        };
        if let (before, Some(advised)) = run([learners, 8 - learners]) {
            let (after, again) = run(advised);
            assert_eq!((advised[0] + advised[1], again), (8, None));
            assert!(after < 0.81 * before);
            followed += 1;
        }
    }
    assert!(followed > 100);
}

#[test]
fn where_both_sides_wait_each_mode_is_told_its_key_for_more_prompts() {
    let mode = |name| json!({"trainer": {"v1": {"trainer_mode": name}}, "async_training": {"partial_rollout": null}});
    for (settings, key) in [
        (mode("separate_async"), "raise trainer.v1.separate_async.num_warmup_batches"),
        (mode("sync"), "set trainer.v1.trainer_mode=separate_async"),
        (json!({"async_training": {"require_batches": 1}}), "async_training.staleness_threshold"),
    ] {
        let alert = steady(&settings, step([2, 6], 8, [0.4, 0.9])).unwrap();
        assert!(alert.finding.starts_with("both sides") && alert.advice.contains(key), "{alert}");
        assert!(!alert.advice.contains("per_node"));
    }
}

#[test]
fn samplers_that_are_busy_with_few_responses_first_get_more() {
    let settings = |n| json!({"data": {"train_batch_size": 8}, "rollout": {"n": n}});
    let advice = |n, idle| advice(&settings(n), step([4, 4], 8, idle));
    let few = advice(4, [0.8, 0.0]);
    assert!(few.contains("about 16 responses") && few.contains("rollout.n_workers_per_node=6"));
    assert!(advice(64, [0.8, 0.0]).starts_with("set "));
    assert!(advice(4, [0.0, 0.8]).starts_with("set "));
}

#[test]
fn a_sound_run_gets_none_as_its_backlog_fills_and_drains() {
    let sound = step([4, 4], 8, [0.05, 0.2]);
    let first = with(step([4, 4], 8, [0.99, 0.0]), "timing_s/step", 100.0);
    let backlog = |metrics: &Metrics, batches: u32| {
        with(metrics.clone(), "fully_async/monitor/queue/mq_queue_size", batches.into())
    };
    let drain = (0..20).rev().map(|batches| backlog(&step([4, 4], 8, [0.0, 1.0]), batches));
    let steps = [backlog(&first, 20)].into_iter().chain(vec![backlog(&sound, 20); 20]);
    assert_eq!(raised(&Value::Null, steps.chain(drain)), []);
}

#[test]
fn the_time_to_move_weights_is_neither_sides_work() {
    let idle_samplers = step([4, 4], 8, [0.0, 0.75]);
    assert!(steady(&Value::Null, idle_samplers.clone()).is_some());
    assert_eq!(
        steady(&Value::Null, with(idle_samplers, "timing_s/sync_rollout_weights", 0.7)),
        None
    );
}

#[test]
fn shares_are_taken_over_whole_periods_between_publications() {
    let settings = json!({"async_training": {"trigger_parameter_sync_step": 24}});
    let period = [vec![step([4, 4], 8, [0.0, 0.0]); 16], vec![step([4, 4], 8, [0.0, 0.9]); 8]];
    assert_eq!(raised(&settings, period.concat().into_iter().cycle().take(100)), []);
    let alerts = raised(&settings, vec![step([4, 4], 8, [0.0, 0.9]); 60]);
    assert!(matches!(&alerts[..], [one] if one.step == 48));
}

#[test]
fn steps_of_shared_devices_or_of_other_sizes_are_no_evidence() {
    let mut shared = step([4, 4], 8, [0.8, 0.2]);
    shared.retain(|name, _| !name.starts_with("perf/"));
    assert_eq!(steady(&Value::Null, shared), None);
    let resized = [vec![step([6, 2], 8, [0.8, 0.0]); 7], vec![step([3, 5], 8, [0.0, 0.0]); 9]];
    assert_eq!(raised(&Value::Null, resized.concat()), []);
}
