//! The parts of a line that need the tokenizer: an episode's ids, text and pictures.

use std::collections::HashSet;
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
    /// For an episode: what the last sequence's response holds.
    pub turns: Vec<Value>,
    /// What lies between the first prompt and that response.
    pub earlier_turns: Vec<Value>,
}

impl Content {
    /// Also stores the episode's images in `records`. `version` is that of the present weights.
    pub fn new(
        trajectory: &Trajectory,
        is_trained: bool,
        version: u64,
        tokenizer: &Tokenizer,
        records: &Path,
    ) -> Result<Self> {
        let first_prompt = trajectory.first_prompt().unwrap_or_default();
        let input_images = items_in(first_prompt, tokenizer)?;
        let (mut sequences, mut shown) = (Vec::new(), input_images.clone());
        for path in &trajectory.paths {
            let whole = [&path.prompt[..], &path.response].concat();
            let items = items_in(&whole, tokenizer)?;
            sequences.push(sequence(path, &items, is_trained, version, tokenizer)?);
            shown.extend(items);
        }
        let mut stored = HashSet::new();
        shown.retain(|item| stored.insert(item.digest));
        shown.iter().try_for_each(|item| store(records, item))?;
        let input = tokenizer.decode(first_prompt, true)?;
        Ok(Self { input, input_images, sequences, turns: Vec::new(), earlier_turns: Vec::new() })
    }

    /// Adds the text of each turn, which a response of a single turn does without.
    pub fn decode_turns(&mut self, trajectory: &Trajectory, tokenizer: &Tokenizer) -> Result<()> {
        for (index, path) in trajectory.paths.iter().enumerate() {
            self.earlier_turns.append(&mut self.turns);
            if index > 0 || Some(&*path.prompt) != trajectory.first_prompt() {
                let message = last_message(&path.prompt, tokenizer);
                self.earlier_turns.push(turn(message, false, tokenizer)?);
            }
            self.turns = response_turns(path, tokenizer)?;
        }
        Ok(())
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
    version: u64,
    tokenizer: &Tokenizer,
) -> Result<Map<String, Value>> {
    // Only a custom loop that never sampled has no versions. The present weights score its tokens.
    let mut versions = path.data.weight_versions.clone();
    versions.resize(path.response.len(), version);
    let mask = path.data.mask.iter().map(|&is_sampled| u8::from(is_sampled && is_trained));
    let mut fields = Map::from_iter([
        ("prompt_ids".into(), json!(tokenizer.plain_ids(&path.prompt)?)),
        ("response_ids".into(), json!(tokenizer.plain_ids(&path.response)?)),
        ("response_mask".into(), mask.collect()),
        ("log_probs".into(), json!(path.data.rollout_log_probs)),
        ("weight_versions".into(), versions.into()),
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
