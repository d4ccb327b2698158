//! A line of `groups.jsonl`. JSON gives back every finite float exactly, and has `null` for NaN.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use ferl_base::Result;
use ferl_config::{scrub, scrub_json};
use ferl_data::{Prompt, Tokenizer};
use ferl_media::Lease;
use ferl_plugins::{Failure, FailureKind};
use ferl_protocol::TokenData;
use ferl_reward::Reward;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};

use super::ids::{StoredIds, number};
use super::media::{StoredItem, StoredMedia};
use super::unfit;
use crate::episode::{Counter, EpisodeStats, TokenPath, Trajectory};
use crate::group::{EpisodeGroup, IndexedPrompt, Sample};

#[derive(Serialize, Deserialize)]
pub(super) struct StoredGroup {
    /// How many prompts the run had drawn before this group's.
    pub draw: u64,
    /// See [`row_checksum`].
    row: u32,
    /// The images and videos, and the prompts, that the samples refer to by their places here.
    items: Vec<StoredItem>,
    prompts: Vec<StoredIds>,
    samples: Vec<StoredSample>,
    greedy: Option<StoredSample>,
}

#[derive(Serialize, Deserialize)]
struct StoredSample {
    first_prompt: usize,
    sequences: Vec<StoredSequence>,
    items: Vec<usize>,
    entropies: Vec<Option<f32>>,
    length: usize,
    is_cut_off: bool,
    score: f64,
    fields: Map<String, Value>,
    stats: StoredStats,
}

#[derive(Serialize, Deserialize)]
struct StoredSequence {
    prompt: usize,
    response: StoredIds,
    /// 1 where the model sampled the token. The columns are as long as the response.
    mask: Vec<u8>,
    log_probs: Vec<Option<f64>>,
    weight_versions: Vec<u64>,
}

#[derive(Serialize, Deserialize)]
struct StoredStats {
    replies: usize,
    reported_turns: Option<usize>,
    /// Those above 0, by their names in the metrics.
    counts: BTreeMap<String, usize>,
    turn_rewards: Vec<(usize, f64)>,
    has_tools: bool,
    tool_failure: Option<StoredFailure>,
}

#[derive(Serialize, Deserialize)]
struct StoredFailure {
    tool: String,
    #[serde(serialize_with = "as_text")]
    kind: FailureKind,
    detail: String,
}

fn as_text<S: serde::Serializer>(kind: &FailureKind, to: S) -> Result<S::Ok, S::Error> {
    to.collect_str(kind)
}

/// Changes with all that a row gives to its episodes and its reward, its images included.
fn row_checksum(prompt: &Prompt, tokenizer: &Tokenizer) -> Result<u32> {
    let Prompt { messages, data_source, ground_truth, extra_info, agent, row, .. } = prompt;
    let ids = tokenizer.plain_ids(&prompt.ids)?;
    let items = Vec::from_iter(prompt.media.iter().map(|item| item.digest.to_string()));
    let all = json!([ids, items, messages, data_source, ground_truth, extra_info, agent, row]);
    Ok(crc32fast::hash(all.to_string().as_bytes()))
}

/// Gathers what the samples of one group share.
struct Writer<'a> {
    tokenizer: &'a Tokenizer,
    items: Vec<Lease>,
    prompts: Vec<StoredIds>,
    prompt_numbers: HashMap<&'a [u32], usize>,
}

impl StoredGroup {
    /// The group, and the items that it shows. `None` if it is better sampled again: a response
    /// failed, which a repaired plug-in may not, or its tokens spell a secret.
    pub fn new(group: &EpisodeGroup, tokenizer: &Tokenizer) -> Result<Option<(Self, Vec<Lease>)>> {
        let (items, prompts, prompt_numbers) = Default::default();
        let mut writer = Writer { tokenizer, items, prompts, prompt_numbers };
        let samples = group.responses().map(|sample| writer.sample(sample));
        let Some(mut samples) = samples.collect::<Result<Option<Vec<_>>>>()? else {
            return Ok(None);
        };
        let Writer { items, prompts, .. } = writer;
        let sequences = samples.iter().flat_map(|sample| &sample.sequences);
        let all = prompts.iter().chain(sequences.map(|sequence| &sequence.response));
        let texts = all.map(|ids| tokenizer.decode(ids.plain(), false));
        let text = texts.collect::<Result<Vec<_>>>()?.join("\n");
        if scrub(&text) != text {
            return Ok(None);
        }
        let stored = Self {
            draw: group.input.index,
            row: row_checksum(&group.input.prompt, tokenizer)?,
            items: items.iter().map(StoredItem::new).collect(),
            prompts,
            greedy: samples.split_off(group.samples.len()).pop(),
            samples,
        };
        Ok(Some((stored, items)))
    }

    /// The group, if it was made from just this `input`.
    pub fn restore(
        self,
        input: &IndexedPrompt,
        media: &StoredMedia,
        tokenizer: &Tokenizer,
    ) -> Result<EpisodeGroup> {
        if self.row != row_checksum(&input.prompt, tokenizer)? {
            return Err(unfit("its row, one of the row's images or the chat template has changed"));
        }
        let items = self.items.iter().map(|item| media.lease(item, tokenizer));
        let items = items.collect::<Result<Vec<_>>>()?;
        let prompts = self.prompts.into_iter().map(|ids| Ok(ids.restore(&items)?.into()));
        let prompts = prompts.collect::<Result<Vec<_>>>()?;
        let restore = |sample: StoredSample| sample.restore(&prompts, &items, tokenizer);
        Ok(EpisodeGroup {
            input: input.clone(),
            samples: self.samples.into_iter().map(restore).collect::<Result<_>>()?,
            greedy: self.greedy.map(restore).transpose()?,
        })
    }
}

