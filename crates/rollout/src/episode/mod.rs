//! One sample while it is collected: any number of turns, within one budget of tokens.

mod history;
mod requests;
mod stats;
#[cfg(test)]
pub(crate) mod testing;
#[cfg(test)]
mod tests;
mod trajectory;

use std::cell::{RefCell, RefMut};
use std::collections::HashMap;
use std::sync::Arc;

use ferl_base::Stream;
use ferl_media::{Lease, MediaStore, is_visual};
use ferl_protocol::{Completion, Finish, SamplingParams, Token, TokenData};

pub use self::history::{ChatPrompt, History};
pub use self::requests::Listener;
pub(crate) use self::requests::RequestQueue;
use self::requests::{RequestHandle, SampleRequest};
pub use self::stats::{Counter, EpisodeStats};
use self::trajectory::common_start;
pub use self::trajectory::{TokenPath, Trajectory};

pub(crate) struct Episode<'a> {
    queue: &'a RequestQueue,
    /// `None` if the model reads only text.
    store: Option<&'a MediaStore>,
    /// Identifies the group, whose equal requests are merged.
    group: u64,
    /// Its `max_tokens` is the budget of the whole episode.
    pub params: SamplingParams,
    random: Stream,
    /// The same for all episodes of a group, so that they begin alike.
    pub seed: u64,
    state: RefCell<State<'a>>,
}

#[derive(Default)]
struct State<'a> {
    trajectory: Trajectory,
    stats: EpisodeStats,
    /// The latest turn of each branch. A new turn replaces the turns that its prompt extends.
    kept: Vec<Kept<'a>>,
    /// How often each prompt has been sampled from, by the prompt's keyed stream.
    repeats: HashMap<Stream, u64>,
    /// The number of turns that have begun.
    begun: usize,
}

/// A turn whose keys and values the sampler keeps.
struct Kept<'a> {
    turn: Turn<'a>,
    /// The response but for its last token, which has not been through the model.
    computed: Vec<u32>,
}

impl Kept<'_> {
    fn len(&self) -> usize {
        self.turn.prompt.len() + self.computed.len()
    }

    /// How many of the first tokens of `ids` the sampler has computed for this turn.
    fn shares(&self, ids: &[u32]) -> usize {
        common_start(&[&self.turn.prompt, &self.computed], ids)
    }
}

/// One of the model's responses, from when it is requested.
pub(crate) struct Turn<'a> {
    number: usize,
    handle: RequestHandle<'a>,
    prompt: Arc<[u32]>,
    /// How many of the prompt's first tokens earlier turns have computed.
    known: usize,
    /// The episode's stream, keyed by each token of the prompt in turn.
    key: Stream,
}

impl<'a> Episode<'a> {
    /// `random` is the group's stream.
    pub fn new(
        queue: &'a RequestQueue,
        store: Option<&'a MediaStore>,
        params: SamplingParams,
        random: Stream,
        sample: usize,
    ) -> Self {
        let (group, seed) = (random.bits(u64::MAX), random.bits(u64::MAX - 1) >> 32);
        let random = random.child(sample as u64);
        Self { queue, store, group, params, random, seed, state: RefCell::default() }
    }

    /// A seed for the plug-ins' global generators. Unlike `seed`, it differs within a group.
    pub fn own_seed(&self) -> u64 {
        self.random.bits(u64::MAX)
    }

