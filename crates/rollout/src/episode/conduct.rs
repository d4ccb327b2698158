//! What happened in an episode, besides its tokens.

use ferl_reward::Failure;

/// What is counted.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Event {
    ToolCall,
    MalformedCall,
    UnknownTool,
    ToolException,
    ToolTimeout,
    /// A call of any plug-in that was under way when its process or its MCP server was lost.
    LostCall,
    /// A call beyond `max_parallel_calls`.
    IgnoredCall,
    /// The template shows an earlier turn otherwise than it was drawn. Once for an episode.
    RewrittenHistory,
    /// A token that went through the sampler again, after it was evicted.
    RecomputedToken,
    /// A custom loop marked a token as the model's that it had not drawn there.
    UnsampledToken,
}

impl Event {
    /// Each with its name in the metrics.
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
pub struct Conduct {
    /// The model's turns.
    pub(crate) replies: usize,
    /// A custom loop's own count.
    pub(crate) reported_turns: Option<usize>,
    counts: [usize; Event::ALL.len()],
    /// An environment's reward for each turn, after the index of its last among the own tokens.
    pub turn_rewards: Vec<(usize, f64)>,
    /// Whether `tool_agent` had any to offer.
    pub has_tools: bool,
    /// The first tool that failed, and how.
    pub tool_failure: Option<(String, Failure)>,
}

impl Conduct {
    pub fn count(&self, event: Event) -> usize {
        self.counts[event as usize]
    }

    pub(crate) fn add(&mut self, event: Event, count: usize) {
        self.counts[event as usize] += count;
    }

    /// As verl counts them: the prompt, the model's turns, and those between.
    pub fn turns(&self) -> usize {
        self.reported_turns.unwrap_or(2 * self.replies)
    }
}
