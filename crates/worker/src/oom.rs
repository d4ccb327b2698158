//! Running out of memory, as a value that the caller can act on.

use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};

use ferl_base::{is_out_of_memory, panic_text};

/// libtorch's message for an allocation that failed.
pub struct OutOfMemory(pub String);

/// Runs `work`, and catches its panic only if that says that memory ran out.
pub fn catch_oom<T>(work: impl FnOnce() -> T) -> Result<T, OutOfMemory> {
    catch_unwind(AssertUnwindSafe(work)).map_err(|panic| match panic_text(&*panic) {
        text if is_out_of_memory(&text) => OutOfMemory(text),
        _ => resume_unwind(panic),
    })
}
