//! Work sharing on torch's own OpenMP threads, whose spinning would starve a second pool.

use std::any::Any;
use std::cell::Cell;
use std::ffi::c_void;
use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::thread::LocalKey;

use super::matrix::Aligned;

unsafe extern "C" {
    /// From torch's stable C interface. Returns once every call of `body` has.
    fn torch_parallel_for(
        begin: i64,
        end: i64,
        grain_size: i64,
        body: extern "C" fn(i64, i64, *mut c_void),
        context: *mut c_void,
    ) -> i32;
}

pub(crate) fn threads() -> usize {
    tch::get_num_threads().max(1) as usize
}

/// Runs `work` on every task. Threads take tasks in order, as they become free.
pub(crate) fn for_each<I>(tasks: I, work: impl Fn(I::Item) + Sync)
where
    I: IntoIterator<IntoIter: Send>,
{
    let tasks = tasks.into_iter();
    if tasks.size_hint().1.is_some_and(|most| most <= 1) {
        return tasks.for_each(work);
    }
    let queue = Mutex::new(tasks);
    on_every_thread(|_| std::iter::from_fn(|| locked(&queue).next()).for_each(&work));
}

/// Calls `work` on each thread with its tasks, for short tasks that each fetch the next one's data.
///
/// A thread gets a run of neighbours. If it ends early, it takes half of what another has left, so
/// a core that wakes late or is slowed holds nobody up.
pub(crate) fn in_runs<T: Send>(
    tasks: &mut [T],
    work: impl Fn(&mut dyn Iterator<Item = &mut T>) + Sync,
) {
    /// One thread's remaining tasks, aligned so that no two threads' locks share a cache line.
    #[repr(align(128))]
    struct Run<'a, T>(Mutex<&'a mut [T]>);

    if tasks.len() <= 1 {
        return work(&mut tasks.iter_mut());
    }
    let runs = tasks.chunks_mut(tasks.len().div_ceil(threads()));
    let runs: Vec<_> = runs.map(|run| Run(Mutex::new(run))).collect();
    on_every_thread(|thread| {
        let Some(Run(own)) = runs.get(thread) else { return };
        let next = || locked(own).split_off_first_mut();
        let take_from = |other: usize| {
            let taken = {
                let mut other = locked(&runs[other].0);
                let kept = other.len() / 2;
                other.split_off_mut(kept..)?
            };
            let (first, rest) = taken.split_first_mut()?;
            *locked(own) = rest;
            Some(first)
        };
        let others = || (thread + 1..runs.len()).chain(0..thread);
        work(&mut std::iter::from_fn(|| next().or_else(|| others().find_map(take_from))));
    });
}

pub(super) fn locked<T>(shared: &Mutex<T>) -> MutexGuard<'_, T> {
    shared.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Calls `body` with each number below [`threads`], and passes a panic on to the caller.
fn on_every_thread(body: impl Fn(usize) + Sync) {
    type Body<'a> = &'a (dyn Fn(Range<usize>) + Sync);
    extern "C" fn call(begin: i64, end: i64, context: *mut c_void) {
        // SAFETY: `context` points at `caught`, which outlives the parallel region and is `Sync`.
        let caught = unsafe { *context.cast::<Body>() };
        caught(begin as usize..end as usize);
    }
    let panic: Mutex<Option<Box<dyn Any + Send>>> = Mutex::new(None);
    let mut caught: Body = &|threads| {
        if let Err(payload) = catch_unwind(AssertUnwindSafe(|| threads.for_each(&body))) {
            *locked(&panic) = Some(payload);
        }
    };
    // SAFETY: the signature is that of torch/csrc/stable/c/shim.h, and `call` does not unwind.
    let status =
        unsafe { torch_parallel_for(0, threads() as i64, 1, call, (&raw mut caught).cast()) };
    assert_eq!(status, 0, "torch could not start its threads");
    if let Some(payload) = locked(&panic).take() {
        resume_unwind(payload);
    }
}

/// Rows of `width` values that make a task long enough to be worth handing to a thread.
pub(crate) fn rows_per_task(width: usize) -> usize {
    (32_768 / width.max(1)).max(1)
}

/// Lends `len` floats of this thread's reusable buffer, with whatever they last held.
pub(crate) fn with_scratch<R>(len: usize, body: impl FnOnce(&mut [f32]) -> R) -> R {
    thread_local!(static SCRATCH: Cell<Aligned> = Cell::default());
    lend(&SCRATCH, len, body)
}

/// [`with_scratch`] on a second buffer, for an operand that stays packed while tasks use the first.
pub(crate) fn with_operand_scratch<R>(len: usize, body: impl FnOnce(&mut [f32]) -> R) -> R {
    thread_local!(static SCRATCH: Cell<Aligned> = Cell::default());
    lend(&SCRATCH, len, body)
}

fn lend<R>(
    buffer: &'static LocalKey<Cell<Aligned>>,
    len: usize,
    body: impl FnOnce(&mut [f32]) -> R,
) -> R {
    let mut scratch = buffer.take();
    if scratch.len() < len {
        scratch = Aligned::zeros(len.next_power_of_two());
    }
    let result = body(&mut scratch[..len]);
    buffer.set(scratch);
    result
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::{AtomicUsize, Ordering};
    use std::time::{Duration, Instant};

    use super::*;
    use crate::testing::with_threads;

    #[test]
    fn runs_do_each_task_once() {
        for (threads, count) in [(1, 9), (2, 0), (2, 1), (3, 2), (3, 1000), (7, 8), (7, 1000)] {
            let mut calls = vec![0; count];
            with_threads(threads, || in_runs(&mut calls, |tasks| tasks.for_each(|n| *n += 1)));
            assert_eq!(calls, vec![1; count]);
        }
    }

    #[test]
    fn the_rest_of_a_run_is_taken_from_a_thread_that_stalls() {
        let (mut tasks, done) = (Vec::from_iter(0..40), AtomicUsize::new(0));
        let deadline = Instant::now() + Duration::from_secs(60);
        let work = |task: &mut usize| {
            while *task == 0 && done.load(Ordering::Relaxed) < 39 {
                assert!(Instant::now() < deadline, "no thread took the other tasks");
                std::thread::yield_now();
            }
            done.fetch_add(1, Ordering::Relaxed);
        };
        with_threads(2, || in_runs(&mut tasks, |tasks| tasks.for_each(work)));
        assert_eq!(done.into_inner(), 40);
    }

    #[test]
    #[should_panic(expected = "the last task")]
    fn a_panic_on_any_thread_reaches_the_caller() {
        with_threads(3, || for_each(0..99, |task| assert!(task < 98, "the last task")));
    }
}
