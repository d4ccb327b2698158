//! The rule for devices that are badly divided between learners and samplers.
//!
//! It takes each side's work to be spread evenly over its workers, so that a step lasts as long as
//! the slower side needs, plus the time to move the weights.

#[cfg(test)]
mod tests;

use ferl_base::count;
use serde_json::Value;

use super::window::Window;
use super::{Finding, found};

pub(super) const LEARNERS_IDLE: &str = "fully_async/trainer/idle_ratio";
pub(super) const SAMPLERS_IDLE: &str = "fully_async/rollouter/idle_ratio";

/// A remedy is worth a warning if it would cut a step to this share of its time.
const WORTHWHILE: f64 = 0.8;

/// The steps that the rule reads: two spans, which must agree, so that no odd step decides. The
/// first step is one, since the learners wait through it for a whole batch.
pub(super) fn steps_read(settings: &Value) -> usize {
    2 * span(settings)
}

/// Whole periods from one publication to the next, within which the sides' shares rise and fall.
fn span(settings: &Value) -> usize {
    let period = settings["async_training"]["trigger_parameter_sync_step"].as_u64();
    4usize.next_multiple_of(period.unwrap_or(1).clamp(1, 1024) as usize)
}

pub(super) fn idle_side(metric: &str, window: &Window, settings: &Value) -> Option<Finding> {
    let span = span(settings);
    let [now, before] = [0, span].map(|age| Usage::over(window, age, span));
    let (now, before) = (now?, before?);
    // The last steps of a run start no prompts, so the samplers are meant to be idle in them.
    if now.backlog < before.backlog || now.workers != before.workers {
        return None;
    }
    before.advice(metric, settings)?;
    let advice = now.advice(metric, settings)?;
    let [learners, samplers] = now.idle.map(|share| 100.0 * share);
    let side = if metric == LEARNERS_IDLE { "learners" } else { "samplers" };
    let who = if now.are_both_idle() { "both sides".into() } else { format!("the {side}") };
    let finding = format!(
        "{who} are often idle: over {span} steps, {} waited {learners:.0}% of the time, and {} \
         {samplers:.0}%",
        count(now.workers[0], "learner"),
        count(now.workers[1], "sampler"),
    );
    found(finding, advice)
}

/// How the devices were used over some steps. Each pair is the learners' and the samplers'.
struct Usage {
    workers: [usize; 2],
    /// The share of the time in which the side waited.
    idle: [f64; 2],
    /// The share in which weights moved. The learners count as busy then, and the samplers as idle.
    moving: f64,
    /// Of both sides together. `None` if it is not the same on every node.
    workers_per_node: Option<usize>,
    /// The groups that were started and not trained after the last of the steps.
    backlog: f64,
}

/// For the learners and for the samplers, the nodes and the workers on each.
type Division = [(usize, usize); 2];

impl Usage {
    /// Of `steps` steps, the newest of which is `age` steps ago.
    fn over(window: &Window, age: usize, steps: usize) -> Option<Self> {
        let series = |name| Some(window.last(age + steps, name)?.split_off(age));
        let newest = |name| Some(series(name)?[0]);
        let workers = [newest("perf/learners")? as usize, newest("perf/samplers")? as usize];
        let seconds = series("timing_s/step")?;
        let total: f64 = seconds.iter().sum();
        let idle = |name| {
            let waits = series(name)?.into_iter().zip(&seconds).map(|(share, of)| share * of);
            Some(waits.sum::<f64>() / total)
        };
        let moves = window.recent(age + steps).skip(age);
        let moves = moves.filter_map(|step| step.get("timing_s/sync_rollout_weights"));
        Some(Self {
            workers,
            idle: [idle(LEARNERS_IDLE)?, idle(SAMPLERS_IDLE)?],
            moving: moves.sum::<f64>() / total,
            workers_per_node: newest("perf/workers_per_node").map(|it| it as usize),
            backlog: newest("fully_async/monitor/active_tasks_size")?
                + newest("fully_async/monitor/queue/mq_queue_size")?,
        })
        // Metrics are read from a file too, and the search for a division must stay short.
        .filter(|_| workers.iter().all(|count| (1..=1 << 20).contains(count)))
    }

    /// The share of the time in which each side did its own work.
    fn busy(&self) -> [f64; 2] {
        [1.0 - self.idle[0] - self.moving, 1.0 - self.idle[1]]
    }

    fn are_both_idle(&self) -> bool {
        self.busy().iter().all(|share| share + self.moving < 0.7)
    }

