//! OpenAI's HTTP API on a sampler. It never sees a tensor.
//!
//! The calling thread drives the sampler and deals only in tokens (`engine`). A second thread does
//! all that concerns connections (`server`, `routes`, `origin`), JSON (`openai`) and text (`choice`).
//! In training, episodes take the engine's place (`gateway`).

mod answer;
mod choice;
mod engine;
mod gateway;
mod openai;
mod origin;
mod routes;
mod server;
mod spelling;
#[cfg(test)]
mod tests;
mod text;

pub use gateway::AgentGateway;
pub use server::{Access, Model, Server};
