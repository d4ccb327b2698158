//! An episode's statistics: its turns, its tool calls and what went wrong.

use ferl_plugins::Failure;

/// A kind of event that is counted for each episode.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Counter {
    ToolCall,
    MalformedCall,
    UnknownTool,
    ToolException,
    ToolTimeout,
    /// A call of any plug-in that was under way when its process or its MCP server was lost.
    LostCall,
    /// A call beyond `max_parallel_calls`.
    IgnoredCall,
    /// The chat template rewrote an earlier turn. It is counted at most once for an episode.
    RewrittenHistory,
    /// A token that went through the sampler again, after it was evicted or the weights changed.
    RecomputedToken,
    /// A custom loop marked a token as the model's that it had not sampled there.
    UnsampledToken,
}

impl Counter {
    /// Every counter, with its name in the metrics.
    pub const ALL: [(Self, &str); 10] = [
        (Self::ToolCall, "tool_calls"),
        (Self::MalformedCall, "malformed_calls"),
        (Self::UnknownTool, "unknown_tools"),
        (Self::ToolException, "tool_exceptions"),
        (Self::ToolTimeout, "tool_timeouts"),
        (Self::LostCall, "lost_calls"),
        (Self::IgnoredCall, "ignored_calls"),
        (Self::RewrittenHistory, "rewritten_histories"),
        (Self::RecomputedToken, "recomputed_tokens"),
        (Self::UnsampledToken, "unsampled_tokens"),
    ];
}

#[derive(Debug, Clone, Default)]
pub struct EpisodeStats {
    /// The number of the model's turns.
    pub(crate) replies: usize,
    /// The `num_turns` that a custom loop returned.
    pub(crate) reported_turns: Option<usize>,
    counts: [usize; Counter::ALL.len()],
    /// For each turn in an environment: its last token's index among the sampled ones, and its reward.
    pub turn_rewards: Vec<(usize, f64)>,
    /// Whether `tool_agent` offered the model any tool.
    pub has_tools: bool,
    /// The first tool that failed, and how.
    pub tool_failure: Option<(String, Failure)>,
}

impl EpisodeStats {
    pub fn count(&self, counter: Counter) -> usize {
        self.counts[counter as usize]
    }

    pub(crate) fn add(&mut self, counter: Counter, count: usize) {
        self.counts[counter as usize] += count;
    }

    /// verl's `num_turns`: the prompt, the model's turns, and the turns between those.
    pub fn turns(&self) -> usize {
        self.reported_turns.unwrap_or(2 * self.replies)
    }
}
