//! OpenAI's HTTP API on a sampler. It never sees a tensor.
//!
//! The calling thread drives the sampler and deals only in tokens (`engine`). A second thread does
//! all that concerns connections (`server`, `routes`, `access`), JSON (`openai`, `response`) and
//! text (`choice`, `message`). `images` are decoded in the background.
//! In training, episodes are the backend in place of the engine (`gateway`).

mod access;
mod choice;
mod detokenizer;
mod engine;
mod gateway;
mod generation;
mod images;
mod keep_alive;
mod message;
mod openai;
mod response;
mod routes;
mod server;
#[cfg(test)]
mod tests;
mod token_bytes;

use std::sync::Arc;

pub use access::Access;
use ferl_data::Tokenizer;
use ferl_rollout::formats::Format;
pub use gateway::AgentGateway;
pub use images::ImagePolicy;
pub use server::Server;

/// What the server needs to know of the sampler's model.
pub struct ServedModel {
    /// The name that clients ask for.
    pub name: String,
    pub tokenizer: Arc<Tokenizer>,
    pub stop_tokens: Vec<u32>,
    /// How it writes tool calls and reasoning.
    pub format: &'static Format,
    /// Whether reasoning is `reasoning_content`, and not content, where a request does not say.
    pub separates_reasoning: bool,
    /// The number of embeddings.
    pub vocabulary: usize,
    /// The most tokens in a prompt and a response together.
    pub context: usize,
}
