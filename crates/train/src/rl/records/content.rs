//! The parts of a line that need the tokenizer: an episode's ids, text and pictures.

use std::path::Path;

use ferl_base::Result;
use ferl_data::Tokenizer;
use ferl_media::Lease;
use ferl_rollout::{TokenPath, Trajectory};
use serde_json::{Map, Value, json};

use super::images::{items_in, store};

pub(super) struct Content {
    pub input: String,
    pub input_images: Vec<Lease>,
    pub sequences: Vec<Map<String, Value>>,
    /// What the last sequence's response holds.
    pub turns: Vec<Value>,
    /// What lies between the first prompt and that response.
    pub earlier_turns: Vec<Value>,
}

impl Content {
    /// Also stores the episode's images in `records`.
    pub fn new(
        trajectory: &Trajectory,
        is_trained: bool,
        tokenizer: &Tokenizer,
        records: &Path,
    ) -> Result<Self> {
        let first_prompt = trajectory.first_prompt().unwrap_or_default();
        let input_images = items_in(first_prompt, tokenizer)?;
        input_images.iter().try_for_each(|item| store(records, item))?;
        let (mut sequences, mut turns, mut earlier_turns) = (Vec::new(), Vec::new(), Vec::new());
        for (index, path) in trajectory.paths.iter().enumerate() {
            let whole = [&path.prompt[..], &path.response].concat();
            let items = items_in(&whole, tokenizer)?;
            items.iter().try_for_each(|item| store(records, item))?;
            sequences.push(sequence(path, &items, is_trained, tokenizer)?);

            earlier_turns.append(&mut turns);
            if index > 0 || *path.prompt != *first_prompt {
                earlier_turns.push(turn(last_message(&path.prompt, tokenizer), false, tokenizer)?);
            }
            turns = response_turns(path, tokenizer)?;
        }
        let input = tokenizer.decode(first_prompt, true)?;
        Ok(Self { input, input_images, sequences, turns, earlier_turns })
    }
}

/// What the model was asked to answer: all that follows the last end of a message but one.
fn last_message<'a>(prompt: &'a [u32], tokenizer: &Tokenizer) -> &'a [u32] {
    let ends = tokenizer.eos_ids();
    let earlier = prompt.rsplitn(3, |id| ends.contains(id)).nth(2);
    &prompt[earlier.map_or(0, |earlier| earlier.len() + 1)..]
}

/// Adds a field with the items' digests, if there are any.
pub(super) fn add_images(fields: &mut Map<String, Value>, name: &str, items: &[Lease]) {
    if !items.is_empty() {
        fields.insert(name.into(), items.iter().map(|item| item.digest.to_string()).collect());
    }
}

fn sequence(
    path: &TokenPath,
    items: &[Lease],
    is_trained: bool,
    tokenizer: &Tokenizer,
) -> Result<Map<String, Value>> {
    let mask = path.data.mask.iter().map(|&is_sampled| u8::from(is_sampled && is_trained));
    let mut fields = Map::from_iter([
        ("prompt_ids".into(), json!(tokenizer.plain_ids(&path.prompt)?)),
        ("response_ids".into(), json!(tokenizer.plain_ids(&path.response)?)),
        ("response_mask".into(), mask.collect()),
        ("log_probs".into(), json!(path.data.rollout_log_probs)),
    ]);
    add_images(&mut fields, "images", items);
    Ok(fields)
}

/// The response, cut wherever the model begins or ends a turn.
fn response_turns(path: &TokenPath, tokenizer: &Tokenizer) -> Result<Vec<Value>> {
    let mut ids = &path.response[..];
    let runs = path.data.mask.chunk_by(|a, b| a == b);
    runs.map(|run| turn(ids.split_off(..run.len()).expect("a flag for each id"), run[0], tokenizer))
        .collect()
}

fn turn(ids: &[u32], is_own: bool, tokenizer: &Tokenizer) -> Result<Value> {
    let text = tokenizer.decode(ids, true)?;
    let mut fields = Map::from_iter([("own".into(), is_own.into()), ("text".into(), text.into())]);
    add_images(&mut fields, "images", &items_in(ids, tokenizer)?);
    Ok(fields.into())
}
