//! The threads on which files are read and decoded, away from the sampler's.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, LazyLock, Mutex, mpsc};
use std::thread;

use ferl_base::{Error, Result, panic_text};
use tokio::sync::oneshot;

type Job = Box<dyn FnOnce() + Send>;

/// The threads start with the first job, so a run without images has none.
static QUEUE: LazyLock<mpsc::Sender<Job>> = LazyLock::new(|| {
    let (sender, jobs) = mpsc::channel::<Job>();
    let jobs = Arc::new(Mutex::new(jobs));
    for _ in 0..thread::available_parallelism().map_or(2, usize::from).clamp(2, 8) {
        let jobs = jobs.clone();
        let work = move || {
            while let Some(job) = jobs.lock().ok().and_then(|jobs| jobs.recv().ok()) {
                job();
            }
        };
        thread::Builder::new().name("ferl-media".into()).spawn(work).expect("a thread starts");
    }
    sender
});

/// Queues `work` at once. The future needs no particular runtime, and dropping it cancels work that
/// has not begun.
pub fn in_background<T, F>(work: F) -> impl Future<Output = Result<T>> + Send + use<T, F>
where
    T: Send + 'static,
    F: FnOnce() -> Result<T> + Send + 'static,
{
    let (sender, receiver) = oneshot::channel();
    let job = move || {
        if !sender.is_closed() {
            let panicked = |panic: Box<_>| Err(Error::internal("images", panic_text(&*panic)));
            // Nobody may be waiting any more.
            let _ = sender.send(catch_unwind(AssertUnwindSafe(work)).unwrap_or_else(panicked));
        }
    };
    QUEUE.send(Box::new(job)).expect("the threads never end");
    async { receiver.await.expect("a job whose future lives is run") }
}
