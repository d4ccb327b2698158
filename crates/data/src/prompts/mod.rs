//! Prompts for RL, from rows in verl's layout.

mod environment;
mod reader;
mod routing;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use ferl_base::{Error, Result, count};
use ferl_config::{DataSettings, GYM_AGENT, PromptFormat};
use serde_json::Value;

pub use self::environment::EnvironmentRows;
pub use self::reader::Prompt;
use self::reader::Reader;
pub use self::routing::{Reads, Routing, SINGLE_TURN, TOOL_AGENT, tool_name};
use crate::columns::Record;
use crate::limits::MAX_CONVERSATION;
use crate::media::Decode;
use crate::table::Table;
use crate::{Dataset, Lengths, MediaSummary, RowSource, Scan, Tokenizer};

/// What the check at start-up found. All but `rows` describe the rows that were checked.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct PromptSummary {
    /// The rows that are left after filtering.
    pub rows: usize,
    pub checked: usize,
    /// Rows that `data.filter_overlong_prompts` removed.
    pub dropped: usize,
    pub truncated: usize,
    pub lengths: Lengths,
    pub media: MediaSummary,
    /// The data sources of the rows that need a scorer.
    pub data_sources: BTreeMap<String, DataSource>,
    /// The number of rows for each agent.
    pub agents: BTreeMap<String, usize>,
    /// The rows of `gym_agent`, by their environment's name and its config as JSON.
    pub environments: BTreeMap<(String, String), EnvironmentRows>,
    /// The names of the columns, as the files spell them.
    pub columns: BTreeSet<String>,
}

/// Where to point a user whose `data_source` has no scorer, or whose scorer lacks an answer.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct DataSource {
    pub first_row: String,
    pub first_row_without_ground_truth: Option<String>,
    /// Whether any of its rows has a ground truth.
    pub has_ground_truth: bool,
}

pub struct PromptSet {
    table: Table,
    reader: Reader,
    summary: PromptSummary,
}

impl PromptSet {
    /// Chooses at most `max_samples` rows, checks them, and drops the overlong ones if asked to.
    pub fn open(
        source: Box<dyn RowSource>,
        settings: &DataSettings,
        max_samples: Option<usize>,
        tokenizer: Arc<Tokenizer>,
        routing: Routing,
        scan: Scan,
    ) -> Result<Self> {
        if settings.prompt_format == PromptFormat::Chat {
            tokenizer.require_template()?;
        }
        let seed = settings.shuffle.then(|| settings.seed.unwrap_or(0));
        let mut table = Table::new(source, max_samples, seed)?;
        table.has_media = tokenizer.media().is_ok();
        let reader = Reader { settings: settings.clone(), tokenizer, routing };
        let (limit, filter) = (settings.max_prompt_length, settings.filter_overlong_prompts);

        let measure = |record: &Record| {
            let (mut prompt, media) = reader.whole(record, scan.decode())?;
            prompt.media.clear();
            let length = if reader.drops_unread(&prompt) { usize::MAX } else { prompt.ids.len() };
            let columns = Vec::from_iter(record.row.keys().cloned());
            let prompt = if filter { prompt } else { reader.fit(record, prompt, &media)? };
            Ok((length, columns, prompt, media))
        };
        let mut summary = PromptSummary::default();
        let mut kept = Vec::new();
        let mut shortest = usize::MAX;
        let scan = if filter && scan == Scan::Head { Scan::All } else { scan };
        summary.checked =
            table.scan(scan, measure, |index, (length, columns, prompt, media)| {
                summary.columns.extend(columns);
                shortest = shortest.min(length);
                if filter && length > limit {
                    summary.dropped += 1;
                } else {
                    kept.extend(filter.then_some(index));
                    summary.add(length, prompt, &reader.routing);
                    summary.media.add(media);
                }
                summary.media.check_on()
            })?;
        if summary.dropped > 0 {
            table.keep(&kept);
        }
        summary.rows = table.len();
        if summary.rows == 0 {
            let shortest = match shortest {
                usize::MAX => format!("over {MAX_CONVERSATION} of text"),
                tokens => tokens.to_string(),
            };
            return Err(Error::new(
                "data.max_prompt_length",
                format!(
                    "every prompt is longer than {limit} tokens, so data.filter_overlong_prompts \
                     dropped all {}; the shortest has {shortest}",
                    count(summary.dropped, "row")
                ),
                "raise data.max_prompt_length",
            ));
        }
        Ok(Self { table, reader, summary })
    }

    /// Changes when the rows do, but not when their files are moved or touched.
    pub fn fingerprint(&self) -> u32 {
        self.table.fingerprint()
    }

    pub fn summary(&self) -> &PromptSummary {
        &self.summary
    }
}

impl Dataset for PromptSet {
    type Item = Prompt;

    fn len(&self) -> usize {
        self.table.len()
    }

    fn get(&self, indices: &[usize]) -> Result<Vec<Prompt>> {
        self.table.get(indices, |record| {
            let (prompt, media) = self.reader.whole(record, Decode::Pixels)?;
            self.reader.fit(record, prompt, &media)
        })
    }

    fn has_media(prompt: &Prompt) -> bool {
        !prompt.media.is_empty()
    }
}

impl PromptSummary {
    fn add(&mut self, whole_length: usize, prompt: Prompt, routing: &Routing) {
        self.lengths.add(whole_length);
        self.truncated += usize::from(prompt.ids.len() < whole_length);
        let reads = routing.agents[&prompt.agent];
        if prompt.agent == GYM_AGENT {
            self.add_environment(&prompt);
        }
        *self.agents.entry(prompt.agent).or_default() += 1;
        if reads != Reads::PromptAndAnswer {
            return;
        }
        let source = self.data_sources.entry(prompt.data_source).or_insert_with(|| DataSource {
            first_row: prompt.location.clone(),
            first_row_without_ground_truth: None,
            has_ground_truth: false,
        });
        if is_blank(&prompt.ground_truth) {
            source.first_row_without_ground_truth.get_or_insert(prompt.location);
        } else {
            source.has_ground_truth = true;
        }
    }

    fn add_environment(&mut self, Prompt { row, location, .. }: &Prompt) {
        let name = row["env_name"].as_str().unwrap_or_default().to_owned();
        let rows =
            self.environments.entry((name, row["config"].to_string())).or_insert_with(|| {
                let (first_location, first_row) = (location.clone(), row.clone());
                EnvironmentRows { first_location, first_row, seeds: BTreeSet::new() }
            });
        rows.seeds.extend(row.get("seed").and_then(Value::as_i64));
    }
}

/// Whether a ground truth says nothing.
fn is_blank(truth: &Value) -> bool {
    match truth {
        Value::String(text) => text.trim().is_empty(),
        Value::Array(items) => items.iter().all(is_blank),
        other => other.is_null(),
    }
}

#[cfg(test)]
mod tests;
