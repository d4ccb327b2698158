//! Conversations for supervised fine-tuning, with a mask on what the assistant says.

use std::collections::BTreeSet;
use std::sync::Arc;

use ferl_base::{Error, Result};
use ferl_config::{SftDataSettings, Truncation};
use ferl_media::{Lease, is_visual};
use serde_json::Value;

use crate::columns::{Record, object};
use crate::conversation::{Chat, check_size, read_messages};
use crate::json::kind_of;
use crate::media::{Decode, MediaColumns, RowMedia, SMALLER_IMAGES};
use crate::message::message;
use crate::table::Table;
use crate::truncation::fit;
use crate::turns::{Turn, assistant_turns};
use crate::{Conversation, Dataset, Lengths, MediaSummary, RowSource, Scan, Tokenizer};

/// ShareGPT's roles for the model's turns. A template that prints any role would show them, and
/// they would not be learned.
const OTHER_NAMES_OF_THE_ASSISTANT: [&str; 2] = ["gpt", "function_call"];

#[derive(Debug, Clone, PartialEq)]
pub struct Example {
    pub ids: Vec<u32>,
    /// Whether each id is a target. The first never is, since nothing precedes it.
    pub mask: Vec<bool>,
    /// The images and videos that `ids` refer to.
    pub media: Vec<Lease>,
}

/// What the check at start-up found. All but `rows` describe the rows that were checked.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct ExampleSummary {
    /// Each `enable_thinking` that a checked row was rendered with.
    thinking: BTreeSet<Option<bool>>,
    pub rows: usize,
    pub checked: usize,
    pub truncated: usize,
    /// Rows that truncation left with nothing to learn.
    pub without_targets: usize,
    pub lengths: Lengths,
    pub media: MediaSummary,
}

pub struct ExampleSet {
    table: Table,
    reader: Reader,
    summary: ExampleSummary,
}

impl ExampleSummary {
    /// Whether the rows are rendered with thinking, if they all say the same.
    pub fn enable_thinking(&self) -> Option<bool> {
        self.thinking.first().copied().filter(|_| self.thinking.len() == 1)?
    }
}

impl ExampleSet {
    /// Takes the first `max_samples` rows and checks them.
    pub fn open(
        source: Box<dyn RowSource>,
        settings: &SftDataSettings,
        max_samples: Option<usize>,
        tokenizer: Arc<Tokenizer>,
        scan: Scan,
    ) -> Result<Self> {
        tokenizer.require_template()?;
        let mut table = Table::new(source, max_samples, None)?;
        table.has_media = tokenizer.media().is_ok();
        let reader = Reader { settings: settings.clone(), tokenizer };
        let mut summary = ExampleSummary { rows: table.len(), ..ExampleSummary::default() };
        let read = |record: &Record| {
            let (mut example, whole_length, media) = reader.read(record, scan.decode())?;
            example.media.clear();
            Ok((example, whole_length, media, reader.enable_thinking(record)?))
        };
        summary.checked =
            table.scan(scan, read, |_, (example, whole_length, media, thinking)| {
                summary.thinking.insert(thinking);
                summary.lengths.add(whole_length);
                summary.truncated += usize::from(example.ids.len() < whole_length);
                summary.without_targets += usize::from(!example.mask.contains(&true));
                summary.media.add(media);
                summary.media.check_on()
            })?;
        if summary.without_targets == summary.checked {
            return Err(Error::new(
                "data.max_length",
                format!(
                    "at {} tokens, no row that was checked keeps any of its answer",
                    settings.max_length
                ),
                format!("raise data.max_length; the longest row has {}", summary.lengths.longest),
            ));
        }
        Ok(Self { table, reader, summary })
    }

    /// Changes when the rows do, but not when their files are moved or touched.
    pub fn fingerprint(&self) -> u32 {
        self.table.fingerprint()
    }

    pub fn summary(&self) -> &ExampleSummary {
        &self.summary
    }
}

impl Dataset for ExampleSet {
    type Item = Example;

    fn len(&self) -> usize {
        self.table.len()
    }

    fn get(&self, indices: &[usize]) -> Result<Vec<Example>> {
        self.table.get(indices, |record| Ok(self.reader.read(record, Decode::Pixels)?.0))
    }

    fn has_media(example: &Example) -> bool {
        !example.media.is_empty()
    }
}

struct Reader {
    settings: SftDataSettings,
    tokenizer: Arc<Tokenizer>,
}

