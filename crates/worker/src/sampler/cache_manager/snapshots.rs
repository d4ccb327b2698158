use std::collections::{BTreeMap, BTreeSet, HashMap};

use super::tables::Table;

/// The windows and states at the ends of some full blocks of the first cache group, by that block.
#[derive(Default)]
pub struct Snapshots {
    /// Each one's key in `by_age`, and its tables of all groups but the first.
    by_block: HashMap<u32, (u64, Vec<Table>)>,
    by_age: BTreeMap<u64, u32>,
    /// Those whose one sequence has a later snapshot. They are the first to be evicted.
    pub superseded: BTreeSet<u32>,
}

impl Snapshots {
    pub fn is_empty(&self) -> bool {
        self.by_block.is_empty()
    }

    pub fn get(&self, block: u32) -> Option<&[Table]> {
        self.by_block.get(&block).map(|(_, tables)| &tables[..])
    }

    pub fn newest(&self) -> Option<u32> {
        self.by_age.values().next_back().copied()
    }

    /// `block` has none yet.
    pub fn insert(&mut self, block: u32, tables: Vec<Table>) {
        let arrival = self.by_age.keys().next_back().map_or(0, |newest| newest + 1);
        self.by_age.insert(arrival, block);
        self.by_block.insert(block, (arrival, tables));
    }

    pub fn remove(&mut self, block: u32) -> Option<Vec<Table>> {
        let (arrival, tables) = self.by_block.remove(&block)?;
        self.by_age.remove(&arrival);
        self.superseded.remove(&block);
        Some(tables)
    }
}
