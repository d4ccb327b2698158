//! How Hydra and OmegaConf spell values. Nothing here knows which keys exist.

pub mod escapes;
pub mod overrides;
pub mod scalar;
