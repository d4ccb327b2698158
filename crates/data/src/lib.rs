//! Datasets, chat templates and tokens.
//!
//! A [`RowSource`] gives rows by number. A [`PromptSet`] turns them into prompts for RL, and an
//! [`ExampleSet`] into masked conversations for SFT. Both tokenise a row when it is drawn and
//! keep none. [`Order`] says which row is drawn when.

mod columns;
mod conversation;
mod examples;
pub mod gsm8k;
mod json;
mod limits;
mod message;
mod omissions;
mod order;
mod prompts;
mod sequel;
mod source;
mod table;
#[cfg(test)]
mod testing;
mod tokenizer;
mod truncation;
mod turns;

pub use examples::{Example, ExampleSet, ExampleSummary};
pub use order::Order;
pub use prompts::{
    DataSource, Prompt, PromptSet, PromptSummary, Reads, Routing, SINGLE_TURN, TOOL_AGENT,
    tool_name,
};
pub use sequel::Sequel;
pub use source::{MemoryRows, Row, RowSource, open_files};
pub use table::{Lengths, Scan};
pub use tokenizer::{Conversation, Rendered, Speakers, Tokenizer};
