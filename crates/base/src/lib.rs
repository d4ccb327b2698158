//! Errors with remedies, keyed random streams and the profiler: what every other crate shares.

mod error;
mod python;
mod random;
pub mod trace;
mod units;

pub use error::{Error, IoContext, Problem, Problems, Result, is_out_of_memory, panic_text};
pub use python::python_module;
pub use random::{Purpose, Stream};
pub use units::{Bytes, count};
