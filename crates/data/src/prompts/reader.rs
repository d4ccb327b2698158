//! One row's prompt.

use std::sync::Arc;

use ferl_base::{Result, count};
use ferl_config::{DataSettings, GYM_AGENT, PromptFormat, Truncation};
use ferl_media::Lease;
use serde_json::{Map, Value};

use super::environment;
use super::routing::{Reads, Routing, SINGLE_TURN, TOOL_AGENT};
use crate::columns::Record;
use crate::conversation::{Chat, check_size, read_messages, text_size};
use crate::json::kind_of;
use crate::limits::MAX_CONVERSATION;
use crate::media::{Decode, MediaColumns, MediaSummary, PREPARED_MEDIA, RowMedia, SMALLER_IMAGES};
use crate::message::{content, has_items, is_assistant, words};
use crate::truncation::fit;
use crate::{Row, Tokenizer};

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

pub(super) struct Reader {
    pub settings: DataSettings,
    pub tokenizer: Arc<Tokenizer>,
    pub routing: Routing,
}

impl Reader {
    /// Whether the filter drops the prompt without tokenising it.
    pub fn drops_unread(&self, prompt: &Prompt) -> bool {
        self.settings.filter_overlong_prompts && text_size(&prompt.messages) > MAX_CONVERSATION
    }

    /// The row's prompt, whatever its length.
    pub fn whole(&self, record: &Record, decode: Decode) -> Result<(Prompt, MediaSummary)> {
        let DataSettings { image_key, video_key, audio_key, .. } = &self.settings;
        let columns = MediaColumns { images: image_key, videos: video_key, audios: audio_key };
        let mut media = RowMedia::new(record, &self.tokenizer, columns, decode)?;
        let (agent, mut reads) = self.routing.agent(record)?;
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
        if prompt.agent == GYM_AGENT {
            if let Some(row) = environment::read(record, &prompt.extra_info)? {
                return Ok((Prompt { row, ..prompt }, media.summary));
            }
            // A row that has a prompt in place of an environment is an ordinary one.
            if record.get(column).is_none() {
                record.require("env_name", "name an environment there, as docs/vagen.md shows")?;
            }
            (prompt.agent, reads) = (SINGLE_TURN.into(), Reads::PromptAndAnswer);
        }
        if reads != Reads::Nothing || record.get(column).is_some() {
            let remedy = "set data.prompt_key to the column that holds the prompt";
            let stored = record.require(column, remedy)?;
            prompt.messages = read_messages(record, column, stored, &self.tokenizer)?;
            if self.drops_unread(&prompt) {
                return Ok((prompt, media.summary));
            }
            if self.settings.truncation == Truncation::Error {
                check_size(record, column, &prompt.messages)?;
            }
            media.place(column, &mut prompt.messages, column == PREPARED_MESSAGES)?;
            self.check_images(record, column, media.summary.images)?;
            prompt.ids = self.ids(record, column, &prompt, &media)?;
            if prompt.ids.is_empty() {
                let remedy = "check the tokenizer, or remove the row";
                return Err(record.error(column, "gives no tokens", remedy));
            }
        }
        if prompt.agent != SINGLE_TURN {
            prompt.row = agents_row(record, &prompt)?;
            if !media.is_empty() {
                // The messages now name the items, so their files need not travel with each episode.
                prompt
                    .row
                    .retain(|name, _| ![image_key, video_key, PREPARED_MEDIA].contains(&&**name));
                prompt.row.insert(column.to_owned(), prompt.messages.clone().into());
            }
        }
        prompt.media = media.leases;
        Ok((prompt, media.summary))
    }

    /// A prompt with media is never truncated: every part of it may be an image, or refer to one.
    pub fn fit(&self, record: &Record, mut prompt: Prompt, media: &MediaSummary) -> Result<Prompt> {
        let limit = self.settings.max_prompt_length;
        let truncation = if media.rows > 0 { Truncation::Error } else { self.settings.truncation };
        if fit(&mut prompt.ids, limit, truncation) {
            return Ok(prompt);
        }
        let other = if media.rows > 0 { SMALLER_IMAGES } else { " or data.truncation=left" };
        Err(record.error(
            self.prompt_column(record),
            format!(
                "has {}, and data.max_prompt_length is {limit}",
                media.tokens(prompt.ids.len())
            ),
            format!(
                "raise data.max_prompt_length, or set data.filter_overlong_prompts=true{other}"
            ),
        ))
    }

    fn check_images(&self, record: &Record, column: &str, images: usize) -> Result<()> {
        let Some(limit) = self.routing.limit_images.filter(|&limit| images > limit) else {
            return Ok(());
        };
        let cause =
            format!("shows {}, and rollout.limit_images is {limit}", count(images, "image"));
        Err(record.error(column, cause, "raise rollout.limit_images, or remove the row"))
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

    fn ids(
        &self,
        record: &Record,
        column: &str,
        prompt: &Prompt,
        media: &RowMedia,
    ) -> Result<Vec<u32>> {
        let messages = &prompt.messages;
        let is_blank = |message: &Value| words(message).trim().is_empty() && !has_items(message);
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
                if !media.is_empty() {
                    return Ok(media.encode(&rendered)?.into_iter().map(|(id, _)| id).collect());
                }
                self.tokenizer.encode_rendered(&rendered)
            }
            PromptFormat::Raw if !media.is_empty() => {
                let cause = "shows an image or a video, which only a chat template can place";
                return Err(record.error(column, cause, "set data.prompt_format=chat"));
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
