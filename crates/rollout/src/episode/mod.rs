//! One sample while it is collected: any number of turns, within one budget of tokens.

mod conduct;
mod desk;
mod history;
#[cfg(test)]
pub(crate) mod testing;
#[cfg(test)]
mod tests;
mod transcript;

use std::cell::{RefCell, RefMut};
use std::collections::HashMap;
use std::sync::Arc;

use ferl_base::Stream;
use ferl_protocol::{Completion, Finish, SamplingParams, Token};

pub use self::conduct::{Conduct, Event};
pub(crate) use self::desk::Desk;
pub use self::desk::Listener;
use self::desk::{Order, Ticket};
pub use self::history::{History, Question};
use self::transcript::common_start;
pub use self::transcript::{Path, Transcript};

pub(crate) struct Episode<'a> {
    desk: &'a Desk,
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
    transcript: Transcript,
    conduct: Conduct,
    /// The latest turn of each branch. A turn takes the place of those that it extends.
    kept: Vec<Kept<'a>>,
    /// How often each prompt has been given.
    repeats: HashMap<Stream, u64>,
    /// The turns that have begun.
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

/// A response that has been ordered.
pub(crate) struct Turn<'a> {
    number: usize,
    ticket: Ticket<'a>,
    prompt: Arc<[u32]>,
    /// The start of the prompt that earlier turns have computed.
    known: usize,
    /// The episode's stream, keyed by each token of the prompt in turn.
    key: Stream,
}

impl<'a> Episode<'a> {
    /// `random` is the group's stream.
    pub fn new(desk: &'a Desk, params: SamplingParams, random: Stream, sample: usize) -> Self {
        let (group, seed) = (random.bits(u64::MAX), random.bits(u64::MAX - 1) >> 32);
        let random = random.child(sample as u64);
        Self { desk, group, params, random, seed, state: RefCell::default() }
    }

    /// Unlike `seed`, it differs between the episodes of a group.
    pub fn own_seed(&self) -> u64 {
        self.random.bits(u64::MAX)
    }

    pub fn conduct(&self) -> RefMut<'_, Conduct> {
        RefMut::map(self.state.borrow_mut(), |state| &mut state.conduct)
    }

    pub fn transcript(&self) -> RefMut<'_, Transcript> {
        RefMut::map(self.state.borrow_mut(), |state| &mut state.transcript)
    }

    /// How many tokens the budget leaves for a response to `prompt`. None cuts the episode off.
    pub fn room(&self, prompt: &[u32]) -> Option<usize> {
        let mut transcript = self.transcript();
        let used = transcript.length + transcript.novel(prompt);
        let room = self.params.max_tokens.checked_sub(used).filter(|&room| room > 0);
        transcript.is_cut_off |= room.is_none();
        room
    }

    /// Draws the only response of an episode.
    pub async fn sample_once(&self, prompt: &[u32]) {
        let order = self.order(prompt.into(), self.params.clone());
        let (prompt, key) = (order.prompt.clone(), order.stream);
        self.finish(Turn { number: 0, ticket: self.desk.order(order), prompt, known: 0, key })
            .await;
    }

    /// Draws a response that a later turn may continue.
    pub async fn sample(&self, prompt: Arc<[u32]>, params: SamplingParams) -> Completion {
        self.finish(self.begin(prompt, params, None)).await
    }

    pub fn begin(
        &self,
        prompt: Arc<[u32]>,
        params: SamplingParams,
        listener: Option<Listener>,
    ) -> Turn<'a> {
        let state = &mut *self.state.borrow_mut();
        let reusable = &prompt[..prompt.len() - 1];
        let shared = state.kept.iter().map(|kept| (kept.shares(reusable), &kept.turn));
        let best = shared.max_by_key(|(known, turn)| (*known, turn.ticket.name));
        // Keyed by the prompt, since an agent's calls may arrive in any order.
        let (keyed, key) = match best {
            Some((known, turn)) if known >= turn.prompt.len() => (turn.prompt.len(), turn.key),
            _ => (0, self.random),
        };
        let key = prompt[keyed..].iter().fold(key, |stream, &id| stream.child(id.into()));
        let repeats = state.repeats.entry(key).or_default();
        *repeats += 1;
        let ticket = self.desk.order(Order {
            stream: key.child(*repeats),
            keep: true,
            continues: best.map(|(_, turn)| turn.ticket.name),
            listener,
            ..self.order(prompt.clone(), params)
        });
        state.begun += 1;
        let known = best.map_or(0, |(known, _)| known);
        Turn { number: state.begun - 1, ticket, prompt, known, key }
    }

    fn order(&self, prompt: Arc<[u32]>, params: SamplingParams) -> Order {
        let (group, stream) = (self.group, self.random);
        Order { group, prompt, params, stream, keep: false, continues: None, listener: None }
    }

    async fn finish(&self, mut turn: Turn<'a>) -> Completion {
        let completion = (&mut turn.ticket.completion).await.expect("a turn that was not stopped");
        self.count_recomputed(&turn, &completion);
        let Completion { tokens, log_probs, entropies, finish, .. } = &completion;
        self.record(turn, tokens, log_probs, entropies, Some(*finish));
        completion
    }

    /// Ends a turn after the tokens that its listener has used.
    pub fn finish_at(&self, mut turn: Turn<'a>, heard: &[Token]) {
        if let Ok(completion) = turn.ticket.completion.try_recv() {
            self.count_recomputed(&turn, &completion);
        }
        turn.ticket.stop();
        if let Some(last) = heard.last() {
            let columns = heard.iter().map(|token| (token.id, token.log_prob, token.entropy));
            let (tokens, log_probs, entropies): (Vec<_>, Vec<_>, Vec<_>) = columns.collect();
            self.record(turn, &tokens, &log_probs, &entropies, last.finish);
        }
    }

    fn count_recomputed(&self, turn: &Turn, completion: &Completion) {
        let new = turn.prompt.len() - turn.known + completion.tokens.len() - 1;
        self.conduct().add(Event::RecomputedToken, completion.computed.saturating_sub(new));
    }

    fn record(
        &self,
        turn: Turn<'a>,
        tokens: &[u32],
        log_probs: &[f32],
        entropies: &[f32],
        finish: Option<Finish>,
    ) {
        let State { transcript, conduct, kept, .. } = &mut *self.state.borrow_mut();
        transcript.add(turn.number, &turn.prompt, tokens, log_probs);
        transcript.entropies.extend(entropies);
        if transcript.paths.last().is_some_and(|path| path.last_turn == turn.number) {
            transcript.is_cut_off = finish == Some(Finish::Length);
        }
        conduct.replies += 1;
        kept.retain(|earlier| earlier.shares(&turn.prompt) < earlier.len());
        kept.push(Kept { turn, computed: tokens[..tokens.len() - 1].to_vec() });
    }

    pub fn end(self) -> (Transcript, Conduct) {
        let State { transcript, conduct, .. } = self.state.into_inner();
        (transcript, conduct)
    }
}
