//! Images and videos in a pass, for the sampler and the learner alike.
//!
//! A [`Placement`] says where a sequence shows its items. [`VisualRows`] gathers the parts of
//! placements that one pass computes, and the [`Encoder`] gives their features: the tower's output,
//! which is [N, W] for N visual tokens.

mod cache;
mod encoder;
mod encoders;
mod placement;
mod rows;
mod tapes;

pub use self::encoder::{Encoder, calls, item_tokens};
pub use self::encoders::Encoders;
pub use self::placement::Placement;
pub use self::rows::VisualRows;