impl<'a> Writer<'a> {
    fn prompt(&mut self, ids: &'a [u32]) -> Result<usize> {
        let number = *self.prompt_numbers.entry(ids).or_insert(self.prompts.len());
        if number == self.prompts.len() {
            self.prompts.push(StoredIds::new(ids, &mut self.items, self.tokenizer)?);
        }
        Ok(number)
    }

    /// `None` for a response that failed.
    fn sample(&mut self, sample: &'a Sample) -> Result<Option<StoredSample>> {
        let Sample { trajectory, stats, outcome, .. } = sample;
        let (Ok(reward), Some(first_prompt)) = (outcome, trajectory.first_prompt()) else {
            return Ok(None);
        };
        let fields = reward.fields.iter().map(|(name, value)| (name.clone(), scrub_json(value)));
        Ok(Some(StoredSample {
            first_prompt: self.prompt(first_prompt)?,
            sequences: trajectory
                .paths
                .iter()
                .map(|it| self.sequence(it))
                .collect::<Result<_>>()?,
            items: trajectory.media.iter().map(|item| number(item, &mut self.items)).collect(),
            entropies: trajectory.entropies.iter().copied().map(Some).collect(),
            length: trajectory.length,
            is_cut_off: trajectory.is_cut_off,
            score: reward.value,
            fields: fields.collect(),
            stats: StoredStats::new(stats),
        }))
    }

    fn sequence(&mut self, path: &'a TokenPath) -> Result<StoredSequence> {
        Ok(StoredSequence {
            prompt: self.prompt(&path.prompt)?,
            response: StoredIds::new(&path.response, &mut self.items, self.tokenizer)?,
            mask: path.data.mask.iter().map(|&is_sampled| is_sampled.into()).collect(),
            log_probs: path.data.rollout_log_probs.iter().copied().map(Some).collect(),
            weight_versions: path.data.weight_versions.clone(),
        })
    }
}

/// The entry of a group's `list` that a sample refers to.
fn entry<T: Clone>(list: &[T], number: usize) -> Result<T> {
    list.get(number).cloned().ok_or_else(|| unfit("it lacks one of its prompts or images"))
}

impl StoredSample {
    fn restore(
        self,
        prompts: &[Arc<[u32]>],
        items: &[Lease],
        tokenizer: &Tokenizer,
    ) -> Result<Sample> {
        let mut trajectory = Trajectory::opened_by(entry(prompts, self.first_prompt)?);
        let paths = self.sequences.into_iter().map(|it| it.restore(prompts, items));
        trajectory.paths = paths.collect::<Result<_>>()?;
        trajectory.media = self.items.iter().map(|&it| entry(items, it)).collect::<Result<_>>()?;
        trajectory.entropies = self.entropies.iter().map(|it| it.unwrap_or(f32::NAN)).collect();
        (trajectory.length, trajectory.is_cut_off) = (self.length, self.is_cut_off);
        Ok(Sample {
            text: tokenizer.decode(&trajectory.conversation().1, true)?,
            trajectory,
            stats: self.stats.restore(),
            outcome: Ok(Reward { value: self.score, fields: self.fields }),
            penalty: None,
        })
    }
}

impl StoredSequence {
    fn restore(self, prompts: &[Arc<[u32]>], items: &[Lease]) -> Result<TokenPath> {
        let response = self.response.restore(items)?;
        let data = TokenData {
            mask: self.mask.iter().map(|&it| it != 0).collect(),
            rollout_log_probs: self.log_probs.iter().map(|it| it.unwrap_or(f64::NAN)).collect(),
            weight_versions: self.weight_versions,
            ..TokenData::default()
        };
        let lengths = [data.mask.len(), data.rollout_log_probs.len()];
        if lengths != [response.len(); 2] || data.misaligned_column().is_some() {
            return Err(unfit("its columns differ in length"));
        }
        Ok(TokenPath { prompt: entry(prompts, self.prompt)?, response, data, ..Default::default() })
    }
}

impl StoredStats {
    fn new(stats: &EpisodeStats) -> Self {
        let counts = Counter::ALL.map(|(counter, name)| (name.to_owned(), stats.count(counter)));
        let tool_failure = stats.tool_failure.as_ref().map(|(tool, failure)| StoredFailure {
            tool: tool.clone(),
            kind: failure.kind,
            detail: scrub(&failure.detail),
        });
        Self {
            replies: stats.replies,
            reported_turns: stats.reported_turns,
            counts: counts.into_iter().filter(|(_, count)| *count > 0).collect(),
            turn_rewards: stats.turn_rewards.clone(),
            has_tools: stats.has_tools,
            tool_failure,
        }
    }

    fn restore(self) -> EpisodeStats {
        let mut stats = EpisodeStats::default();
        for (counter, name) in Counter::ALL {
            stats.add(counter, self.counts.get(name).copied().unwrap_or(0));
        }
        (stats.replies, stats.reported_turns) = (self.replies, self.reported_turns);
        (stats.turn_rewards, stats.has_tools) = (self.turn_rewards, self.has_tools);
        stats.tool_failure =
            self.tool_failure.map(|it| (it.tool, Failure::new(it.kind, it.detail)));
        stats
    }
}
