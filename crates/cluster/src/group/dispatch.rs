//! Keeps every replica sampling at its own pace. It only decides what to send, and sends nothing.

mod demand;

use std::collections::{BTreeSet, HashMap, HashSet, VecDeque};
use std::mem::take;

use ferl_protocol::{Completion, Drawn, Generate, Progress, Request, Token};

use self::demand::{Demand, Lengths};

/// A burst is one `Request::Sample`: several decoding steps. A replica has this many outstanding,
/// so that it never waits for the driver between two.
const BURSTS_AHEAD: u64 = 2;

#[derive(Default)]
pub struct Dispatcher {
    /// A replica with this many unfinished samples is given no more.
    capacity: usize,
    /// The planned blocks of a replica's KV pool. One whose requests fill its pool is given no more.
    kv_blocks: usize,
    lengths: Lengths,
    replicas: Vec<Replica>,
    /// Requests wait here, and not behind a replica that may turn out to be slow.
    queue: VecDeque<Generate>,
    /// The ids in `queue`, so that cancelling any other request does not walk it.
    queued: HashSet<u64>,
    placed: HashMap<u64, Placed>,
    outbox: Vec<(usize, Request)>,
    /// The completions and tokens that have arrived since the last `advance`.
    arrived: Progress,
    drawn: Vec<Token>,
    /// While it is set, requests reach the replicas, but no burst does.
    pub is_paused: bool,
}

#[derive(Clone, Default)]
struct Replica {
    unfinished: usize,
    /// The KV blocks that its unfinished samples are expected to hold. Kept samples' blocks can be
    /// evicted, and do not count.
    blocks: usize,
    /// The blocks of its KV pool, as it last reported them.
    kv_blocks: Option<usize>,
    bursts_sent: u64,
    bursts_received: u64,
    /// Requests that are placed on this replica, and not yet in the outbox.
    unsent: Vec<Generate>,
}

/// A request that still has unfinished or kept samples on a replica.
struct Placed {
    replica: usize,
    /// The first burst that can report on it. An earlier one means a cancelled request of that id.
    first_burst: u64,
    demand: Demand,
    unfinished: BTreeSet<usize>,
    /// The samples that keep their keys and values, and have not been continued.
    kept: BTreeSet<usize>,
}

impl Dispatcher {
    pub fn new(replicas: usize, max_sequences: usize, kv_blocks: usize) -> Self {
        // A few more than run at once fill the slots that come free between two bursts.
        let capacity = max_sequences + max_sequences.div_ceil(8);
        Self {
            capacity,
            kv_blocks,
            replicas: vec![Replica::default(); replicas],
            ..Self::default()
        }
    }

    /// Forgets every request. Returns the cancellation to send to the replicas.
    pub fn reset(&mut self) -> Request {
        let requests = self.placed.keys().copied().collect();
        let replicas = vec![Replica::default(); self.replicas.len()];
        let Self { capacity, kv_blocks, lengths, .. } = *self;
        *self = Self { capacity, kv_blocks, lengths, replicas, ..Self::default() };
        Request::Cancel { requests }
    }

    pub fn submit(&mut self, request: Generate) {
        let continued = request.continues.and_then(|(id, sample)| {
            let placed = self.placed.get_mut(&id)?;
            placed.kept.remove(&sample);
            Some((id, placed.replica))
        });
        match continued {
            Some((id, replica)) => {
                self.forget_if_done(id);
                self.place(request, replica);
            }
            None => {
                self.queued.insert(request.id);
                self.queue.push_back(request);
            }
        }
    }

    pub fn cancel(&mut self, requests: &[u64]) {
        let ids = BTreeSet::from_iter(requests);
        if requests.iter().filter(|id| self.queued.remove(id)).count() > 0 {
            self.queue.retain(|request| !ids.contains(&request.id));
        }
        self.arrived.completions.retain(|completion| !ids.contains(&completion.request));
        self.arrived.tokens.retain(|token| !ids.contains(&token.request));
        let mut cancelled = vec![Vec::new(); self.replicas.len()];
        for id in requests {
            if let Some(Placed { replica, unfinished, demand, .. }) = self.placed.remove(id) {
                self.replicas[replica].unfinished -= unfinished.len();
                self.replicas[replica].blocks -= demand.blocks(unfinished.len());
                cancelled[replica].push(*id);
            }
        }
        for (replica, requests) in cancelled.into_iter().enumerate() {
            if !requests.is_empty() {
                self.post(replica, Request::Cancel { requests });
            }
        }
    }

    pub fn cancel_sample(&mut self, request: u64, sample: usize) {
        if self.queued.contains(&request)
            && let Some(index) = self.queue.iter().position(|queued| queued.id == request)
        {
            let queued = self.queue.remove(index).expect("just found");
            self.place(queued, self.least_busy());
        }
        let Progress { completions, tokens, .. } = &mut self.arrived;
        completions.retain(|done| (done.request, done.sample) != (request, sample));
        tokens.retain(|token| (token.request, token.sample) != (request, sample));
        if let Some(replica) = self.finish(request, sample) {
            self.post(replica, Request::CancelSample { request, sample });
        }
    }

