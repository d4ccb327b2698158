//! The model's turns within the rows of an episode.

use crate::row::Row;

/// The trained tokens of one of the model's turns. There is at least one.
pub(crate) struct Turn {
    /// The index of its row.
    pub row: usize,
    pub tokens: Vec<usize>,
}

impl Turn {
    pub fn first(&self) -> usize {
        self.tokens[0]
    }

    pub fn last(&self) -> usize {
        self.tokens[self.tokens.len() - 1]
    }
}

/// The turns of each episode, in order. An episode is one row, or several in a run.
pub(crate) fn episodes(rows: &[Row]) -> Vec<Vec<Turn>> {
    let mut episodes: Vec<Vec<Turn>> = Vec::new();
    for (index, row) in rows.iter().enumerate() {
        let turns = turns(row).map(|tokens| Turn { row: index, tokens });
        match episodes.last_mut().filter(|_| row.continues_episode) {
            Some(episode) => episode.extend(turns),
            None => episodes.push(turns.collect()),
        }
    }
    episodes
}

/// The trained tokens of each turn that has any. A row's last token always ends a turn.
fn turns(row: &Row) -> impl Iterator<Item = Vec<usize>> {
    let mut turns = vec![Vec::new()];
    for (token, &is_trained) in row.tokens.mask.iter().enumerate() {
        turns.last_mut().expect("never empty").extend(is_trained.then_some(token));
        if row.tokens.turn_ends.get(token) == Some(&true) {
            turns.push(Vec::new());
        }
    }
    turns.into_iter().filter(|tokens| !tokens.is_empty())
}

/// The tokens at which the critic has a return to learn.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Targets {
    EveryToken,
    TurnStarts,
    TurnEnds,
}

impl Targets {
    pub fn mask(self, row: &Row) -> Vec<bool> {
        if self == Self::EveryToken {
            return row.tokens.mask.clone();
        }
        let mut mask = vec![false; row.tokens.mask.len()];
        for tokens in turns(row) {
            mask[tokens[if self == Self::TurnStarts { 0 } else { tokens.len() - 1 }]] = true;
        }
        mask
    }
}
