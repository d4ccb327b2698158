//! Carries requests to a host, which is a process or a thread, and its replies to its monitor.

use std::iter::once;
use std::panic::{self, AssertUnwindSafe};
use std::sync::Arc;
use std::sync::mpsc::{Receiver, Sender};

use ferl_base::{Result, panic_text};

use super::Supervisor;
use super::monitor::Event;
use crate::launcher::{Ended, KillOnDrop, Launcher, Process};
use crate::protocol::{Protocol, Reply};
use crate::util::spawn;

/// Starts a host that serves requests until their channel closes. Its last event is `Ended`.
pub type Transport<P> = Box<
    dyn Fn(Receiver<<P as Protocol>::Request>, Sender<Event<P>>) -> Result<KillOnDrop>
        + Send
        + Sync,
>;

impl<P: Protocol> Supervisor<P> {
    /// Its hosts are Python processes, whose first line of input is `set_up`.
    pub fn processes(launcher: Launcher, set_up: String) -> Self {
        let transport: Transport<P> = Box::new(move |unsent, events| {
            let Process { mut send, mut receive, guard } = launcher.launch(P::MODULE)?;
            let requests = unsent.into_iter().map(|request| request.to_string());
            let mut lines = once(set_up.clone()).chain(requests);
            // A write fails only when the process has ended, which the reader reports.
            let write = move || drop(lines.try_for_each(|line| send(&line)));
            spawn("host-writer", P::WORKERS_KEY, write)?;
            spawn("host-reader", P::WORKERS_KEY, move || {
                let how = loop {
                    match receive().map(|line| serde_json::from_str(&line)) {
                        Ok(Ok(reply)) => drop(events.send(Event::Replied(reply))),
                        Ok(Err(error)) => break format!("sent an unreadable reply ({error})"),
                        Err(Ended(how)) => break how,
                    }
                };
                let _ = events.send(Event::Ended(how));
            })?;
            Ok(guard)
        });
        Self { transport, monitors: Default::default() }
    }

    /// Its hosts are threads of this process. A stuck thread cannot be killed, so it is abandoned.
    pub fn threads(
        ready: P::Ready,
        handle: impl Fn(P::Request) -> Result<Reply<P>> + Send + Sync + 'static,
    ) -> Self {
        let handle = Arc::new(handle);
        let transport: Transport<P> = Box::new(move |requests, events| {
            let (handle, ready) = (handle.clone(), ready.clone());
            spawn("host-thread", P::WORKERS_KEY, move || {
                let reply = |reply| drop(events.send(Event::Replied(reply)));
                reply(Reply::Ready(ready));
                let serve = || requests.iter().try_for_each(|request| handle(request).map(reply));
                let how = match panic::catch_unwind(AssertUnwindSafe(serve)) {
                    Ok(Ok(())) => "finished".into(),
                    Ok(Err(error)) => format!("failed: {error}"),
                    Err(panic) => format!("panicked: {}", panic_text(&*panic)),
                };
                let _ = events.send(Event::Ended(how));
            })?;
            Ok(Box::new(()))
        });
        Self { transport, monitors: Default::default() }
    }
}