    /// Takes a replica's reply to its oldest burst.
    pub fn receive(&mut self, replica: usize, progress: Progress) {
        let burst = self.replicas[replica].bursts_received;
        self.replicas[replica].bursts_received += 1;
        if progress.kv_blocks.is_some() {
            self.replicas[replica].kv_blocks = progress.kv_blocks;
        }
        let is_wanted = |request: u64, sample: usize| {
            self.placed.get(&request).is_some_and(|placed| {
                placed.replica == replica
                    && placed.first_burst <= burst
                    && placed.unfinished.contains(&sample)
            })
        };
        let Progress { mut completions, mut tokens, .. } = progress;
        tokens.retain(|token| is_wanted(token.request, token.sample));
        completions.retain(|done| is_wanted(done.request, done.sample));
        for done in &completions {
            self.lengths.add(done.tokens.len());
            self.finish(done.request, done.sample);
        }
        self.arrived.tokens.extend(tokens);
        self.arrived.completions.extend(completions);
    }

    /// Places what there is room for, and keeps the replicas that have work supplied with bursts.
    pub fn refill(&mut self) {
        while self.has_room(self.least_busy())
            && let Some(request) = self.queue.pop_front()
        {
            self.place(request, self.least_busy());
        }
        for index in 0..self.replicas.len() {
            self.post_unsent(index);
            let replica = &mut self.replicas[index];
            while !self.is_paused
                && replica.unfinished > 0
                && replica.bursts_sent < replica.bursts_received + BURSTS_AHEAD
            {
                replica.bursts_sent += 1;
                self.outbox.push((index, Request::Sample {}));
            }
        }
    }

    /// What to send to which replica, in order.
    pub fn take_outbox(&mut self) -> Vec<(usize, Request)> {
        take(&mut self.outbox)
    }

    /// The prompts that no replica has been given yet.
    pub fn queued_prompts(&self) -> impl Iterator<Item = &[u32]> {
        self.queue.iter().map(|request| &request.prompt[..])
    }

    pub fn has_progress(&self) -> bool {
        !self.arrived.completions.is_empty() || !self.arrived.tokens.is_empty()
    }

    pub fn advance(&mut self) -> Vec<Completion> {
        let Progress { completions, tokens, .. } = take(&mut self.arrived);
        self.drawn.extend(tokens);
        completions
    }

    pub fn take_drawn(&mut self) -> Drawn {
        let is_running = self.replicas.iter().any(|replica| replica.unfinished > 0);
        let has_more = is_running || !self.queue.is_empty() || self.has_progress();
        Drawn { tokens: take(&mut self.drawn), has_more }
    }

    /// The last request may overfill a replica, so an idle one takes a request of any size.
    fn has_room(&self, replica: usize) -> bool {
        let Replica { unfinished, blocks, kv_blocks, .. } = self.replicas[replica];
        let pool = kv_blocks.unwrap_or(self.kv_blocks);
        unfinished == 0 || (unfinished < self.capacity && blocks < pool)
    }

    /// The replica with the fewest KV blocks, among those that have room if any has.
    fn least_busy(&self) -> usize {
        let load = |&replica: &usize| (!self.has_room(replica), self.replicas[replica].blocks);
        (0..self.replicas.len()).min_by_key(load).expect("a replica")
    }

    fn place(&mut self, request: Generate, index: usize) {
        self.queued.remove(&request.id);
        let replica = &mut self.replicas[index];
        let unfinished = BTreeSet::from_iter(0..request.streams.len());
        let kept = if request.keep { unfinished.clone() } else { BTreeSet::new() };
        let demand = self.lengths.demand(&request);
        replica.unfinished += unfinished.len();
        replica.blocks += demand.blocks(unfinished.len());
        let placed =
            Placed { replica: index, first_burst: replica.bursts_sent, demand, unfinished, kept };
        self.placed.insert(request.id, placed);
        replica.unsent.push(request);
    }

    /// Returns the sample's replica, if it was unfinished.
    fn finish(&mut self, request: u64, sample: usize) -> Option<usize> {
        let placed = self.placed.get_mut(&request)?;
        let replica = placed.unfinished.remove(&sample).then_some(placed.replica)?;
        let left = placed.unfinished.len();
        self.replicas[replica].unfinished -= 1;
        self.replicas[replica].blocks -=
            placed.demand.blocks(left + 1) - placed.demand.blocks(left);
        self.forget_if_done(request);
        Some(replica)
    }

    fn forget_if_done(&mut self, request: u64) {
        let placed = &self.placed[&request];
        if placed.unfinished.is_empty() && placed.kept.is_empty() {
            self.placed.remove(&request);
        }
    }

    fn post(&mut self, replica: usize, request: Request) {
        self.post_unsent(replica);
        self.outbox.push((replica, request));
    }

    fn post_unsent(&mut self, replica: usize) {
        let requests = take(&mut self.replicas[replica].unsent);
        if !requests.is_empty() {
            self.outbox.push((replica, Request::Submit { requests }));
        }
    }
}

#[cfg(test)]
mod tests;
