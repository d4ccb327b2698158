//! The JSON of OpenAI's requests, replies and errors.

mod chat;
mod error;
mod fields;
mod length;
mod order;
mod reply;

use std::hash::{BuildHasher, RandomState};
use std::time::UNIX_EPOCH;

use serde_json::{Value, json};

pub use self::error::ApiError;
pub use self::order::Order;
pub use self::reply::Reply;
use crate::Model;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Endpoint {
    Chat,
    Completions,
}

pub fn model_card(model: &Model, created: u64) -> Value {
    json!({
        "id": model.name,
        "object": "model",
        "created": created,
        "owned_by": "ferl",
        "max_model_len": model.context,
    })
}

/// In seconds since 1970.
pub fn now() -> u64 {
    UNIX_EPOCH.elapsed().map_or(0, |time| time.as_secs())
}

/// Different at every call and in every process.
pub fn random() -> u64 {
    RandomState::new().hash_one(())
}
