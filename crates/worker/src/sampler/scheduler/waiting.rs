//! The queue of sequences that have yet to start. Nothing here walks it, however long it is.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Index;

use super::Sequence;

/// A place in the queue. The lowest is first.
pub type Place = i64;

#[derive(Default)]
pub struct Waiting {
    sequences: BTreeMap<Place, Sequence>,
    by_request: BTreeSet<(u64, Place)>,
    /// The sequences that continue a kept response.
    later_turns: BTreeSet<Place>,
}

impl Waiting {
    pub fn first(&self) -> Option<Place> {
        self.sequences.keys().next().copied()
    }

    pub fn first_later_turn(&self) -> Option<Place> {
        self.later_turns.first().copied()
    }

    pub fn push_back(&mut self, sequence: Sequence) {
        self.insert(self.sequences.keys().next_back().map_or(0, |last| last + 1), sequence);
    }

    pub fn push_front(&mut self, sequence: Sequence) {
        self.insert(self.first().map_or(0, |first| first - 1), sequence);
    }

    fn insert(&mut self, place: Place, sequence: Sequence) {
        self.by_request.insert((sequence.request, place));
        self.later_turns.extend(sequence.continues.map(|_| place));
        self.sequences.insert(place, sequence);
    }

    pub fn remove(&mut self, place: Place) -> Sequence {
        let sequence = self.sequences.remove(&place).expect("a waiting sequence");
        self.by_request.remove(&(sequence.request, place));
        self.later_turns.remove(&place);
        sequence
    }

    /// Keeps those sequences of `request` for which `keeps`, which may drop samples, is true.
    pub fn retain_of(&mut self, request: u64, keeps: impl Fn(&mut Sequence) -> bool) {
        let own = self.by_request.range((request, Place::MIN)..=(request, Place::MAX));
        for (_, place) in Vec::from_iter(own.copied()) {
            if !self.sequences.get_mut(&place).is_some_and(&keeps) {
                self.remove(place);
            }
        }
    }
}

impl Index<Place> for Waiting {
    type Output = Sequence;

    fn index(&self, place: Place) -> &Sequence {
        &self.sequences[&place]
    }
}
