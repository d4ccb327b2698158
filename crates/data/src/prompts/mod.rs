//! Prompts for RL, from rows in verl's layout.

mod routing;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use ferl_base::{Error, Result, count};
use ferl_config::{DataSettings, PromptFormat, Truncation};
use ferl_media::Lease;
use serde_json::{Map, Value};

pub use self::routing::{Reads, Routing, SINGLE_TURN, TOOL_AGENT, tool_name};
use crate::columns::Record;
use crate::conversation::{Chat, check_size, read_messages, text_size};
use crate::json::kind_of;
use crate::limits::MAX_CONVERSATION;
use crate::message::{content, is_assistant};
use crate::table::Table;
use crate::truncation::fit;
use crate::{Lengths, Row, RowSource, Scan, Tokenizer};

/// Where a `data.custom_cls` dataset puts the messages that it has prepared.
const PREPARED_MESSAGES: &str = "raw_prompt";

/// Where a row without `reward_model` may have its ground truth.
const ANSWER_COLUMNS: [&str; 2] = ["ground_truth", "answer"];

#[derive(Debug, Clone, Default, PartialEq)]
pub struct Prompt {
    /// At most `data.max_prompt_length` tokens. Empty only if the row has no prompt and needs none.
    pub ids: Vec<u32>,
    /// Objects with a `role` and a `content`. Truncation does not shorten them.
    pub messages: Vec<Value>,
    /// The images and videos that `ids` and `messages` refer to.
    pub media: Vec<Lease>,
    /// `data.default_data_source` where the row has none.
    pub data_source: String,
    /// The expected answer. Null where the row has none.
    pub ground_truth: Value,
    pub extra_info: Map<String, Value>,
    /// The file and row that the prompt came from, for messages.
    pub location: String,
    pub agent: String,
    /// The schemas that `tool_agent` shows to the model.
    pub tools: Arc<[Value]>,
    /// What answers the turns of `tool_agent` that call no tool.
    pub interaction: Option<String>,
    /// The columns as verl gives them to an agent. Empty for a single turn.
    pub row: Row,
}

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
    /// The data sources of the rows that need a scorer.
    pub data_sources: BTreeMap<String, DataSource>,
    /// The number of rows for each agent.
    pub agents: BTreeMap<String, usize>,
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
        let reader = Reader { settings: settings.clone(), tokenizer, routing };
        let (limit, filter) = (settings.max_prompt_length, settings.filter_overlong_prompts);

        let measure = |record: &Record| {
            let prompt = reader.whole(record)?;
            let length = if reader.drops_unread(&prompt) { usize::MAX } else { prompt.ids.len() };
            let columns = Vec::from_iter(record.row.keys().cloned());
            Ok((length, columns, if filter { prompt } else { reader.fit(record, prompt)? }))
        };
        let mut summary = PromptSummary::default();
        let mut kept = Vec::new();
        let mut shortest = usize::MAX;
        let scan = if filter { Scan::All } else { scan };
        summary.checked = table.scan(scan, measure, |index, (length, columns, prompt)| {
            summary.columns.extend(columns);
            shortest = shortest.min(length);
            if filter && length > limit {
                summary.dropped += 1;
            } else {
                kept.extend(filter.then_some(index));
                summary.add(length, prompt, &reader.routing);
            }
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

    #[expect(clippy::len_without_is_empty, reason = "an empty set does not open")]
    pub fn len(&self) -> usize {
        self.table.len()
    }

    /// The prompts at these indices, which are below [`len`](Self::len).
    pub fn get(&self, indices: &[usize]) -> Result<Vec<Prompt>> {
        self.table.get(indices, |record| self.reader.fit(record, self.reader.whole(record)?))
    }

    /// Changes when the rows do, but not when their files are moved or touched.
    pub fn fingerprint(&self) -> u32 {
        self.table.fingerprint()
    }

    pub fn summary(&self) -> &PromptSummary {
        &self.summary
    }
}

impl PromptSummary {
    fn add(&mut self, whole_length: usize, prompt: Prompt, routing: &Routing) {
        self.lengths.add(whole_length);
        self.truncated += usize::from(prompt.ids.len() < whole_length);
        let reads = routing.agents[&prompt.agent];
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
}

/// Whether a ground truth says nothing.
fn is_blank(truth: &Value) -> bool {
    match truth {
        Value::String(text) => text.trim().is_empty(),
        Value::Array(items) => items.iter().all(is_blank),
        other => other.is_null(),
    }
}

struct Reader {
    settings: DataSettings,
    tokenizer: Arc<Tokenizer>,
    routing: Routing,
}

impl Reader {
    /// Whether the filter drops the prompt without tokenising it.
    fn drops_unread(&self, prompt: &Prompt) -> bool {
        self.settings.filter_overlong_prompts && text_size(&prompt.messages) > MAX_CONVERSATION
    }

    /// The row's prompt, whatever its length.
    fn whole(&self, record: &Record) -> Result<Prompt> {
        record.refuse_media()?;
        let (agent, reads) = self.routing.agent(record)?;
        let mut prompt = Prompt {
            agent,
            data_source: self.data_source(record)?,
            ground_truth: self.ground_truth(record)?,
            extra_info: record.mapping("extra_info")?,
            location: record.location.clone(),
            ..Prompt::default()
        };
        if prompt.agent == TOOL_AGENT {
            prompt.tools = self.routing.tools(record, &prompt.extra_info)?;
            prompt.interaction = self.routing.interaction(record, &prompt.extra_info)?;
        }
        let column = self.prompt_column(record);
        if reads != Reads::Nothing || record.get(column).is_some() {
            let remedy = "set data.prompt_key to the column that holds the prompt";
            let stored = record.require(column, remedy)?;
            prompt.messages = read_messages(record, column, stored, &self.tokenizer)?;
            if self.drops_unread(&prompt) {
                return Ok(prompt);
            }
            if self.settings.truncation == Truncation::Error {
                check_size(record, column, &prompt.messages)?;
            }
            prompt.ids = self.ids(record, column, &prompt)?;
            if prompt.ids.is_empty() {
                let remedy = "check the tokenizer, or remove the row";
                return Err(record.error(column, "gives no tokens", remedy));
            }
        }
        if prompt.agent != SINGLE_TURN {
            prompt.row = agents_row(record, &prompt)?;
        }
        Ok(prompt)
    }

    fn fit(&self, record: &Record, mut prompt: Prompt) -> Result<Prompt> {
        let limit = self.settings.max_prompt_length;
        if fit(&mut prompt.ids, limit, self.settings.truncation) {
            return Ok(prompt);
        }
        Err(record.error(
            self.prompt_column(record),
            format!("has {} tokens, and data.max_prompt_length is {limit}", prompt.ids.len()),
            "raise data.max_prompt_length, or set data.filter_overlong_prompts=true \
             or data.truncation=left",
        ))
    }

    fn prompt_column(&self, record: &Record) -> &str {
        let key = &self.settings.prompt_key;
        let prefer_prepared = self.settings.custom_cls.path.is_some() || record.get(key).is_none();
        if prefer_prepared && record.get(PREPARED_MESSAGES).is_some() {
            PREPARED_MESSAGES
        } else {
            key
        }
    }

    fn ids(&self, record: &Record, column: &str, prompt: &Prompt) -> Result<Vec<u32>> {
        let messages = &prompt.messages;
        let is_blank = |message: &Value| content(message).trim().is_empty();
        let question = messages.iter().rfind(|message| message["role"] == "user");
        if question.map_or_else(|| messages.iter().all(is_blank), is_blank) {
            return Err(record.error(
                column,
                "has an empty question",
                "fill it in, or remove the row",
            ));
        }
        let is_unfinished = messages.last().is_some_and(is_assistant);
        let ids = match self.settings.prompt_format {
            PromptFormat::Chat if is_unfinished && !self.tokenizer.continues_final_message() => {
                return Err(record.error(
                    column,
                    "ends with the assistant's message, so the model would be shown an answer",
                    "remove that message or, if the model is to go on from its words, \
                     set +data.apply_chat_template_kwargs.continue_final_message=true",
                ));
            }
            PromptFormat::Chat => {
                let chat =
                    Chat { tools: prompt.tools.to_vec(), ..Chat::new(&self.tokenizer, record) };
                let rendered = chat.render_prompt(messages)?;
                chat.require_all_shown(column, messages)?;
                self.tokenizer.encode_rendered(&rendered)
            }
            PromptFormat::Raw if messages.len() > 1 => {
                return Err(record.error(
                    column,
                    format!(
                        "has {} messages, and data.prompt_format=raw would drop all but the first",
                        messages.len()
                    ),
                    "put the whole prompt in one message, or set data.prompt_format=chat",
                ));
            }
            PromptFormat::Raw => self.tokenizer.encode(content(&messages[0])),
        };
        ids.map_err(|error| record.blame(error))
    }

    fn ground_truth(&self, record: &Record) -> Result<Value> {
        let answer = if let Some(column) = &self.settings.answer_key {
            Some(
                record
                    .require(column, "set data.answer_key to the column that holds the answer")?,
            )
        } else {
            match record.mapping("reward_model")?.remove("ground_truth") {
                Some(truth) if !truth.is_null() => return Ok(truth),
                _ => ANSWER_COLUMNS.iter().find_map(|column| record.get(column)),
            }
        };
        // A space that was typed after a comma would make every response wrong.
        Ok(match answer {
            Some(Value::String(text)) => text.trim_matches(' ').into(),
            other => other.cloned().unwrap_or_default(),
        })
    }

    fn data_source(&self, record: &Record) -> Result<String> {
        let column = &self.settings.reward_fn_key;
        match record.get(column) {
            None => Ok(self.settings.default_data_source.clone()),
            Some(Value::String(name)) => Ok(name.trim().to_owned()),
            Some(Value::Number(number)) => Ok(number.to_string()),
            Some(other) => Err(record.error(
                column,
                format!("is {}, not text", kind_of(other)),
                "store a name such as openai/gsm8k, or set data.reward_fn_key",
            )),
        }
    }
}

fn agents_row(record: &Record, prompt: &Prompt) -> Result<Row> {
    let mut row = record.row.clone();
    row.insert(PREPARED_MESSAGES.into(), prompt.messages.clone().into());
    row.insert("extra_info".into(), prompt.extra_info.clone().into());
    if record.get("reward_model").is_some() || !prompt.ground_truth.is_null() {
        let mut reward_model = record.mapping("reward_model")?;
        reward_model.insert("ground_truth".into(), prompt.ground_truth.clone());
        row.insert("reward_model".into(), reward_model.into());
    }
    let empty = || Value::Object(Map::new());
    for (name, default) in
        [("index", 0.into()), ("tools_kwargs", empty()), ("interaction_kwargs", empty())]
    {
        let given = prompt.extra_info.get(name).filter(|value| !value.is_null());
        let value = given.or(record.get(name)).cloned().unwrap_or(default);
        row.insert(name.into(), value);
    }
    Ok(row)
}

#[cfg(test)]
mod tests;
