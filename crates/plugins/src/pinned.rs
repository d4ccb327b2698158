//! Hosts for calls that leave state behind: an episode takes a host, and keeps it while it lives.

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, mpsc};

use ferl_base::{Error, Result};

use crate::protocol::{Exit, Protocol};
use crate::supervisor::{Host, Supervisor};
use crate::util::lock;

/// Empty until a host is needed.
type Slot<P> = Option<Arc<Host<P>>>;

/// Hosts are started on demand and replaced when they are lost. Dropping it waits for them to exit.
pub struct PinnedPool<P: Protocol> {
    shared: Mutex<Vec<Slot<P>>>,
    /// Hosts that run one call at a time, to show whether that call brought another host down.
    quarantines: Vec<tokio::sync::Mutex<Slot<P>>>,
    next_id: AtomicU64,
    /// Last, so that it is dropped after the hosts.
    supervisor: Supervisor<P>,
}

impl<P: Protocol> PinnedPool<P> {
    /// Waits for a first host to load its plug-ins. Up to `size` hosts are shared by the episodes.
    pub fn start(supervisor: Supervisor<P>, size: usize) -> Result<(Self, P::Ready)> {
        let (sender, statuses) = mpsc::channel();
        let first = supervisor.start(move |status| drop(sender.send(status)))?;
        let ready = match statuses.recv() {
            Ok(Ok(ready)) => ready,
            Ok(Err(Exit::StartFailed(error))) => return Err(error),
            _ => return Err(Error::internal("a tool process", "its monitor has ended")),
        };
        let mut shared = vec![Some(Arc::new(first))];
        shared.resize(size.max(1), None);
        let quarantines = shared.iter().map(|_| Default::default()).collect();
        Ok((Self { shared: shared.into(), quarantines, next_id: 0.into(), supervisor }, ready))
    }

    /// A new id for an episode or a call.
    pub fn next_id(&self) -> u64 {
        self.next_id.fetch_add(1, Ordering::Relaxed)
    }

    /// The host with the fewest episodes. Another is started only if none is idle.
    pub fn least_busy(&self) -> Result<Arc<Host<P>>> {
        let mut slots = lock(&self.shared);
        // A host has one reference from its slot, and one from each of its episodes.
        let slot = slots.iter_mut().min_by_key(|slot| match slot {
            Some(host) if host.is_open() => (Arc::strong_count(host) - 1, false),
            _ => (0, true),
        });
        self.fill(slot.expect("there is at least one slot"))
    }

    /// A host for the caller alone, for as long as it keeps the guard that comes with it.
    pub async fn quarantine(&self) -> Result<(Arc<Host<P>>, tokio::sync::MutexGuard<'_, Slot<P>>)> {
        let index = self.next_id() as usize % self.quarantines.len();
        let mut slot = self.quarantines[index].lock().await;
        Ok((self.fill(&mut slot)?, slot))
    }

    fn fill(&self, slot: &mut Slot<P>) -> Result<Arc<Host<P>>> {
        match slot {
            Some(host) if host.is_open() => Ok(host.clone()),
            _ => Ok(slot.insert(Arc::new(self.supervisor.start(drop)?)).clone()),
        }
    }
}
