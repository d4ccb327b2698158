//! Datasets, chat templates and tokens.
//!
//! A [`RowSource`] gives rows by number. A [`PromptSet`] turns them into prompts for RL, and an
//! [`ExampleSet`] into masked conversations for SFT. Both tokenise a row when it is read and
//! keep none. [`RowOrder`] says which row each position of an epoch holds, and a [`Prefetcher`]
//! decodes the images of the next rows in the background.

mod columns;
mod conversation;
mod examples;
pub mod gsm8k;
mod json;
mod limits;
mod media;
mod message;
mod omissions;
mod order;
mod prefetch;
mod prompts;
mod source;
mod table;
#[cfg(test)]
mod testing;
mod tokenizer;
mod truncation;
mod turn_suffix;
mod turns;

pub use examples::{Example, ExampleSet, ExampleSummary};
pub use media::MediaSummary;
pub use order::RowOrder;
pub use prefetch::{Dataset, Prefetcher};
pub use prompts::{
    DataSource, EnvironmentRows, Prompt, PromptSet, PromptSummary, Reads, Routing, SINGLE_TURN,
    TOOL_AGENT, tool_name,
};
pub use source::{
    MemoryRows, Row, RowSource, Split, lists_environments, open_environments, open_files,
};
pub use table::{Lengths, Scan};
pub use tokenizer::{Conversation, Rendered, Speakers, Tokenizer};
pub use turn_suffix::{Endings, TurnSuffix};