    /// What to change, if `metric` is that of the side which waits too much.
    fn advice(&self, metric: &str, settings: &Value) -> Option<String> {
        let learners_wait = self.are_both_idle() || self.busy()[0] < self.busy()[1];
        if learners_wait != (metric == LEARNERS_IDLE) {
            return None;
        }
        let ahead = more_prompts_ahead(settings);
        if self.are_both_idle() {
            let cause = "the sides wait for each other, or for tools and rewards";
            return Some(format!("{cause}, so no other division helps: {ahead}"));
        }
        // This is the time with no device idle, as when the sides share them all.
        let least = (self.work(0) + self.work(1)) / self.total() as f64;
        let is_worthwhile = |time: f64| {
            time + self.moving <= WORTHWHILE * (self.time_with(self.workers) + self.moving)
        };
        if !is_worthwhile(least) {
            return None;
        }
        let remedy = match self.workers_per_node {
            Some(per_node) => (self.best_division(per_node, settings))
                .filter(|&division| is_worthwhile(self.time_with(sizes(division))))
                .map_or_else(share_devices, |division| set_sizes(division, settings)),
            None => {
                let samplers = ((self.work(1) / least).round() as usize).clamp(1, self.total() - 1);
                format!(
                    "divide the workers as near to {} and {} as the nodes allow",
                    count(self.total() - samplers, "learner"),
                    count(samplers, "sampler")
                )
            }
        };
        Some(match self.small_sampling_batch(settings).filter(|_| learners_wait) {
            Some(responses) => format!(
                "a sampler has only about {responses:.0} responses at once, and more would cost it \
                 little, so first {ahead}. If the learners still wait, {remedy}"
            ),
            None => remedy,
        })
    }

    fn total(&self) -> usize {
        self.workers[0] + self.workers[1]
    }

    /// How many of its workers a side would keep busy all the time.
    fn work(&self, side: usize) -> f64 {
        self.busy()[side] * self.workers[side] as f64
    }

    /// The time of the slower side with that many workers, as a share of the present step's.
    fn time_with(&self, [learners, samplers]: [usize; 2]) -> f64 {
        (self.work(0) / learners as f64).max(self.work(1) / samplers as f64)
    }

    /// Of those that give each side whole nodes, or else the same part of every node.
    fn best_division(&self, per_node: usize, settings: &Value) -> Option<Division> {
        let nodes = self.total().checked_div(per_node).filter(|&nodes| nodes > 0)?;
        let whole = (1..nodes).map(|given| [(nodes - given, per_node), (given, per_node)]);
        let parts = (1..per_node).map(|given| [(nodes, per_node - given), (nodes, given)]);
        // A tensor-parallel size that is in use may be what lets the model fit.
        let keeps_split = |side: usize, section: &str, per_node: usize| {
            let size = settings[section]["tensor_model_parallel_size"].as_u64().unwrap_or(1);
            per_node.is_multiple_of(size as usize)
                || !self.workers[side].is_multiple_of(size as usize)
        };
        (whole.chain(parts))
            .filter(|it| keeps_split(0, "actor", it[0].1) && keeps_split(1, "rollout", it[1].1))
            .min_by(|&a, &b| self.time_with(sizes(a)).total_cmp(&self.time_with(sizes(b))))
    }

    /// The responses that a sampler has at once, if they are so few that a pass over them is bound
    /// by reading the weights. It is then busy, and yet further samplers would gain little.
    fn small_sampling_batch(&self, settings: &Value) -> Option<f64> {
        let (rollout, batch) = (&settings["rollout"], &settings["data"]["train_batch_size"]);
        let responses = (self.backlog + batch.as_f64()?) * rollout["n"].as_f64()?;
        let each = responses / self.workers[1] as f64;
        (each < rollout["max_num_seqs"].as_f64().unwrap_or(256.0) / 4.0).then_some(each)
    }
}

fn sizes(division: Division) -> [usize; 2] {
    division.map(|(nodes, per_node)| nodes * per_node)
}

/// In the keys that the run itself uses.
fn set_sizes(division: Division, settings: &Value) -> String {
    const SECTIONS: [&str; 2] = ["trainer", "rollout"];
    let is_set = |key| SECTIONS.iter().any(|section| settings[section][key].as_u64() > Some(0));
    let counts_gpus = is_set("n_gpus_per_node") && !is_set("n_workers_per_node");
    let key = if counts_gpus { "n_gpus_per_node" } else { "n_workers_per_node" };
    let mut overrides = Vec::new();
    for (section, (nodes, per_node)) in SECTIONS.into_iter().zip(division) {
        if settings[section]["nnodes"].as_u64().unwrap_or(1) != nodes as u64 {
            overrides.push(format!("{section}.nnodes={nodes}"));
        }
        overrides.push(format!("{section}.{key}={per_node}"));
    }
    format!("set {}, if --dry-run shows that the models then fit", overrides.join(" "))
}

fn share_devices() -> String {
    "let both sides use all the devices in turn, in the mode colocate_async (docs/async.md), since \
     no division of these is much better"
        .into()
}

fn more_prompts_ahead(settings: &Value) -> String {
    let mut fully_async = settings["async_training"].as_object().into_iter().flatten();
    let change = if fully_async.any(|(_, value)| !value.is_null()) {
        "raise async_training.staleness_threshold"
    } else if settings["trainer"]["v1"]["trainer_mode"] == "separate_async" {
        "raise trainer.v1.separate_async.num_warmup_batches"
    } else {
        // One step off has no key for it.
        "set trainer.v1.trainer_mode=separate_async trainer.v1.separate_async.num_warmup_batches=2"
    };
    let bound = "trainer.v1.sampler.max_off_policy_threshold";
    format!("sample more prompts ahead ({change}, and keep {bound} well above that)")
}
