//! Sends each image or video to the replicas whose requests show it, and to each of them once.

use std::collections::HashSet;
use std::sync::Arc;

use ferl_base::Result;
use ferl_media::Item;
use ferl_protocol::{ItemTable, Request};

pub struct MediaRouter {
    items: ItemTable,
    /// The items that each replica holds.
    sent: Vec<ItemTable>,
    /// The first ids of items that the driver has dropped while a queued prompt showed them.
    dropped: Vec<u32>,
}

impl MediaRouter {
    pub fn new(replicas: usize) -> Self {
        let items = ItemTable::default();
        Self { sent: vec![items.clone(); replicas], items, dropped: Vec::new() }
    }

    pub fn items(&self) -> &ItemTable {
        &self.items
    }

    pub fn add(&mut self, item: Arc<Item>) {
        self.dropped.retain(|&id| id != item.ids.start);
        self.items.insert(item);
    }

    /// The requests that must reach a replica ahead of `request`.
    pub fn ahead_of(&mut self, replica: usize, request: &Request) -> Result<Vec<Request>> {
        let (sent, mut ahead) = (&mut self.sent[replica], Vec::new());
        for item in self.items.shown_in(request.token_lists())? {
            if !sent.contains(item) {
                sent.insert(item.clone());
                ahead.push(Request::AddMedia { item: item.clone() });
            }
        }
        Ok(ahead)
    }

    /// Returns what to send to which replica. The driver may let go of a prompt before it cancels
    /// the request, so the items of the `queued` prompts stay until a later call.
    pub fn drop_items<'a>(
        &mut self,
        first_ids: Vec<u32>,
        queued: impl Iterator<Item = &'a [u32]>,
    ) -> Result<Vec<(usize, Request)>> {
        let awaited: HashSet<_> =
            self.items.shown_in(queued)?.iter().map(|item| item.ids.start).collect();
        self.dropped.extend(first_ids);
        let gone = Vec::from_iter(self.dropped.extract_if(.., |id| !awaited.contains(id)));
        gone.iter().for_each(|&id| drop(self.items.remove(id)));
        let requests = self.sent.iter_mut().enumerate().filter_map(|(replica, sent)| {
            let held = gone.iter().copied().filter(|&id| sent.remove(id).is_some());
            let first_ids = Vec::from_iter(held);
            (!first_ids.is_empty()).then_some((replica, Request::DropMedia { first_ids }))
        });
        Ok(requests.collect())
    }
}

#[cfg(test)]
mod tests {
    use ferl_media::testing::StandIn;
    use ferl_media::{MediaStore, Source};
    use ferl_protocol::{Role, Score, Sequence};

    use super::*;

    #[test]
    fn an_item_goes_once_to_each_replica_that_shows_it_and_stays_for_queued_prompts() {
        let (store, mut router) = (MediaStore::new(Box::<StandIn>::default()), MediaRouter::new(3));
        let image = store.add(&Source::image("ab".into())).unwrap();
        router.add(image.item().clone());
        let ids = Vec::from_iter(image.ids.clone());
        let mut sent = |(replica, prompt): (usize, &[u32])| {
            let sequences = vec![Sequence::new(prompt.into(), [1].into()); 2];
            let score = Score { role: Role::Actor, sequences, temperature: 1.0 };
            router.ahead_of(replica, &Request::Score { score }).unwrap().len()
        };
        assert_eq!([(0, &ids[..]), (0, &ids), (1, &[5]), (2, &ids)].map(&mut sent), [1, 0, 0, 1]);

        assert!(router.drop_items(vec![ids[0]], [&ids[..]].into_iter()).unwrap().is_empty());
        let told = router.drop_items(Vec::new(), std::iter::empty()).unwrap();
        assert_eq!(Vec::from_iter(told.iter().map(|(replica, _)| *replica)), [0, 2]);
        assert_eq!(router.items().iter().len(), 0);
    }
}
