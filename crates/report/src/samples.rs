//! Some of the groups in a folder of `STEP.jsonl` files, within a budget of bytes.

use std::collections::VecDeque;
use std::ops::ControlFlow;
use std::path::Path;

use ferl_base::{IoContext, Result};
use ferl_runs::{record_file, recorded_steps};
use serde::de::IgnoredAny;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use crate::lines;
use crate::pictures::Pictures;
use crate::text::{Piece, Turn, abridge, pieces};

const MAX_STEPS: usize = 40;
const MAX_RESPONSES: usize = 32;
const MAX_FIELDS: usize = 24;

/// The fields of a record that the page has no use for.
const UNSHOWN: &[&str] =
    &["step", "prompt_ids", "log_probs", "weight_versions", "further_sequences", "images"];

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Samples {
    recorded_steps: usize,
    steps: Vec<ShownStep>,
    pictures: Pictures,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct ShownStep {
    step: u64,
    /// The file's first groups. Training takes them at random, and validation in a fixed order.
    groups: Vec<ShownGroup>,
    has_more: bool,
}

#[derive(Serialize)]
struct ShownGroup {
    id: String,
    source: Option<String>,
    truth: Option<String>,
    prompt: Vec<Piece>,
    /// The scores of all the group's responses, shown or not.
    scores: Vec<Option<f64>>,
    responses: Vec<ShownResponse>,
}

#[derive(Serialize)]
struct ShownResponse {
    text: Vec<Piece>,
    tokens: Option<usize>,
    /// How many of the response's tokens are trained on.
    learned: Option<usize>,
    error: Option<String>,
    fields: Vec<(String, String)>,
}

/// A line of the file. See "Rollout files" in `docs/runs.md`.
#[derive(Deserialize)]
struct Record {
    uid: String,
    input: String,
    #[serde(default)]
    input_images: Vec<String>,
    output: String,
    score: Option<f64>,
    gts: Option<Value>,
    data_source: Option<Value>,
    reward_error: Option<Value>,
    response_ids: Option<Vec<IgnoredAny>>,
    response_mask: Option<Vec<u8>>,
    #[serde(flatten)]
    fields: Map<String, Value>,
}

impl Samples {
    /// Reads groups up to `budget` bytes, and at most one beyond, and as many bytes of their
    /// pictures. `None` if no step is recorded.
    pub fn read(folder: &Path, budget: usize, gaps: &mut Vec<String>) -> Result<Option<Self>> {
        let recorded = recorded_steps(folder).at(folder, "list the recorded responses")?;
        let chosen = spread(recorded.len(), MAX_STEPS);
        let (mut steps, mut left) = (Vec::new(), budget);
        for &index in &chosen {
            let path = record_file(folder, recorded[index]);
            let share = left.min(budget / chosen.len());
            let step = ShownStep::read(&path, recorded[index], share, gaps)?;
            left = left.saturating_sub(size(&step));
            steps.push(step);
            if left == 0 {
                break;
            }
        }
        steps.retain(|step| !step.groups.is_empty());
        let pictures = pictures_of(&steps, folder, budget);
        steps.sort_by_key(|step| step.step);
        Ok((!steps.is_empty()).then_some(Self { recorded_steps: recorded.len(), steps, pictures }))
    }
}

/// Each step has an equal share of the budget, and passes on what it leaves.
fn pictures_of(steps: &[ShownStep], folder: &Path, mut budget: usize) -> Pictures {
    let mut pictures = Pictures::default();
    for (index, step) in steps.iter().enumerate() {
        let digests = step.groups.iter().flat_map(ShownGroup::digests);
        budget =
            budget.saturating_sub(pictures.add(folder, digests, budget / (steps.len() - index)));
    }
    pictures
}

impl ShownStep {
    /// Reads no further than the groups that it keeps, of which there is at least one.
    fn read(path: &Path, step: u64, budget: usize, gaps: &mut Vec<String>) -> Result<Self> {
        let (mut groups, mut used, mut has_more) = (Vec::<ShownGroup>::new(), 0, false);
        lines::read(path, gaps, |record: Record| {
            match groups.last_mut() {
                Some(group) if group.id == record.uid => group.add(record),
                last => {
                    if let Some(bytes) = last.map(|group| size(group)) {
                        used += bytes;
                        // The next group is likely to be as large.
                        has_more = used + bytes > budget;
                    }
                    if has_more {
                        return ControlFlow::Break(());
                    }
                    groups.push(ShownGroup::new(record));
                }
            }
            ControlFlow::Continue(())
        })?;
        Ok(Self { step, groups, has_more })
    }
}

impl ShownGroup {
    fn new(first: Record) -> Self {
        let prompt =
            Turn { own: true, text: first.input.clone(), images: first.input_images.clone() };
        let mut group = Self {
            id: first.uid.clone(),
            source: first.data_source.as_ref().map(abridge),
            truth: first.gts.as_ref().map(abridge),
            prompt: pieces(&[prompt]),
            scores: Vec::new(),
            responses: Vec::new(),
        };
        group.add(first);
        group
    }

    fn digests(&self) -> impl Iterator<Item = &str> {
        let responses = self.responses.iter().flat_map(|response| &response.text);
        let lists = self.prompt.iter().chain(responses).filter_map(|piece| match piece {
            Piece::Images(digests) => Some(digests),
            _ => None,
        });
        lists.flatten().map(String::as_str)
    }

    fn add(&mut self, record: Record) {
        self.scores.push(record.score);
        if self.responses.len() < MAX_RESPONSES {
            self.responses.push(record.into());
        }
    }
}

impl From<Record> for ShownResponse {
    fn from(mut record: Record) -> Self {
        // A field of one of these names that holds no turns is the reward's.
        let mut take_turns = |name: &str| {
            let turns = Vec::<Turn>::deserialize(record.fields.get(name)?).ok()?;
            record.fields.shift_remove(name);
            Some(turns)
        };
        let mut turns = take_turns("earlier_turns").unwrap_or_default();
        let whole = || vec![Turn { own: true, text: record.output, images: Vec::new() }];
        turns.extend(take_turns("turns").filter(|turns| !turns.is_empty()).unwrap_or_else(whole));
        let fields = (record.fields.iter())
            .filter(|(name, value)| !UNSHOWN.contains(&name.as_str()) && !is_empty_list(value));
        Self {
            text: pieces(&turns),
            tokens: record.response_ids.map(|ids| ids.len()),
            learned: record.response_mask.map(|mask| mask.iter().filter(|&&bit| bit > 0).count()),
            error: record.reward_error.as_ref().map(abridge),
            fields: (fields.take(MAX_FIELDS).map(|(name, value)| (name.clone(), abridge(value))))
                .collect(),
        }
    }
}

fn is_empty_list(value: &Value) -> bool {
    value.as_array().is_some_and(Vec::is_empty)
}

/// The bytes that `part` takes in the page.
fn size(part: &impl Serialize) -> usize {
    serde_json::to_string(part).map_or(0, |json| crate::page::inert(&json).len())
}

/// At most `most` indices below `len`: the last, the first, and then others at even distances, from
/// coarse to fine. So they are spread over the run wherever the budget ends.
fn spread(len: usize, most: usize) -> Vec<usize> {
    let last = match len.min(most) {
        count @ (0 | 1) => return Vec::from_iter(len - count..len),
        count => count - 1,
    };
    let (mut order, mut spans) = (vec![last, 0], VecDeque::from([(0, last)]));
    while let Some((start, end)) = spans.pop_front() {
        if end - start > 1 {
            let middle = start.midpoint(end);
            order.push(middle);
            spans.extend([(start, middle), (middle, end)]);
        }
    }
    order.into_iter().map(|place| place * (len - 1) / last).collect()
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn steps_are_chosen_from_coarse_to_fine() {
        assert_eq!([spread(0, 5), spread(1, 5), spread(3, 5)], [&[][..], &[0], &[2, 0, 1]]);
        assert_eq!(spread(1001, 5), [1000, 0, 500, 250, 750]);
    }

    #[test]
    fn the_budget_first_limits_the_groups_and_then_the_steps() {
        let folder = tempfile::tempdir().unwrap();
        let record = |place: usize| {
            let uid = format!("prompt-{}", place / 2);
            format!("{}\n", json!({"uid": uid, "input": "?", "output": "<".repeat(1000)}))
        };
        for step in 1..=5 {
            let lines = String::from_iter((0..8).map(record));
            std::fs::write(record_file(folder.path(), step), lines).unwrap();
        }
        // A group takes a little over 12,000 bytes once it is escaped.
        let kept = |budget| {
            let samples = Samples::read(folder.path(), budget, &mut Vec::new()).unwrap().unwrap();
            assert!(size(&samples) < budget + 13_000);
            Vec::from_iter(samples.steps.iter().map(|it| (it.step, it.groups.len(), it.has_more)))
        };
        assert_eq!(kept(260_000), [1, 2, 3, 4, 5].map(|step| (step, 4, false)));
        assert_eq!(kept(130_000), [1, 2, 3, 4, 5].map(|step| (step, 2, true)));
        assert_eq!(kept(30_000), [1, 3, 5].map(|step| (step, 1, true)));
    }
}
