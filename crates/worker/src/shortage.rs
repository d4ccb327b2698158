//! Running out of memory, as a value that the caller can act on.

use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};

use ferl_base::{is_out_of_memory, panic_text};

/// What libtorch said of an allocation that failed.
pub struct Shortage(pub String);

pub fn attempt<T>(work: impl FnOnce() -> T) -> Result<T, Shortage> {
    catch_unwind(AssertUnwindSafe(work)).map_err(|panic| match panic_text(&*panic) {
        text if is_out_of_memory(&text) => Shortage(text),
        _ => resume_unwind(panic),
    })
}
