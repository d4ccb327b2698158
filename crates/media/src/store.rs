//! The items that a driver has in use, each processed once and given its own visual ids.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::fmt;
use std::ops::{Deref, Range};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError, Weak};

use ferl_base::{Error, Result};

use crate::background::in_background;
use crate::item::{FIRST_VISUAL, Item, is_visual};
use crate::{Digest, Processor, Source};

/// It holds an item only while someone has a [`Lease`] on it.
pub struct MediaStore {
    processor: Box<dyn Processor>,
    index: Mutex<Index>,
    /// Signalled when a digest leaves `Index::in_progress`.
    processed: Condvar,
}

/// Keeps an item, and its ids, in the store. Whoever keeps the ids keeps a lease beside them.
#[derive(Clone)]
pub struct Lease(Arc<Entry>);

struct Entry {
    item: Arc<Item>,
    source: Source,
    size: [u32; 2],
    preview: Vec<u8>,
}

#[derive(Default)]
struct Index {
    by_digest: HashMap<Digest, Weak<Entry>>,
    by_first_id: BTreeMap<u32, Weak<Entry>>,
    in_progress: HashSet<Digest>,
    /// Ids are given in rising order and then from the start again, so that those of a dropped
    /// item have long left every cache when they return.
    next_id: u32,
    /// The size of the index at which it is next cleared of dropped items.
    sweep_at: usize,
}

/// One thread's right to process a digest, which it gives up however it ends.
struct Claim<'a>(&'a MediaStore, Digest);

impl Drop for Claim<'_> {
    fn drop(&mut self) {
        self.0.index().in_progress.remove(&self.1);
        self.0.processed.notify_all();
    }
}

impl MediaStore {
    pub fn new(processor: Box<dyn Processor>) -> Arc<Self> {
        Arc::new(Self { processor, index: Mutex::default(), processed: Condvar::new() })
    }

    pub fn processor(&self) -> &dyn Processor {
        &*self.processor
    }

    /// Processes the source, unless the store has it or another thread is at it. This takes long, so
    /// the sampler's thread never calls it.
    pub fn add(&self, source: &Source) -> Result<Lease> {
        let digest = source.digest();
        let waited =
            self.processed.wait_while(self.index(), |index| index.in_progress.contains(&digest));
        let mut index = waited.unwrap_or_else(PoisonError::into_inner);
        if let Some(lease) = index.by_digest(digest) {
            return Ok(lease);
        }
        index.in_progress.insert(digest);
        drop(index);
        let _claim = Claim(self, digest);

        let crate::Processed { layout, size, tensors, preview } = self.processor.process(source)?;
        let mut index = self.index();
        let ids = index.free_ids(layout.visual_tokens())?;
        let item = Arc::new(Item { digest, modality: source.modality(), ids, layout, tensors });
        Ok(index.insert(Entry { item, source: source.clone(), size, preview }))
    }

    /// [`Self::add`] on another thread. See [`in_background`].
    pub fn add_in_background(
        self: &Arc<Self>,
        source: Source,
    ) -> impl Future<Output = Result<Lease>> + Send + use<> {
        let store = self.clone();
        in_background(move || store.add(&source))
    }

    pub fn get(&self, digest: Digest) -> Option<Lease> {
        self.index().by_digest(digest)
    }

    /// The item that a visual id belongs to.
    pub fn owner(&self, id: u32) -> Option<Lease> {
        self.index().last_below(id.saturating_add(1)).filter(|lease| lease.ids.contains(&id))
    }

    /// The items in a sequence, in order, once for each time that they occur.
    pub fn leases_in(&self, ids: &[u32]) -> Result<Vec<Lease>> {
        let mut leases: Vec<Lease> = Vec::new();
        for &id in ids.iter().filter(|&&id| is_visual(id)) {
            if !leases.last().is_some_and(|last| last.ids.contains(&id) && id != last.ids.start) {
                let lost = || Error::internal("images", "a sequence has outlived its image");
                leases.push(self.owner(id).ok_or_else(lost)?);
            }
        }
        Ok(leases)
    }

    /// The sequence as the model's processor gives it: with a placeholder for each visual id.
    pub fn plain_ids(&self, ids: &[u32]) -> Result<Vec<u32>> {
        let leases = self.leases_in(ids)?;
        let mut leases = leases.iter().peekable();
        let plain = ids.iter().map(|id| {
            while is_visual(*id) && leases.next_if(|lease| !lease.ids.contains(id)).is_some() {}
            leases.peek().filter(|_| is_visual(*id)).map_or(*id, |lease| lease.layout.placeholder)
        });
        Ok(plain.collect())
    }

