//! Runs many futures on the collector's thread, between the sampler's passes.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::{Context, Poll, Wake, Waker};
use std::thread::{self, Thread};
use std::time::Duration;

use futures_util::future::LocalBoxFuture;
use futures_util::stream::{FuturesUnordered, StreamExt};

pub(crate) struct Executor<'a, T> {
    futures: FuturesUnordered<LocalBoxFuture<'a, T>>,
    waker: Arc<ThreadWaker>,
}

struct ThreadWaker {
    is_woken: AtomicBool,
    thread: Thread,
}

impl Wake for ThreadWaker {
    fn wake(self: Arc<Self>) {
        self.is_woken.store(true, Ordering::Release);
        self.thread.unpark();
    }
}

/// Runs one future on this thread.
pub(crate) fn block_on<T>(future: impl Future<Output = T>) -> T {
    let mut executor = Executor::new();
    executor.push(future);
    loop {
        match executor.advance().pop() {
            Some(output) => return output,
            None => executor.wait(Duration::from_secs(1)),
        }
    }
}

impl<'a, T> Executor<'a, T> {
    pub fn new() -> Self {
        let waker = ThreadWaker { is_woken: false.into(), thread: thread::current() };
        Self { futures: FuturesUnordered::new(), waker: Arc::new(waker) }
    }

    pub fn push(&mut self, future: impl Future<Output = T> + 'a) {
        self.futures.push(Box::pin(future));
    }

    pub fn is_empty(&self) -> bool {
        self.futures.is_empty()
    }

    /// Takes each future as far as it can go, and returns the outputs of those that end.
    pub fn advance(&mut self) -> Vec<T> {
        let waker = Waker::from(self.waker.clone());
        let mut outputs = Vec::new();
        loop {
            match self.futures.poll_next_unpin(&mut Context::from_waker(&waker)) {
                Poll::Ready(Some(output)) => outputs.push(output),
                Poll::Pending if self.waker.is_woken.swap(false, Ordering::Acquire) => {}
                Poll::Pending | Poll::Ready(None) => return outputs,
            }
        }
    }

    /// Sleeps until a future can go on, but no longer than `timeout`.
    pub fn wait(&self, timeout: Duration) {
        if !self.waker.is_woken.load(Ordering::Acquire) {
            thread::park_timeout(timeout);
        }
    }
}