    pub fn stats(&self) -> RefMut<'_, EpisodeStats> {
        RefMut::map(self.state.borrow_mut(), |state| &mut state.stats)
    }

    pub fn trajectory(&self) -> RefMut<'_, Trajectory> {
        RefMut::map(self.state.borrow_mut(), |state| &mut state.trajectory)
    }

    /// How many tokens the budget leaves for a response to `prompt`. None cuts the episode off.
    pub fn token_budget(&self, prompt: &[u32]) -> Option<usize> {
        let mut trajectory = self.trajectory();
        let used = trajectory.length + trajectory.new_tokens(prompt);
        let token_budget =
            self.params.max_tokens.checked_sub(used).filter(|&token_budget| token_budget > 0);
        trajectory.is_cut_off |= token_budget.is_none();
        token_budget
    }

    /// Samples the only response of an episode.
    pub async fn sample_once(&self, prompt: &[u32]) {
        let request = self.request(prompt.into(), self.params.clone());
        let (prompt, key) = (request.prompt.clone(), request.stream);
        self.finish(Turn { number: 0, handle: self.queue.submit(request), prompt, known: 0, key })
            .await;
    }

    /// Samples a response that a later turn may continue.
    pub async fn sample(&self, prompt: Arc<[u32]>, params: SamplingParams) -> Completion {
        self.finish(self.begin(prompt, params, None)).await
    }

    /// The items in `prompt` must be leased. From here on, the trajectory leases them too.
    pub fn begin(
        &self,
        prompt: Arc<[u32]>,
        params: SamplingParams,
        listener: Option<Listener>,
    ) -> Turn<'a> {
        let state = &mut *self.state.borrow_mut();
        let reusable = &prompt[..prompt.len() - 1];
        let shared = state.kept.iter().map(|kept| (kept.shares(reusable), &kept.turn));
        let best = shared.max_by_key(|(known, turn)| (*known, turn.handle.id));
        // Keyed by the prompt, since an agent's calls may arrive in any order.
        let (keyed, key) = match best {
            Some((known, turn)) if known >= turn.prompt.len() => (turn.prompt.len(), turn.key),
            _ => (0, self.random),
        };
        let items = self.items_in(&prompt[keyed..]);
        let key = stable_keys(&prompt[keyed..], &items).fold(key, Stream::child);
        state.trajectory.lease(items);
        let repeats = state.repeats.entry(key).or_default();
        *repeats += 1;
        let handle = self.queue.submit(SampleRequest {
            stream: key.child(*repeats),
            keep: true,
            continues: best.map(|(_, turn)| turn.handle.id),
            listener,
            ..self.request(prompt.clone(), params)
        });
        state.begun += 1;
        let known = best.map_or(0, |(known, _)| known);
        Turn { number: state.begun - 1, handle, prompt, known, key }
    }

    /// An item that nobody has leased is left for the sampler to report.
    fn items_in(&self, ids: &[u32]) -> Vec<Lease> {
        self.store.and_then(|store| store.leases_in(ids).ok()).unwrap_or_default()
    }

    fn request(&self, prompt: Arc<[u32]>, params: SamplingParams) -> SampleRequest {
        let (group, stream) = (self.group, self.random);
        SampleRequest {
            group,
            prompt,
            params,
            stream,
            keep: false,
            continues: None,
            listener: None,
        }
    }

    async fn finish(&self, mut turn: Turn<'a>) -> Completion {
        let completion = (&mut turn.handle.completion).await.expect("a turn that was not stopped");
        self.count_recomputed(&turn, &completion);
        let Completion { tokens, log_probs, entropies, weight_versions, finish, .. } = &completion;
        let data =
            TokenData { weight_versions: weight_versions.clone(), ..TokenData::sampled(log_probs) };
        self.record(turn, tokens, &data, entropies, Some(*finish));
        completion
    }

    /// Ends a streamed turn after `used_tokens`, the tokens that its listener has used.
    pub fn finish_at(&self, mut turn: Turn<'a>, used_tokens: &[Token]) {
        if let Ok(completion) = turn.handle.completion.try_recv() {
            self.count_recomputed(&turn, &completion);
        }
        turn.handle.stop();
        if let Some(last) = used_tokens.last() {
            let columns = used_tokens.iter().map(|token| (token.id, token.log_prob, token.entropy));
            let (tokens, log_probs, entropies): (Vec<_>, Vec<_>, Vec<_>) = columns.collect();
            let weight_versions = used_tokens.iter().map(|token| token.weight_version).collect();
            let data = TokenData { weight_versions, ..TokenData::sampled(&log_probs) };
            self.record(turn, &tokens, &data, &entropies, last.finish);
        }
    }

    /// A turn that shares its prompt computes less than is new to its episode. That saving must not
    /// hide what the sampler knows it has computed twice.
    fn count_recomputed(&self, turn: &Turn, completion: &Completion) {
        let new = turn.prompt.len() - turn.known + completion.tokens.len() - 1;
        let recomputed = completion.computed.saturating_sub(new).max(completion.recomputed);
        self.stats().add(Counter::RecomputedToken, recomputed);
    }

    fn record(
        &self,
        turn: Turn<'a>,
        tokens: &[u32],
        data: &TokenData,
        entropies: &[f32],
        finish: Option<Finish>,
    ) {
        let State { trajectory, stats, kept, .. } = &mut *self.state.borrow_mut();
        trajectory.add(turn.number, &turn.prompt, tokens, data);
        trajectory.entropies.extend(entropies);
        if trajectory.paths.last().is_some_and(|path| path.last_turn == turn.number) {
            trajectory.is_cut_off = finish == Some(Finish::Length);
        }
        stats.replies += 1;
        kept.retain(|earlier| earlier.shares(&turn.prompt) < earlier.len());
        kept.push(Kept { turn, computed: tokens[..tokens.len() - 1].to_vec() });
    }

    pub fn end(self) -> (Trajectory, EpisodeStats) {
        let State { trajectory, stats, .. } = self.state.into_inner();
        (trajectory, stats)
    }
}

/// A number for each id that is the same in every run, which a visual id is not. `items` are those
/// in `ids`, in order.
fn stable_keys(ids: &[u32], items: &[Lease]) -> impl Iterator<Item = u64> {
    let mut visual = items.iter().flat_map(|item| {
        (0..item.ids.len() as u64).map(|offset| item.digest.bits().wrapping_add(offset))
    });
    ids.iter().map(move |&id| if is_visual(id) { visual.next().unwrap_or(0) } else { id.into() })
}
