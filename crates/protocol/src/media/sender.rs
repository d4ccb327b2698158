//! The driver's side: no caller attaches an item to a request, or says when it is done with one.

use std::sync::Arc;

use ferl_base::Result;
use ferl_media::{Item, MediaStore};

use super::table::ItemTable;
use crate::{Meanwhile, Reply, Request, Worker};

/// Items that have lost their leases are looked for once one in this many is new. So a worker holds
/// little more than is leased, and the search takes constant time for each item.
const SWEEP_SHARE: usize = 8;

/// A worker that is sent each item ahead of the first request that shows it, and is told to drop
/// the item when nobody leases it any more.
pub struct MediaSender {
    worker: Box<dyn Worker>,
    store: Arc<MediaStore>,
    sent: ItemTable,
    sent_since_sweep: usize,
}

impl MediaSender {
    pub fn new(worker: Box<dyn Worker>, store: Arc<MediaStore>) -> Self {
        Self { worker, store, sent: ItemTable::default(), sent_since_sweep: 0 }
    }

    fn send(&mut self, item: &Arc<Item>) -> Result<()> {
        if self.sent.contains(item) {
            return Ok(());
        }
        let reuses_ids = self.sent.overlapping(item.ids.clone()).is_some();
        if reuses_ids || self.sent_since_sweep * SWEEP_SHARE >= self.sent.iter().len() {
            self.sweep()?;
        }
        self.worker.add_media(item.clone())?;
        self.sent.insert(item.clone());
        self.sent_since_sweep += 1;
        Ok(())
    }

    /// Drops the items that have no lease.
    fn sweep(&mut self) -> Result<()> {
        self.sent_since_sweep = 0;
        let is_leased = |item: &Arc<Item>| {
            self.store.get(item.digest).is_some_and(|lease| Arc::ptr_eq(lease.item(), item))
        };
        let unleased = self.sent.iter().filter(|item| !is_leased(item));
        let first_ids = Vec::from_iter(unleased.map(|item| item.ids.start));
        if first_ids.is_empty() {
            return Ok(());
        }
        first_ids.iter().for_each(|&id| drop(self.sent.remove(id)));
        self.worker.drop_media(first_ids)
    }
}

impl Worker for MediaSender {
    fn call(&mut self, request: Request) -> Result<Reply> {
        self.call_while(request, &mut |_| {})
    }

    fn call_while(&mut self, request: Request, meanwhile: Meanwhile) -> Result<Reply> {
        // It comes between steps, so one batch's pixels are freed before the next is decoded.
        if matches!(request, Request::Work {}) {
            self.sweep()?;
        }
        for tokens in request.token_lists() {
            self.store.leases_in(tokens)?.iter().try_for_each(|lease| self.send(lease.item()))?;
        }
        self.worker.call_while(request, meanwhile)
    }
}

#[cfg(test)]
mod tests {
    use std::cell::RefCell;
    use std::collections::VecDeque;
    use std::rc::Rc;

    use ferl_media::Source;
    use ferl_media::testing::StandIn;

    use super::*;
    use crate::{Role, Score, Sequence};

    /// The items that it holds, and the number that it was ever sent.
    struct Receiver(Rc<RefCell<(ItemTable, usize)>>);

    impl Worker for Receiver {
        fn call(&mut self, request: Request) -> Result<Reply> {
            let (items, received) = &mut *self.0.borrow_mut();
            items.shown_in(request.token_lists())?;
            Ok(match request {
                Request::AddMedia { item } => {
                    *received += 1;
                    items.insert(item);
                    Reply::AddMedia(())
                }
                Request::DropMedia { first_ids } => {
                    first_ids.into_iter().for_each(|id| drop(items.remove(id).unwrap()));
                    Reply::DropMedia(())
                }
                Request::Work {} => Reply::Work(0.0),
                _ => Reply::Score(Vec::new()),
            })
        }
    }

    #[test]
    fn a_worker_gets_each_item_once_and_holds_few_more_than_are_leased() {
        let (store, seen) = (MediaStore::new(Box::new(StandIn::default())), Rc::default());
        let worker: &mut dyn Worker =
            &mut MediaSender::new(Box::new(Receiver(Rc::clone(&seen))), store.clone());
        let score = |prompt: Vec<u32>| Score {
            role: Role::Actor,
            sequences: vec![Sequence::new(prompt.into(), [1].into()); 2],
            temperature: 1.0,
        };
        let mut leases = VecDeque::new();
        for number in 0..300 {
            leases.push_front(store.add(&Source::image(format!("{number}").into())).unwrap());
            leases.truncate(32);
            worker.score(score(leases.iter().flat_map(|it| it.ids.clone()).collect())).unwrap();
            assert!(seen.borrow().0.iter().len() <= 32 + 6);
        }
        assert_eq!(seen.borrow().1, 300);

        let ids = Vec::from_iter(leases[0].ids.clone());
        drop(leases);
        assert!(worker.score(score(ids)).is_err());
        worker.work().unwrap();
        assert_eq!(seen.borrow().0.iter().len(), 0);
    }
}
