//! `STEP.jsonl`: one line for each response, with all that is needed to redo a step.

use std::path::Path;

use ferl_base::Result;
use ferl_config::Settings;
use ferl_data::{SINGLE_TURN, Tokenizer};
use ferl_rollout::{Group, Sample};
use serde_json::{Value, json};

use super::batch::is_trained;
use crate::run::{record_file, write_atomically};

pub(super) fn write(
    folder: &Path,
    step: u64,
    groups: &[Group],
    settings: &Settings,
    tokenizer: &Tokenizer,
) -> Result<()> {
    let samples =
        || groups.iter().flat_map(|group| group.samples.iter().map(move |sample| (group, sample)));
    let decode = |(group, sample): (&Group, &Sample)| {
        let is_episode = group.draw.prompt.agent != SINGLE_TURN;
        let turns = is_episode.then(|| turns(sample, tokenizer)).transpose()?;
        Ok((input(sample, tokenizer)?, turns))
    };
    let texts = samples().map(decode).collect::<Result<Vec<_>>>()?;
    write_atomically(&record_file(folder, step), |file| {
        for ((group, sample), (input, turns)) in samples().zip(texts) {
            writeln!(file, "{}", line(step, group, &input, turns, sample, settings))?;
        }
        Ok(())
    })
}

/// The first prompt that the model was given.
pub(super) fn input(sample: &Sample, tokenizer: &Tokenizer) -> Result<String> {
    tokenizer.decode(sample.transcript.conversation().0, true)
}

/// The last sequence's response as text, cut wherever the model begins or ends a turn.
fn turns(sample: &Sample, tokenizer: &Tokenizer) -> Result<Value> {
    let Some(path) = sample.transcript.paths.last() else {
        return Ok(json!([]));
    };
    let mut ids = &path.response[..];
    let turns = path.is_own.chunk_by(|a, b| a == b).map(|run| {
        let turn = ids.split_off(..run.len()).expect("a flag for each id");
        Ok(json!({"own": run[0], "text": tokenizer.decode(turn, true)?}))
    });
    turns.collect()
}

fn tokens(path: &ferl_rollout::Path, is_trained: bool) -> Value {
    json!({
        "prompt_ids": path.prompt,
        "response_ids": path.response,
        "response_mask": Vec::from_iter(path.is_own.iter().map(|&is_own| u8::from(is_own && is_trained))),
        "log_probs": path.log_probs,
    })
}

fn line(
    step: u64,
    group: &Group,
    input: &str,
    turns: Option<Value>,
    sample: &Sample,
    settings: &Settings,
) -> Value {
    let (prompt, Sample { transcript, conduct, .. }) = (&group.draw.prompt, sample);
    let mut line = json!({
        "input": input,
        "output": sample.text,
        "gts": prompt.ground_truth,
        "score": sample.outcome.as_ref().ok().map(|reward| reward.value),
        "step": step,
        "uid": format!("prompt-{}", group.draw.number),
        "data_source": prompt.data_source,
    });
    let fields = line.as_object_mut().expect("an object");
    let mut paths =
        transcript.paths.iter().map(|path| tokens(path, is_trained(transcript, settings)));
    if let Some(Value::Object(first)) = paths.next() {
        fields.extend(first);
    }
    if turns.is_some() {
        fields.insert("further_sequences".into(), paths.collect());
        fields.insert("num_turns".into(), conduct.turns().into());
        fields.insert(
            "turn_rewards".into(),
            conduct.turn_rewards.iter().map(|&(_, reward)| reward).collect(),
        );
    }
    if let Some(greedy) = &group.greedy {
        fields.insert(
            "greedy_score".into(),
            json!(greedy.outcome.as_ref().ok().map(|reward| reward.value)),
        );
    }
    match &sample.outcome {
        // A reward's field never replaces one of ours.
        Ok(reward) => {
            for (name, value) in &reward.fields {
                fields.entry(name).or_insert_with(|| value.clone());
            }
        }
        Err(failure) => drop(fields.insert("reward_error".into(), failure.to_string().into())),
    }
    // This one gives way, since rewards had the name first.
    if let Some(turns) = turns {
        fields.entry("turns").or_insert(turns);
    }
    line
}