    fn index(&self) -> MutexGuard<'_, Index> {
        self.index.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Index {
    fn by_digest(&self, digest: Digest) -> Option<Lease> {
        self.by_digest.get(&digest)?.upgrade().map(Lease)
    }

    /// The last item in use whose ids begin below `end`.
    fn last_below(&self, end: u32) -> Option<Lease> {
        self.by_first_id.range(..end).rev().find_map(|(_, entry)| entry.upgrade()).map(Lease)
    }

    fn free_ids(&mut self, count: u32) -> Result<Range<u32>> {
        for from in [self.next_id.max(FIRST_VISUAL), FIRST_VISUAL] {
            let mut start = from;
            while let Some(end) = start.checked_add(count) {
                match self.last_below(end).filter(|lease| lease.ids.end > start) {
                    Some(taken) => start = taken.ids.end,
                    None => {
                        self.next_id = end;
                        return Ok(start..end);
                    }
                }
            }
        }
        let cause = "those in use have over two billion tokens";
        Err(Error::new("images", cause, "lower the batch size, or the images' max_pixels"))
    }

    fn insert(&mut self, entry: Entry) -> Lease {
        if self.by_first_id.len() >= self.sweep_at {
            self.by_digest.retain(|_, entry| entry.strong_count() > 0);
            self.by_first_id.retain(|_, entry| entry.strong_count() > 0);
            self.sweep_at = 2 * self.by_first_id.len();
        }
        let entry = Arc::new(entry);
        self.by_digest.insert(entry.item.digest, Arc::downgrade(&entry));
        self.by_first_id.insert(entry.item.ids.start, Arc::downgrade(&entry));
        Lease(entry)
    }
}

impl Lease {
    /// The item for a worker. Holding it does not keep its ids.
    pub fn item(&self) -> &Arc<Item> {
        &self.0.item
    }

    /// The file as it was given.
    pub fn source(&self) -> &Source {
        &self.0.source
    }

    /// See [`Processed::size`](crate::Processed::size).
    pub fn size(&self) -> [u32; 2] {
        self.0.size
    }

    /// See [`Processed::preview`](crate::Processed::preview).
    pub fn preview(&self) -> &[u8] {
        &self.0.preview
    }

    /// The part of a message's `content` that shows the item.
    pub fn part(&self) -> serde_json::Value {
        self.modality.part(self.digest)
    }
}

impl Deref for Lease {
    type Target = Item;

    fn deref(&self) -> &Item {
        &self.0.item
    }
}

impl PartialEq for Lease {
    fn eq(&self, other: &Self) -> bool {
        self.digest == other.digest
    }
}

impl fmt::Debug for Lease {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        self.0.item.fmt(formatter)
    }
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::{AtomicUsize, Ordering};

    use super::*;
    use crate::testing::{PLACEHOLDER, StandIn};

    fn store() -> (Arc<MediaStore>, Arc<AtomicUsize>) {
        let processor = StandIn::default();
        let calls = processor.processed.clone();
        (MediaStore::new(Box::new(processor)), calls)
    }

    fn add(store: &MediaStore, file: &str) -> Lease {
        store.add(&Source::image(file.into())).unwrap()
    }

    #[test]
    fn an_image_is_processed_once_while_it_is_held_and_its_ids_are_its_own() {
        let (store, calls) = store();
        let cats = std::thread::scope(|scope| {
            [(); 4].map(|()| scope.spawn(|| add(&store, "cat"))).map(|cat| cat.join().unwrap())
        });
        let dog = add(&store, "dog");
        assert_eq!(calls.load(Ordering::Relaxed), 2);

        let ids =
            [&cats[0], &cats[3], &dog].map(|lease| Vec::from_iter(lease.ids.clone())).join(&7);
        assert_eq!(store.leases_in(&ids).unwrap(), [cats[1].clone(), cats[1].clone(), dog]);
        drop(cats);
        assert!(store.leases_in(&ids).is_err());
        assert!(!ids.contains(&add(&store, "cat").ids.start));
    }

    #[test]
    fn ids_that_wrap_around_pass_over_those_in_use() {
        let (store, _) = store();
        let (first, _) = (add(&store, "ab"), add(&store, "dropped"));
        store.index().next_id = u32::MAX - 2;
        let second = add(&store, "cde");
        assert_eq!(second.ids, first.ids.end..first.ids.end + 3);

        let ids = Vec::from_iter(second.ids.clone().chain([5]).chain(first.ids.clone()));
        let plain = [PLACEHOLDER, PLACEHOLDER, PLACEHOLDER, 5, PLACEHOLDER, PLACEHOLDER];
        assert_eq!(store.plain_ids(&ids).unwrap(), plain);
    }
}