impl Reader {
    /// The row's example, its length before truncation, and its media.
    fn read(&self, record: &Record, decode: Decode) -> Result<(Example, usize, MediaSummary)> {
        let SftDataSettings { image_key, video_key, audio_key, .. } = &self.settings;
        let columns = MediaColumns { images: image_key, videos: video_key, audios: audio_key };
        let mut media = RowMedia::new(record, &self.tokenizer, columns, decode)?;
        let (column, mut messages) = self.messages(record)?;
        if self.settings.truncation == Truncation::Error {
            check_size(record, column, &messages)?;
        }
        media.place(self.settings.prompt_key.as_deref().unwrap_or(column), &mut messages, false)?;
        let mut tokens = self.tokens(record, column, &messages, &media)?;
        let length = tokens.len();
        self.fit(record, column, &mut tokens, &media.summary)?;
        if let Some((_, is_target)) = tokens.first_mut() {
            *is_target = false;
        }
        let (ids, mask) = tokens.into_iter().unzip();
        Ok((Example { ids, mask, media: media.leases }, length, media.summary))
    }

    /// A conversation with media may lose only an end that comes after all of them.
    fn fit(
        &self,
        record: &Record,
        column: &str,
        tokens: &mut Vec<(u32, bool)>,
        media: &MediaSummary,
    ) -> Result<()> {
        let SftDataSettings { max_length: limit, truncation, .. } = self.settings;
        let ends_with_text = !tokens.iter().skip(limit).any(|&(id, _)| is_visual(id));
        let may_cut = media.rows == 0 || (truncation == Truncation::Right && ends_with_text);
        if fit(tokens, limit, if may_cut { truncation } else { Truncation::Error }) {
            return Ok(());
        }
        let other = if ends_with_text { ", or set data.truncation=right" } else { SMALLER_IMAGES };
        Err(record.error(
            column,
            format!("gives {}, and data.max_length is {limit}", media.tokens(tokens.len())),
            format!("raise data.max_length{other}"),
        ))
    }

    /// The conversation, and the column to name if something is wrong with it.
    fn messages(&self, record: &Record) -> Result<(&str, Vec<Value>)> {
        let settings = &self.settings;
        let read = |column, value| read_messages(record, column, value, &self.tokenizer);
        if settings.prompt_key.is_none() && settings.response_key.is_none() {
            let column = settings.messages_key.as_str();
            let remedy = "set data.messages_key, or data.prompt_key and data.response_key";
            return Ok((column, read(column, record.require(column, remedy)?)?));
        }
        let question = settings.prompt_key.as_deref().unwrap_or("question");
        let value = field(record, question, &settings.prompt_dict_keys, "prompt")?;
        let mut messages = read(question, value)?;
        let answer = settings.response_key.as_deref().unwrap_or("answer");
        match field(record, answer, &settings.response_dict_keys, "response")? {
            Value::String(text) => messages.push(message("assistant", text)),
            Value::Number(number) => messages.push(message("assistant", &number.to_string())),
            value => messages.extend(read(answer, value)?),
        }
        Ok((answer, messages))
    }

    /// The ids of the whole render, each with whether it is the assistant's.
    fn tokens(
        &self,
        record: &Record,
        column: &str,
        messages: &[Value],
        media: &RowMedia,
    ) -> Result<Vec<(u32, bool)>> {
        let mut chat = Chat::new(&self.tokenizer, record);
        chat.tools = self.tools(record)?;
        if let Some(thinking) = self.enable_thinking(record)? {
            chat.variables.insert("enable_thinking".to_owned(), thinking.into());
        }
        let rendered = chat.render_closed(messages)?;
        chat.require_all_shown(column, messages)?;
        let without_tools = Conversation { tools: &[], ..chat.conversation(messages) };
        if !chat.tools.is_empty()
            && self.tokenizer.render_closed(without_tools).is_ok_and(|other| other == rendered)
        {
            return Err(record.error(
                &self.settings.tools_key,
                "has tools that the chat template leaves out",
                "set model.custom_chat_template to one that prints them or, if the messages \
                 describe the tools, set data.tools_key to a column that the rows do not have",
            ));
        }
        let turns = learned_turns(&chat, column, messages, &rendered.0)?;
        let shortened = turns.iter().find(|turn| !turn.is_whole(&rendered.0));
        if let Some(turn) = shortened.filter(|_| !self.settings.ignore_input_ids_mismatch) {
            return Err(record.error(
                column,
                format!("has an assistant message (number {}) whose reasoning or content the chat template drops", turn.number),
                "set data.ignore_input_ids_mismatch=true to learn what is left, \
                 or set model.custom_chat_template to one that keeps it",
            ));
        }
        let tokens = media.encode(&rendered)?;
        let mut spans = turns.iter().map(|turn| &turn.span).peekable();
        let mark = |(id, bytes): (u32, std::ops::Range<usize>)| {
            while spans.next_if(|span| span.end <= bytes.start).is_some() {}
            (id, spans.peek().is_some_and(|span| span.start < bytes.end))
        };
        Ok(tokens.into_iter().map(mark).collect())
    }

