//! Typed settings, overrides and verl's key names.
//!
//! [`resolve`] reads [`Sources`] in order into a list of given keys, classes each key by the tables
//! in `keys`, evaluates `${...}` references, and checks the result.

#[macro_use]
mod schema;
mod checks;
mod given;
mod keys;
mod leaf;
mod limits;
mod references;
mod resolve;
mod scalar;
mod settings;
mod sources;
#[cfg(test)]
mod tests;
mod yaml;

pub use resolve::{Command, Renamed, Resolved, resolve, resolve_partly};
pub use settings::*;
pub use sources::{Sources, config_file, recipe_names};
pub use yaml::read as read_yaml;
