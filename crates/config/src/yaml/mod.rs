//! YAML as verl reads it: libyaml's syntax, with OmegaConf's types.
//!
//! Both ways work on libyaml's events. Only those tell `no`, which is false, from `"no"`.

mod read;
mod write;

pub use read::{LAYOUT, read};
pub use write::write;
