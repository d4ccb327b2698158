//! How workers come to hold the images and videos that their requests' visual ids stand for.

mod sender;
mod table;

use std::ops::AddAssign;

use serde::{Deserialize, Serialize};

pub use self::sender::MediaSender;
pub use self::table::ItemTable;
use crate::{Request, Sequence};

/// The number of items that went through a vision tower, each as often as it did.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct TowerPasses {
    pub forward: u64,
    pub backward: u64,
}

impl AddAssign for TowerPasses {
    fn add_assign(&mut self, other: Self) {
        self.forward += other.forward;
        self.backward += other.backward;
    }
}

impl Sequence {
    /// The prompt and the response of each of its parts.
    pub fn token_lists(&self) -> impl Iterator<Item = &[u32]> {
        self.parts().flat_map(|part| [&part.prompt[..], &part.response])
    }
}

impl Request {
    /// All the ids that it gives a model to read.
    pub fn token_lists(&self) -> Vec<&[u32]> {
        match self {
            Self::Submit { requests } => requests.iter().map(|it| &it.prompt[..]).collect(),
            Self::Score { score } => {
                score.sequences.iter().flat_map(Sequence::token_lists).collect()
            }
            Self::Update { update } => {
                update.rows.iter().flat_map(|(sequence, _)| sequence.token_lists()).collect()
            }
            _ => Vec::new(),
        }
    }
}
