//! What a collection is asked for, and what it returns.

use std::ops::{ControlFlow, Range};
use std::rc::Rc;

use ferl_base::{Error, Result, Stream};
use ferl_protocol::SamplingParams;

use super::backlog::Quota;
use crate::episode::{Counter, EpisodeStats};
use crate::failures::Failures;
use crate::filter::{Dropped, Filter};
use crate::group::{EpisodeGroup, IndexedPrompt};

#[derive(Clone)]
pub struct Sampling {
    pub params: SamplingParams,
    /// The number of responses to each prompt.
    pub samples: usize,
    /// The random stream, which is keyed by a prompt's index and then by the sample's.
    pub random: Stream,
    pub greedy_baseline: bool,
}

impl Sampling {
    /// The episodes of a group. The last is the greedy one, if there is one.
    pub(super) fn slots(&self) -> usize {
        self.samples + usize::from(self.greedy_baseline)
    }
}

/// The batch that one collection is to fill.
pub struct BatchSpec {
    pub quota: Quota,
    pub sampling: Sampling,
    pub filter: Option<Filter>,
    /// The most prompts in flight. It bounds the memory, and the work of each sampler step.
    pub max_in_flight: usize,
    pub prompts: Prompts,
}

/// Gives the prompts of a range of draws.
pub type Prompts = Rc<dyn Fn(Range<u64>) -> Result<Vec<IndexedPrompt>>>;

/// Is told how many responses are scored, and how many are wanted. It may stop the collection.
pub type Progress<'a> = &'a dyn Fn(usize, usize) -> ControlFlow<()>;

#[derive(Default)]
pub struct Collected {
    /// In prompt order. Fewer than were wanted only if `max_prompts` was reached.
    /// [`Collector::stream`](super::Collector::stream) leaves it empty.
    pub groups: Vec<EpisodeGroup>,
    /// How long each of `groups` took from its start to its last score, in any order. One from a
    /// checkpoint has no entry.
    pub seconds: Vec<f64>,
    pub(super) kept: usize,
    pub dropped: Vec<Dropped>,
    /// The epoch of the last prompt that was used.
    pub epoch: usize,
    /// The unscored responses of the kept and the dropped groups.
    pub failures: Failures,
    /// The statistics of the kept and the dropped groups' episodes, except single-turn ones.
    /// Episodes that differ only in their counts of events are summed into one.
    pub episode_stats: Vec<EpisodeStats>,
    /// For each group of a checkpoint that does not fit its row: the row's location, and why.
    pub unrestored: Vec<(String, Error)>,
}

impl Collected {
    /// How many prompts were used up.
    pub fn prompts_used(&self) -> usize {
        self.kept + self.dropped.len()
    }

    pub(super) fn add_stats(&mut self, stats: &EpisodeStats) {
        fn kind(stats: &EpisodeStats) -> (bool, Option<&String>) {
            (stats.has_tools, stats.tool_failure.as_ref().map(|(tool, _)| tool))
        }
        match self.episode_stats.iter_mut().find(|sum| kind(sum) == kind(stats)) {
            Some(sum) => Counter::ALL.iter().for_each(|&(of, _)| sum.add(of, stats.count(of))),
            None => self.episode_stats.push(stats.clone()),
        }
    }
}
