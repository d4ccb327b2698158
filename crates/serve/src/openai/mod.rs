//! The JSON of OpenAI's requests and errors.

mod chat;
mod error;
mod fields;
pub mod length;
mod request;

use std::hash::{BuildHasher, RandomState};
use std::time::UNIX_EPOCH;

use serde_json::{Value, json};

pub use self::chat::ImagePart;
pub use self::error::ApiError;
pub use self::request::{CompletionRequest, ParsedRequest};
use crate::ServedModel;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Endpoint {
    Chat,
    Completions,
}

pub fn model_card(model: &ServedModel, created: u64) -> Value {
    json!({
        "id": model.name,
        "object": "model",
        "created": created,
        "owned_by": "ferl",
        "max_model_len": model.context,
    })
}

/// The time in seconds since 1970.
pub fn now() -> u64 {
    UNIX_EPOCH.elapsed().map_or(0, |time| time.as_secs())
}

/// A number that differs at every call and in every process.
pub fn random() -> u64 {
    RandomState::new().hash_one(())
}
