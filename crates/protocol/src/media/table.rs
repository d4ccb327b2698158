//! Finds the item that a visual id belongs to.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use ferl_base::{Error, Result};
use ferl_media::{Item, is_visual};

/// The items that a worker has been sent, by their first ids.
#[derive(Default, Clone)]
pub struct ItemTable(BTreeMap<u32, Arc<Item>>);

impl ItemTable {
    pub fn insert(&mut self, item: Arc<Item>) {
        self.0.insert(item.ids.start, item);
    }

    pub fn remove(&mut self, first_id: u32) -> Option<Arc<Item>> {
        self.0.remove(&first_id)
    }

    /// Whether it has this very item, and not only one with its ids or its digest.
    pub fn contains(&self, item: &Arc<Item>) -> bool {
        self.0.get(&item.ids.start).is_some_and(|own| Arc::ptr_eq(own, item))
    }

    pub fn iter(&self) -> impl ExactSizeIterator<Item = &Arc<Item>> {
        self.0.values()
    }

    /// The last item that has any of these ids.
    pub(super) fn overlapping(&self, ids: Range<u32>) -> Option<&Arc<Item>> {
        let (_, item) = self.0.range(..ids.end).next_back()?;
        (item.ids.end > ids.start).then_some(item)
    }

    pub fn owner(&self, id: u32) -> Result<&Arc<Item>> {
        self.overlapping(id..id.saturating_add(1)).ok_or_else(|| {
            Error::internal("images", "a sequence reached a worker without its image")
        })
    }

    /// The items that these tokens show, in order. An item may occur more than once.
    pub fn shown_in<'a>(
        &self,
        lists: impl IntoIterator<Item = &'a [u32]>,
    ) -> Result<Vec<&Arc<Item>>> {
        let mut items: Vec<&Arc<Item>> = Vec::new();
        for &id in lists.into_iter().flatten().filter(|&&id| is_visual(id)) {
            if !items.last().is_some_and(|last| last.ids.contains(&id)) {
                items.push(self.owner(id)?);
            }
        }
        Ok(items)
    }
}
