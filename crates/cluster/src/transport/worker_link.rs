//! The driver's connection to one worker. Nothing that the driver calls here waits for the worker.

use std::io::{self, BufReader, Write};
use std::net::{Shutdown, TcpStream};
use std::sync::Arc;
use std::sync::mpsc::{self, Sender};
use std::time::Duration;

use ferl_base::Result;

use super::wire::{self, FromWorker};
use crate::spawn_thread;

pub struct WorkerLink {
    stream: Arc<TcpStream>,
    frames: Sender<Arc<Vec<u8>>>,
}

impl WorkerLink {
    /// A thread passes each message to `on_message`, and last the error that broke the link. The
    /// heartbeat deadline counts from the first message, since the worker imports torch before
    /// that.
    pub fn open(
        stream: TcpStream,
        heartbeat_deadline: Duration,
        on_message: impl Fn(io::Result<FromWorker>) + Send + 'static,
    ) -> Result<Self> {
        let (frames, queue) = mpsc::channel();
        let link = Self { stream: Arc::new(stream), frames };
        let stream = link.stream.clone();
        spawn_thread("link-writer", move || {
            // A write fails only when the link has, which the reader reports.
            let _ = queue.iter().try_for_each(|frame| (&*stream).write_all(&frame));
        })?;
        let stream = link.stream.clone();
        spawn_thread("link-reader", move || {
            let mut reader = BufReader::with_capacity(1 << 16, &*stream);
            let mut forward = || wire::read(&mut reader).map(|message| on_message(Ok(message)));
            let mut outcome =
                forward().and_then(|()| stream.set_read_timeout(Some(heartbeat_deadline)));
            while outcome.is_ok() {
                outcome = forward();
            }
            if let Err(error) = outcome {
                on_message(Err(error));
            }
        })?;
        Ok(link)
    }

    pub fn send(&self, frame: Arc<Vec<u8>>) {
        let _ = self.frames.send(frame);
    }

    /// Tells the worker to exit.
    pub fn shut_down(&self) {
        let _ = self.stream.shutdown(Shutdown::Write);
    }
}

impl Drop for WorkerLink {
    fn drop(&mut self) {
        let _ = self.stream.shutdown(Shutdown::Both);
    }
}