    fn tools(&self, record: &Record) -> Result<Vec<Value>> {
        let column = &self.settings.tools_key;
        let tools = match record.structured(column)? {
            Value::Null => Some(Vec::new()),
            Value::Array(items) => {
                items.iter().map(|item| object(item).map(Value::Object)).collect()
            }
            _ => None,
        };
        tools.ok_or_else(|| {
            let remedy = r#"store a list such as [{"type": "function", "function": {...}}]"#;
            record.error(column, "is not a list of tool schemas", remedy)
        })
    }

    fn enable_thinking(&self, record: &Record) -> Result<Option<bool>> {
        let column = &self.settings.enable_thinking_key;
        match record.get(column) {
            None => Ok(self.settings.enable_thinking_default),
            Some(Value::Bool(flag)) => Ok(Some(*flag)),
            Some(Value::Number(number)) => Ok(Some(number.as_f64() != Some(0.0))),
            Some(Value::String(text)) if text.eq_ignore_ascii_case("true") => Ok(Some(true)),
            Some(Value::String(text)) if text.eq_ignore_ascii_case("false") => Ok(Some(false)),
            Some(other) => Err(record.error(
                column,
                format!("is {}, not a boolean", kind_of(other)),
                "store true or false",
            )),
        }
    }
}

/// What datasets call the field that says whether a message is learned.
const WEIGHT_FIELDS: [&str; 5] = ["weight", "loss", "train", "loss_mask", "step_loss_mask"];

/// The assistant's turns, but for those with `weight: 0`. There is at least one.
fn learned_turns<'a>(
    chat: &Chat,
    column: &str,
    messages: &'a [Value],
    text: &str,
) -> Result<Vec<Turn<'a>>> {
    let refuse = |cause: String, remedy| Err(chat.record.error(column, cause, remedy));
    let mut roles = messages.iter().filter_map(|message| message["role"].as_str());
    if let Some(role) = roles.find(|role| OTHER_NAMES_OF_THE_ASSISTANT.contains(role)) {
        let cause = format!("has a message with the role {role:?}, which would not be learned");
        return refuse(cause, "give it the role assistant, with calls in `tool_calls`");
    }
    let mut learned = Vec::new();
    for turn in assistant_turns(chat, column, messages, text)? {
        let mut flags = WEIGHT_FIELDS.iter().map(|name| &turn.message[name]);
        let stored = flags.find(|flag| !flag.is_null()).unwrap_or(&Value::Null);
        let weight = match stored {
            Value::Null => Some(1.0),
            Value::Bool(flag) => Some(f64::from(*flag)),
            other => other.as_f64(),
        };
        if weight == Some(1.0) {
            learned.push(turn);
        } else if weight != Some(0.0) {
            let (number, weight) = (turn.number, stored);
            let cause =
                format!("has an assistant message (number {number}) with the weight {weight}");
            return refuse(cause, "store the number 1 to learn it, or 0 to keep it as context");
        }
    }
    if learned.is_empty() {
        let remedy = "add a message with the role assistant and no `weight: 0`, or remove the row";
        return refuse("has no assistant message to learn".to_owned(), remedy);
    }
    Ok(learned)
}

/// The value at the end of `path` within a column. `side` is `prompt` or `response`.
fn field<'a>(record: &'a Record, column: &str, path: &[String], side: &str) -> Result<&'a Value> {
    let whole = record
        .require(column, &format!("set data.{side}_key to the column that holds the {side}"))?;
    let remedy = || format!("set data.{side}_dict_keys to the fields that lead to the text");
    let value = path.iter().try_fold(whole, |value, name| {
        let inner = value.get(name).filter(|inner| !inner.is_null());
        inner.ok_or_else(|| record.error(column, format!("has no field `{name}`"), remedy()))
    })?;
    if value.is_object() {
        return Err(record.error(column, "is a mapping, not text", remedy()));
    }
    Ok(value)
}

#[cfg(test)]
mod tests;
