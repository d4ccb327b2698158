//! The queue of sequences that have yet to start. Nothing here walks it, however long it is.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Index;

use super::Sequence;

/// A position in the queue. The lowest is first.
pub type Position = i64;

#[derive(Default)]
pub struct Waiting {
    sequences: BTreeMap<Position, Sequence>,
    by_request: BTreeSet<(u64, Position)>,
    /// The sequences that continue a retained response.
    later_turns: BTreeSet<Position>,
}

impl Waiting {
    pub fn first(&self) -> Option<Position> {
        self.sequences.keys().next().copied()
    }

    pub fn first_but(&self, skipped: Position) -> Option<&Sequence> {
        self.sequences.iter().find(|(position, _)| **position != skipped).map(|(_, it)| it)
    }

    pub fn first_later_turn(&self) -> Option<Position> {
        self.later_turns.first().copied()
    }

    pub fn push_back(&mut self, sequence: Sequence) {
        self.insert(self.sequences.keys().next_back().map_or(0, |last| last + 1), sequence);
    }

    pub fn push_front(&mut self, sequence: Sequence) {
        self.insert(self.first().map_or(0, |first| first - 1), sequence);
    }

    fn insert(&mut self, position: Position, sequence: Sequence) {
        self.by_request.insert((sequence.request, position));
        self.later_turns.extend(sequence.continues.map(|_| position));
        self.sequences.insert(position, sequence);
    }

    pub fn remove(&mut self, position: Position) -> Sequence {
        let sequence = self.sequences.remove(&position).expect("a waiting sequence");
        self.by_request.remove(&(sequence.request, position));
        self.later_turns.remove(&position);
        sequence
    }

    /// Keeps those sequences of `request` for which `keeps`, which may drop samples, is true.
    pub fn retain_of(&mut self, request: u64, keeps: impl Fn(&mut Sequence) -> bool) {
        let own = self.by_request.range((request, Position::MIN)..=(request, Position::MAX));
        for (_, position) in Vec::from_iter(own.copied()) {
            if !self.sequences.get_mut(&position).is_some_and(&keeps) {
                self.remove(position);
            }
        }
    }
}

impl Index<Position> for Waiting {
    type Output = Sequence;

    fn index(&self, position: Position) -> &Sequence {
        &self.sequences[&position]
    }
}
