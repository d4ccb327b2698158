//! Typed settings, overrides and verl's key names.
//!
//! [`resolve`] reads [`Sources`] in order into a list of given keys, classes each key by the tables
//! in `keys`, evaluates `${...}` references, and checks the result. Settings leave the process
//! only as [`Resolved::shown`] gives them, without their secrets.

mod changes;
mod checks;
mod given;
mod interpolation;
mod keys;
#[macro_use]
mod leaf;
mod limits;
mod resolve;
#[macro_use]
mod schema;
mod secrets;
mod settings;
mod sources;
mod syntax;
#[cfg(test)]
mod tests;
mod yaml;

pub use changes::{Change, ChangeKind, changes};
pub use resolve::{Command, Renamed, Resolved, resolve, resolve_partly};
pub use secrets::{read_saved, scrub, scrub_json};
pub use settings::*;
pub use sources::{Sources, config_file, recipe_names};
pub use yaml::read as read_yaml;
