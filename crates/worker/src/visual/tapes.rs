//! The tapes of a trained tower's passes, kept from sampling or scoring for the update, which then
//! need not run the tower forward again.

use std::collections::HashMap;

use ferl_media::Digest;
use ferl_model::Tape;
use ferl_protocol::Role;

/// It evicts nothing: the first items of a step are those of its first mini-batch, after which the
/// weights change.
#[derive(Default)]
pub struct TapeCache {
    /// The bytes that it may still take.
    room: u64,
    /// Each tape and its bytes, by its item and the model whose tower made it.
    tapes: HashMap<(Digest, Role), (Tape<'static>, u64)>,
}

impl TapeCache {
    pub fn new(capacity: u64) -> Self {
        Self { room: capacity, tapes: HashMap::new() }
    }

    pub fn accepts(&self, key: (Digest, Role), bytes: u64) -> bool {
        bytes <= self.room && !self.tapes.contains_key(&key)
    }

    /// Keeps a tape that it [accepts](Self::accepts).
    pub fn insert(&mut self, key: (Digest, Role), tape: Tape<'static>, bytes: u64) {
        self.room -= bytes;
        self.tapes.insert(key, (tape, bytes));
    }

    pub fn take(&mut self, key: (Digest, Role)) -> Option<Tape<'static>> {
        let (tape, bytes) = self.tapes.remove(&key)?;
        self.room += bytes;
        Some(tape)
    }

    pub fn forget(&mut self, is_stale: impl Fn(Digest, Role) -> bool) {
        let stale = self.tapes.extract_if(|&(digest, tower), _| is_stale(digest, tower));
        self.room += stale.map(|(_, (_, bytes))| bytes).sum::<u64>();
    }
}
