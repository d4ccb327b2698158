//! `STEP.jsonl`: one line for each response, with all that is needed to redo a step.

use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, BufWriter, Seek, Write};
use std::path::{Path, PathBuf};

use ferl_base::{IoContext, Result};
use ferl_config::{Settings, scrub};
use ferl_data::{SINGLE_TURN, Tokenizer};
use ferl_reward::Reward;
use ferl_rollout::{EpisodeGroup, Sample};
use ferl_runs::{record_file, write_atomically};
use serde_json::{Map, Value, json};

use super::batch::is_trained;

type Line = Map<String, Value>;

pub(super) fn write(
    folder: &Path,
    step: u64,
    groups: &[EpisodeGroup],
    settings: &Settings,
    tokenizer: &Tokenizer,
) -> Result<()> {
    let samples =
        || groups.iter().flat_map(|group| group.samples.iter().map(move |sample| (group, sample)));
    let texts = samples().map(|(group, sample)| Texts::decode(group, sample, tokenizer));
    let texts = texts.collect::<Result<Vec<_>>>()?;
    write_atomically(&record_file(folder, step), |file| {
        for ((group, sample), texts) in samples().zip(texts) {
            let line = line(step, group, sample, sample.reward(), texts, settings);
            writeln!(file, "{}", Value::Object(line))?;
        }
        Ok(())
    })
}

/// A validation's lines, until the last response has settled what the failed ones score.
///
/// They wait in a file without a name, which the system removes however the process ends.
pub(super) struct Spool {
    path: PathBuf,
    step: u64,
    file: BufWriter<File>,
}

impl Spool {
    /// Begins the line of a response that still lacks its penalty.
    const FAILED: &str = "!";

    pub fn new(folder: &Path, step: u64) -> Result<Self> {
        let path = record_file(folder, step);
        let file = fs::create_dir_all(folder).and_then(|()| tempfile::tempfile_in(folder));
        Ok(Self { file: BufWriter::new(file.at(&path, "write the file")?), path, step })
    }

    pub fn add(
        &mut self,
        group: &EpisodeGroup,
        settings: &Settings,
        tokenizer: &Tokenizer,
    ) -> Result<()> {
        for sample in &group.samples {
            let texts = Texts::decode(group, sample, tokenizer)?;
            let line =
                line(self.step, group, sample, sample.outcome.as_ref().ok(), texts, settings);
            let mark = if sample.penalty.is_some() { Self::FAILED } else { "" };
            writeln!(self.file, "{mark}{}", Value::Object(line))
                .at(&self.path, "write the file")?;
        }
        Ok(())
    }

    /// `penalty` gives a failed response's reward, by its data source.
    pub fn publish(self, penalty: impl Fn(&str) -> Reward) -> Result<()> {
        write_atomically(&self.path, |file| {
            let mut spooled = self.file.into_inner().map_err(io::IntoInnerError::into_error)?;
            spooled.rewind()?;
            for text in BufReader::new(spooled).lines() {
                let text = text?;
                let Some(failed) = text.strip_prefix(Self::FAILED) else {
                    writeln!(file, "{text}")?;
                    continue;
                };
                let mut line: Line = serde_json::from_str(failed)?;
                let reward = penalty(line["data_source"].as_str().unwrap_or_default());
                add_reward(&mut line, &reward);
                writeln!(file, "{}", Value::Object(line))?;
            }
            Ok(())
        })
    }
}

/// The parts of a line that need the tokenizer.
struct Texts {
    input: String,
    /// `None` for the single-turn agent.
    turns: Option<Value>,
}

impl Texts {
    fn decode(group: &EpisodeGroup, sample: &Sample, tokenizer: &Tokenizer) -> Result<Self> {
        let is_episode = group.input.prompt.agent != SINGLE_TURN;
        let turns = is_episode.then(|| turns(sample, tokenizer)).transpose()?;
        Ok(Self { input: input(sample, tokenizer)?, turns })
    }
}

/// The first prompt that the model was given.
pub(super) fn input(sample: &Sample, tokenizer: &Tokenizer) -> Result<String> {
    tokenizer.decode(sample.trajectory.conversation().0, true)
}

/// The last sequence's response as text, cut wherever the model begins or ends a turn.
fn turns(sample: &Sample, tokenizer: &Tokenizer) -> Result<Value> {
    let Some(path) = sample.trajectory.paths.last() else {
        return Ok(json!([]));
    };
    let mut ids = &path.response[..];
    let turns = path.data.mask.chunk_by(|a, b| a == b).map(|run| {
        let turn = ids.split_off(..run.len()).expect("a flag for each id");
        Ok(json!({"own": run[0], "text": tokenizer.decode(turn, true)?}))
    });
    turns.collect()
}

fn tokens(path: &ferl_rollout::TokenPath, is_trained: bool) -> Value {
    json!({
        "prompt_ids": path.prompt,
        "response_ids": path.response,
        "response_mask": Vec::from_iter(path.data.mask.iter().map(|&is_sampled| u8::from(is_sampled && is_trained))),
        "log_probs": path.data.rollout_log_probs,
    })
}

fn line(
    step: u64,
    group: &EpisodeGroup,
    sample: &Sample,
    reward: Option<&Reward>,
    Texts { input, turns }: Texts,
    settings: &Settings,
) -> Line {
    let (prompt, Sample { trajectory, stats, .. }) = (&group.input.prompt, sample);
    let Value::Object(mut line) = json!({
        "input": input,
        "output": sample.text,
        "gts": prompt.ground_truth,
        "score": null,
        "step": step,
        "uid": format!("prompt-{}", group.input.index),
        "data_source": prompt.data_source,
    }) else {
        unreachable!("it is written as an object");
    };
    let mut paths =
        trajectory.paths.iter().map(|path| tokens(path, is_trained(trajectory, settings)));
    if let Some(Value::Object(first)) = paths.next() {
        line.extend(first);
    }
    if turns.is_some() {
        line.insert("further_sequences".into(), paths.collect());
        line.insert("num_turns".into(), stats.turns().into());
        let turn_rewards = stats.turn_rewards.iter().map(|&(_, reward)| reward);
        line.insert("turn_rewards".into(), turn_rewards.collect());
    }
    if let Some(greedy) = &group.greedy {
        line.insert("greedy_score".into(), json!(greedy.reward().map(|reward| reward.value)));
    }
    if let Err(failure) = &sample.outcome {
        line.insert("reward_error".into(), scrub(&failure.to_string()).into());
    }
    if let Some(reward) = reward {
        add_reward(&mut line, reward);
    }
    // A reward's field named `turns` takes precedence.
    if let Some(turns) = turns {
        line.entry("turns").or_insert(turns);
    }
    line
}

/// Sets the score, and adds the reward's fields whose names the line does not have yet.
fn add_reward(line: &mut Line, reward: &Reward) {
    line.insert("score".into(), reward.value.into());
    for (name, value) in &reward.fields {
        line.entry(name).or_insert_with(|| scrubbed(value));
    }
}

/// A grader's texts may quote the key that it was given, as in the address of a failed request.
fn scrubbed(value: &Value) -> Value {
    match value {
        Value::String(text) => scrub(text).into(),
        Value::Array(items) => items.iter().map(scrubbed).collect(),
        Value::Object(fields) => Value::Object(
            fields.iter().map(|(name, item)| (name.clone(), scrubbed(item))).collect(),
        ),
        other => other.clone(),
    }
}
