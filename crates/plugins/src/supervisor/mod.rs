//! Starts hosts of one kind, and gives each a thread that monitors it. Nothing here waits for a host.

mod monitor;
mod transport;

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{self, Sender};
use std::sync::{Arc, Mutex};
use std::thread::JoinHandle;
use std::time::Duration;

use ferl_base::Result;

use self::monitor::{Call, Event, Monitor};
use self::transport::Transport;
use crate::protocol::{CallEvent, Exit, Protocol};
use crate::util::{lock, spawn};

/// Dropping it waits for its hosts to exit, so drop every [`Host`] first.
pub struct Supervisor<P: Protocol> {
    transport: Transport<P>,
    monitors: Mutex<Vec<JoinHandle<()>>>,
}

/// A host's plug-ins have loaded, or the host is lost. Each is reported at most once.
pub(crate) type Status<P> = Result<<P as Protocol>::Ready, Exit>;

impl<P: Protocol> Supervisor<P> {
    /// The host takes calls at once, and runs them when it has loaded its plug-ins.
    pub(crate) fn start(&self, on_status: impl Fn(Status<P>) + Send + 'static) -> Result<Host<P>> {
        let ((requests, unsent), (events, inbox)) = (mpsc::channel(), mpsc::channel());
        let guard = (self.transport)(unsent, events.clone())?;
        let is_open = Arc::new(AtomicBool::new(true));
        let monitor = Monitor::new(guard, is_open.clone(), Box::new(on_status));
        let monitor = spawn("host-monitor", P::WORKERS_KEY, move || monitor.run(&inbox))?;
        let mut monitors = lock(&self.monitors);
        monitors.retain(|monitor| !monitor.is_finished());
        monitors.push(monitor);
        Ok(Host { requests, events, is_open })
    }
}

impl<P: Protocol> Drop for Supervisor<P> {
    fn drop(&mut self) {
        for monitor in lock(&self.monitors).drain(..) {
            let _ = monitor.join();
        }
    }
}

/// The handle of one host. Dropping it ends the host's input, and kills the host if it lingers.
pub struct Host<P: Protocol> {
    requests: Sender<P::Request>,
    events: Sender<Event<P>>,
    is_open: Arc<AtomicBool>,
}

impl<P: Protocol> Host<P> {
    /// Sends a request that has no reply. If the host has ended, its calls are told so.
    pub fn send(&self, request: P::Request) {
        let _ = self.requests.send(request);
    }

    /// Sends the request of the call `id`. The host is killed once it has been silent for longer
    /// than the `max_silence` of each unfinished call.
    pub fn call(
        &self,
        id: u64,
        max_silence: Duration,
        request: P::Request,
        on_event: impl Fn(CallEvent<P>) + Send + 'static,
    ) {
        // Registered first, so that the monitor knows the call before any reply to it.
        let call = Call { max_silence, on_event: Box::new(on_event), has_begun: false };
        let _ = self.events.send(Event::Call(id, call));
        self.send(request);
    }

    /// False once the host is lost or draining.
    pub(crate) fn is_open(&self) -> bool {
        self.is_open.load(Ordering::Relaxed)
    }

    /// Like dropping it, but with no time to exit by itself.
    pub(crate) fn kill(self) {
        let _ = self.events.send(Event::Close(Duration::ZERO));
    }
}

impl<P: Protocol> Drop for Host<P> {
    fn drop(&mut self) {
        let _ = self.events.send(Event::Close(P::EXIT_GRACE));
    }
}
