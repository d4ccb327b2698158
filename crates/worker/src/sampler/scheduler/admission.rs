//! Starts waiting sequences, each from as many of its tokens as the cache holds.

use ferl_kernels::BLOCK_TOKENS;

use super::waiting::Position;
use super::{Scheduler, Sequence};
use crate::sampler::cache_manager::{Demand, Tables};

/// The fewest tokens that are worth a snapshot for other prompts. It costs memory, and those prompts
/// wait a pass for it.
const MIN_SHARED_TOKENS: usize = 2 * BLOCK_TOKENS;
/// A template that rewrites a reply may also drop this many of the tokens that opened it, such as
/// `<think>`.
const REPLY_OPENING_TOKENS: usize = 8;

/// What the cache holds of a waiting sequence.
struct Hit {
    /// The blocks from which it goes on.
    tables: Tables,
    /// The tokens in which it equals another sequence. Without a snapshot there, it computes them again.
    matched: usize,
    /// Whether it goes on from the end of its episode's last response.
    appends: bool,
    /// Whether it goes back from that response to a snapshot that no other sequence uses.
    supersedes: bool,
}

impl Scheduler {
    /// Starts a waiting sequence if there is room for it and its samples' first tokens.
    ///
    /// The first in line goes first, which leaves the fewest turns for the end. But once the pool is
    /// full, later turns overtake it, so that no more episodes are begun than keep the sampler busy.
    pub(super) fn admit(&mut self) -> bool {
        let Some(first) = self.waiting.first() else {
            return false;
        };
        if !self.has_rows_for(&self.waiting[first]) {
            return false;
        }
        let overtaking = self.waiting.first_later_turn();
        let index = overtaking.filter(|_| !self.has_blocks_for(first)).unwrap_or(first);
        if !self.has_rows_for(&self.waiting[index]) || self.awaits_snapshot(&self.waiting[index]) {
            return false;
        }
        while !self.has_blocks_for(index) {
            let next = &self.waiting[index];
            let spared = self.hit(next).tables.blocks(0).last().copied();
            if !self.cache.evict_superseded(spared)
                && !self.retained.evict(&mut self.cache, next.continues)
            {
                if !self.running.is_empty() {
                    return false;
                }
                break;
            }
        }
        let hit = self.hit(&self.waiting[index]);
        let (snapshots, Hit { tables, supersedes, .. }) = (self.snapshot_lengths(index, &hit), hit);
        let next = self.waiting.remove(index);
        self.cache.share(&tables);
        if let Some(name) = next.continues {
            self.retained.forget(&mut self.cache, name..=name);
        }
        let (id, planned) = (self.new_id(), tables.length..tables.length);
        self.running.push(Sequence { id, tables, snapshots, supersedes, planned, ..next });
        true
    }

    fn hit(&self, sequence: &Sequence) -> Hit {
        let tokens = sequence.reusable_tokens();
        let response = sequence.continues.and_then(|name| self.retained.get(name));
        // The usual later turn, which needs no search through its whole history.
        let whole = response.filter(|response| tokens.starts_with(&response.tokens));
        if let Some(tables) = whole.and_then(|it| it.tables.rewound(it.tokens.len())) {
            return Hit { matched: tables.length, tables, appends: true, supersedes: false };
        }
        let blocks = self.cache.cached_prefix(tokens);
        let (mut tables, mut matched) =
            (self.cache.resumable(&blocks), blocks.len() * BLOCK_TOKENS);
        if let Some(response) = response {
            let length = common_prefix(&response.tokens, tokens);
            let own = (response.tables.rewound(length))
                .unwrap_or_else(|| self.cache.resumable(response.tables.full_blocks(length)));
            matched = matched.max(length);
            if own.length >= tables.length {
                tables = own;
            }
        }
        let supersedes = response.is_some() && self.cache.is_private(&tables);
        Hit { tables, matched, appends: false, supersedes }
    }

    /// The lengths at which to take snapshots of a sequence that starts, in order.
    ///
    /// Where it parts from a cached prompt or from the next in line, others are likely to part too.
    /// And its next turn may rewrite the reply. If this turn rewrote nothing, an earlier snapshot
    /// serves: the turn that goes back to it takes a new one, so no token is computed again and again.
    fn snapshot_lengths(&self, index: Position, hit: &Hit) -> Vec<usize> {
        if !self.cache.has_bounded_groups() {
            return Vec::new();
        }
        let sequence = &self.waiting[index];
        let next = self.waiting.first_but(index).map_or(&[][..], Sequence::reusable_tokens);
        let mut branches = [hit.matched, common_prefix(sequence.reusable_tokens(), next)];
        branches.sort_unstable();
        let turn = (sequence.keep && !hit.appends)
            .then(|| sequence.prompt_len().saturating_sub(REPLY_OPENING_TOKENS));
        let start = hit.tables.length;
        let mut lengths = Vec::new();
        for length in branches.map(|length| length - length % BLOCK_TOKENS) {
            if length >= lengths.last().unwrap_or(&start) + MIN_SHARED_TOKENS {
                lengths.push(length);
            }
        }
        lengths.extend(turn.map(|length| length - length % BLOCK_TOKENS).filter(|&it| it > start));
        lengths.sort_unstable();
        lengths.dedup();
        lengths
    }

    /// Whether a running sequence is about to leave a snapshot that is worth `next`'s wait.
    fn awaits_snapshot(&self, next: &Sequence) -> bool {
        let pending =
            self.running.iter().flat_map(|it| it.snapshots.iter().map(|&len| &it.tokens[..len]));
        let shared = pending.filter(|prefix| next.reusable_tokens().starts_with(prefix));
        let longest = shared.map(<[u32]>::len).max();
        longest.is_some_and(|length| length >= self.hit(next).tables.length + MIN_SHARED_TOKENS)
    }

    fn has_rows_for(&self, next: &Sequence) -> bool {
        let samples = self.running.iter().chain([next]).map(|sequence| sequence.samples.len());
        samples.sum::<usize>() <= self.limits.max_sequences
    }

    fn has_blocks_for(&self, index: Position) -> bool {
        let (next, hit) = (&self.waiting[index], self.hit(&self.waiting[index]));
        let snapshots =
            self.snapshot_lengths(index, &hit).len().saturating_sub(hit.supersedes.into());
        let has_state = hit.appends || hit.supersedes;
        let next = Demand { tables: &hit.tables, has_state, snapshots, ..next.demand() };
        let demands = self.running.iter().map(Sequence::demand).chain([next]);
        self.cache.has_room(demands, self.limits.max_prefill_tokens)
    }
}

fn common_prefix(a: &[u32], b: &[u32]) -> usize {
    a.iter().zip(b).take_while(|(a, b)| a == b).count()
}
