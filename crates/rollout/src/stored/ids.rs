//! Sequences without visual ids, which mean nothing to another process.

use ferl_base::{Error, Result};
use ferl_data::Tokenizer;
use ferl_media::{Lease, is_visual};
use serde::{Deserialize, Serialize};

use super::unfit;

#[derive(Serialize, Deserialize)]
pub(super) struct StoredIds {
    /// With a placeholder for each visual id.
    ids: Vec<u32>,
    /// A placeholder outside these is one that the model sampled.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    shown: Vec<Span>,
}

/// The ids from `start` on are `length` tokens of the group's `item`, from its token `offset` on.
#[derive(Serialize, Deserialize)]
struct Span {
    start: usize,
    length: usize,
    item: usize,
    offset: usize,
}

/// The place of `item` among a group's `items`, which it joins if it is new.
pub(super) fn number(item: &Lease, items: &mut Vec<Lease>) -> usize {
    items.iter().position(|known| known == item).unwrap_or_else(|| {
        items.push(item.clone());
        items.len() - 1
    })
}

impl StoredIds {
    /// Adds the items that `ids` shows to `items`.
    pub fn new(ids: &[u32], items: &mut Vec<Lease>, tokenizer: &Tokenizer) -> Result<Self> {
        let (mut ids, mut shown, mut start) = (ids.to_vec(), Vec::new(), 0);
        while let Some(text) = ids[start..].iter().position(|&id| is_visual(id)) {
            start += text;
            let lost = || Error::internal("images", "a group has outlived its image");
            let (first, store) = (ids[start], tokenizer.media()?);
            let item = store.owner(first).ok_or_else(lost)?;
            let own = ids[start..].iter().zip(first..item.ids.end);
            let length = own.take_while(|(id, own)| *id == own).count();
            ids[start..start + length].fill(item.layout.placeholder);
            let offset = (first - item.ids.start) as usize;
            shown.push(Span { start, length, item: number(&item, items), offset });
        }
        Ok(Self { ids, shown })
    }

    pub fn plain(&self) -> &[u32] {
        &self.ids
    }

    /// The sequence with the visual ids that `items` have now.
    pub fn restore(self, items: &[Lease]) -> Result<Vec<u32>> {
        let Self { mut ids, shown } = self;
        let misplaced = || unfit("its images do not fit its tokens");
        if ids.iter().copied().any(is_visual) {
            return Err(misplaced());
        }
        for Span { start, length, item, offset } in shown {
            let own = items.get(item).ok_or_else(misplaced)?.ids.clone().skip(offset);
            let places = ids.get_mut(start..).and_then(|rest| rest.get_mut(..length));
            let places = places.filter(|_| length <= own.len()).ok_or_else(misplaced)?;
            places.iter_mut().zip(own).for_each(|(place, id)| *place = id);
        }
        Ok(ids)
    }
}
