//! `STEP.jsonl`: one line for each response, with all that is needed to redo a step.

mod content;
mod images;

use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, BufWriter, Seek, Write};
use std::path::{Path, PathBuf};

use ferl_base::{IoContext, Result};
use ferl_config::{Settings, scrub, scrub_json};
use ferl_data::{SINGLE_TURN, Tokenizer};
use ferl_reward::Reward;
use ferl_rollout::{EpisodeGroup, Sample};
use ferl_runs::{record_file, write_atomically};
use serde_json::{Map, Value, json};

use self::content::{Content, add_images};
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
    let contents = samples()
        .map(|(group, sample)| content(group, sample, step - 1, settings, tokenizer, folder));
    let contents = contents.collect::<Result<Vec<_>>>()?;
    write_atomically(&record_file(folder, step), |file| {
        for ((group, sample), content) in samples().zip(contents) {
            let line = line(step, group, sample, sample.reward(), content);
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
            let folder = self.path.parent().expect("a file in a folder");
            let content = content(group, sample, self.step, settings, tokenizer, folder)?;
            let line = line(self.step, group, sample, sample.outcome.as_ref().ok(), content);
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

fn is_episode(group: &EpisodeGroup) -> bool {
    group.input.prompt.agent != SINGLE_TURN
}

fn content(
    group: &EpisodeGroup,
    Sample { trajectory, .. }: &Sample,
    version: u64,
    settings: &Settings,
    tokenizer: &Tokenizer,
    folder: &Path,
) -> Result<Content> {
    let is_trained = is_trained(trajectory, settings);
    let mut content = Content::new(trajectory, is_trained, version, tokenizer, folder)?;
    if is_episode(group) {
        content.decode_turns(trajectory, tokenizer)?;
    }
    Ok(content)
}

/// The first prompt that the model was given.
pub(super) fn input(sample: &Sample, tokenizer: &Tokenizer) -> Result<String> {
    tokenizer.decode(sample.trajectory.conversation().0, true)
}

fn line(
    step: u64,
    group: &EpisodeGroup,
    sample: &Sample,
    reward: Option<&Reward>,
    Content { input, input_images, sequences, turns, earlier_turns }: Content,
) -> Line {
    let (prompt, stats) = (&group.input.prompt, &sample.stats);
    let is_episode = is_episode(group);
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
    add_images(&mut line, "input_images", &input_images);
    let mut sequences = sequences.into_iter();
    line.extend(sequences.next().unwrap_or_default());
    if is_episode {
        line.insert("further_sequences".into(), sequences.collect());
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
    if is_episode {
        line.entry("turns").or_insert(turns.into());
        if !earlier_turns.is_empty() {
            line.entry("earlier_turns").or_insert(earlier_turns.into());
        }
    }
    line
}

/// Sets the score, and adds the reward's fields whose names the line does not have yet.
fn add_reward(line: &mut Line, reward: &Reward) {
    line.insert("score".into(), reward.value.into());
    for (name, value) in &reward.fields {
        line.entry(name).or_insert_with(|| scrub_json(value));
    }
}
