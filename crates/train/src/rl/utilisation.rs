//! The metrics of how an asynchronous step used its learners and samplers, under verl's names where
//! it has any. The alert for badly divided devices reads them.

use ferl_cluster::Topology;

use super::pipeline::Pipeline;
use crate::Metrics;
use crate::metrics::MetricsExt;

/// `timings` are those of the step that has just ended.
pub(super) fn describe(
    pipeline: &mut Pipeline,
    timings: &Metrics,
    topology: Option<Topology>,
) -> Metrics {
    let (collector, seconds) = (&mut pipeline.collector, timings["timing_s/step"]);
    let waited = timings["timing_s/gen"] + pipeline.drain_time.as_secs_f64();
    // The samplers' clock stops a moment after the step's.
    let sampled = collector.take_busy_time().as_secs_f64().min(seconds);
    let mut metrics = topology.map(sizes).unwrap_or_default();
    metrics.set("fully_async/trainer/idle_ratio", waited / seconds);
    metrics.set("fully_async/rollouter/idle_ratio", 1.0 - sampled / seconds);
    metrics.set("fully_async/monitor/active_tasks_size", collector.unfinished() as f64);
    metrics.set("fully_async/monitor/queue/mq_queue_size", collector.finished().count() as f64);
    metrics
}

/// The sizes of separate sides. The settings only ask for them, and may have been adapted.
fn sizes(topology: Topology) -> Metrics {
    let mut metrics = Metrics::new();
    if let Some(samplers) = topology.samplers {
        let per_node = topology.most_per_node();
        let is_even = per_node * topology.nodes() == topology.workers();
        metrics.set("perf/learners", topology.learners.workers() as f64);
        metrics.set("perf/samplers", samplers.workers() as f64);
        metrics.set("perf/workers_per_node", is_even.then_some(per_node as f64));
    }
    metrics
}
