//! Commands, progress and error reports.
//!
//! [`run`] is the `ferl` command. The Python API shares its [`Terminal`] and [`catch_panics`].

mod arguments;
mod commands;
mod completions;
mod panics;
mod report;
mod serve;
mod terminal;

pub use commands::{Context, run};
pub use panics::catch_panics;
pub use terminal::{Stream, Terminal};
