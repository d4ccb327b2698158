//! What a user is told about the course of multi-turn episodes.

use ferl_base::count;
use ferl_rollout::{Counter, EpisodeStats};

use crate::metrics::MetricsExt;
use crate::{Metrics, Reporter};

const NO_CALLS: &str = "no episode has called a tool so far. A call is read only as \
    <tool_call>{\"name\": ..., \"arguments\": {...}}</tool_call>, before the last turn; \
    if the model writes another form, ask for this one in the prompt or teach it with `ferl sft`";

/// Each kind of event that may harm training is explained the first time, and counted every time.
#[derive(Default)]
pub(super) struct EpisodeWarnings {
    explained: Vec<Counter>,
    failed_tools: Vec<String>,
    has_offered_tools: bool,
}

impl EpisodeWarnings {
    /// Returns the events' counts, as `PREFIX/NAME`. There are none if every row had a single turn.
    pub fn report(
        &mut self,
        episode_stats: &[EpisodeStats],
        prefix: &str,
        reporter: &dyn Reporter,
    ) -> Metrics {
        let mut metrics = Metrics::new();
        if episode_stats.is_empty() {
            return metrics;
        }
        for (counter, name) in Counter::ALL {
            let total = episode_stats.iter().map(|stats| stats.count(counter)).sum();
            metrics.set(format!("{prefix}/{name}"), total as f64);
            if let Some(text) =
                explain(counter, total).filter(|_| total > 0 && !self.explained.contains(&counter))
            {
                self.explained.push(counter);
                reporter
                    .warn(&format!("{text}. From here on it is only counted, as {prefix}/{name}"));
            }
        }
        if !self.has_offered_tools && episode_stats.iter().any(|stats| stats.has_tools) {
            self.has_offered_tools = true;
            if episode_stats.iter().all(|stats| stats.count(Counter::ToolCall) == 0) {
                reporter.warn(NO_CALLS);
            }
        }
        for (tool, failure) in episode_stats.iter().filter_map(|stats| stats.tool_failure.as_ref())
        {
            if !self.failed_tools.contains(tool) {
                self.failed_tools.push(tool.clone());
                reporter.warn(&format!(
                    "the tool `{tool}` failed, and the model was told so. Its later failures are only counted.\n{failure}"
                ));
            }
        }
        metrics
    }
}

fn explain(counter: Counter, total: usize) -> Option<String> {
    match counter {
        Counter::LostCall => Some(format!(
            "a tool process or an MCP server was lost with {} under way. \
             Such a call may have taken effect, so it fails unless its plug-in is marked `idempotent`",
            count(total, "call")
        )),
        Counter::RewrittenHistory => Some(format!(
            "in {} the chat template rewrites earlier turns, as by dropping their reasoning. \
             The model sees them as it sampled them unless rollout.multi_turn.use_inference_chat_template=true",
            count(total, "episode")
        )),
        Counter::UnsampledToken => Some(format!(
            "the agent loop's response_mask marks {} that the model did not sample after the ids before them. \
             An asynchronous run leaves them out of the loss. \
             To train on what was sampled, append the ids from `generate` as they are",
            count(total, "token")
        )),
        _ => None,
    }
}
