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
    capacity: u64,
    bytes: u64,
    /// Each tape and its bytes, by its item and the model whose tower made it.
    tapes: HashMap<(Digest, Role), (Tape<'static>, u64)>,
}

impl TapeCache {
    pub fn new(capacity: u64) -> Self {
        Self { capacity, ..Self::default() }
    }

    pub fn contains(&self, key: (Digest, Role)) -> bool {
        self.tapes.contains_key(&key)
    }

    pub fn accepts(&self, key: (Digest, Role), bytes: u64) -> bool {
        self.bytes + bytes <= self.capacity && !self.contains(key)
    }

    /// Keeps a tape that it [accepts](Self::accepts).
    pub fn insert(&mut self, key: (Digest, Role), tape: Tape<'static>, bytes: u64) {
        self.bytes += bytes;
        self.tapes.insert(key, (tape, bytes));
    }

    pub fn take(&mut self, key: (Digest, Role)) -> Option<Tape<'static>> {
        let (tape, bytes) = self.tapes.remove(&key)?;
        self.bytes -= bytes;
        Some(tape)
    }

    pub fn forget(&mut self, is_stale: impl Fn(Digest, Role) -> bool) {
        let stale = self.tapes.extract_if(|&(digest, tower), _| is_stale(digest, tower));
        self.bytes -= stale.map(|(_, (_, bytes))| bytes).sum::<u64>();
    }
}
