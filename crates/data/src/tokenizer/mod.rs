//! Text to ids and back, and chat templates, as transformers does them.

mod calls;
mod chat;
mod class;
mod escape;
mod files;
mod items;
mod jinja;
mod python_json;
mod saved;
mod vocabulary;

use std::borrow::Cow;
use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};

use chrono::{DateTime, FixedOffset, Local, SecondsFormat};
use ferl_base::{Error, Result};
use ferl_config::SftDataSettings;
use ferl_media::{MediaStore, ProcessorConfigs, is_visual};
use minijinja::Environment;
use serde_json::{Map, Value};

use self::calls::CallFacts;
pub(crate) use self::calls::ProbedCalls;
pub use self::chat::{Conversation, Rendered, Speakers};
pub(crate) use self::chat::{PROBE, Token, common_prefix, probe_absent_from};
use self::escape::ControlTokens;
pub(crate) use self::escape::unescape;
use self::files::{DEFAULT_TEMPLATE, Files};
use self::items::PartFacts;
use self::jinja::describe;
use self::saved::Saved;

const CONTINUE: &str = "continue_final_message";

/// Arguments of transformers' `apply_chat_template` that are not variables of the template.
const NOT_VARIABLES: [&str; 5] =
    ["add_generation_prompt", "chat_template", "max_length", "padding", "truncation"];

/// A model's vocabulary and chat template.
pub struct Tokenizer {
    folder: PathBuf,
    files: Files,
    vocabulary: tokenizers::Tokenizer,
    templates: Environment<'static>,
    control_tokens: ControlTokens,
    /// The template arguments in force: the saved ones, and over them the explicit ones.
    arguments: Map<String, Value>,
    continues_final_message: bool,
    date: DateTime<FixedOffset>,
    saved: Saved,
    /// The rows of the model's embedding table. No text may give an id beyond them.
    embeddings: usize,
    call_facts: CallFacts,
    part_facts: PartFacts,
    /// The token that the model's processor puts before a render, as LLaVA's does.
    first_id: Option<u32>,
    /// The items that messages refer to, or why the model reads none.
    media: Result<Arc<MediaStore>>,
    /// Whether a turn suffix may be rendered from an excerpt, indexed by whether the conversation
    /// has tools and then by how it has their results.
    pub(crate) allows_excerpts: [[OnceLock<bool>; 3]; 2],
}

impl Tokenizer {
    /// Reads a Hugging Face folder. `custom_template` is Jinja source that replaces the model's.
    /// `template_kwargs` override the template arguments that the model was trained with.
    pub fn load(
        folder: &Path,
        custom_template: Option<&str>,
        template_kwargs: &Map<String, Value>,
    ) -> Result<Self> {
        if let Some(name) = NOT_VARIABLES.iter().find(|name| template_kwargs.contains_key(**name)) {
            return Err(Error::new(
                format!("data.apply_chat_template_kwargs.{name}"),
                "is an option of transformers, not a variable of the chat template",
                "remove it; see model.custom_chat_template and data.truncation",
            ));
        }
        let mut explicit = template_kwargs.clone();
        let continues_final_message = match explicit.shift_remove(CONTINUE) {
            None | Some(Value::Null) => false,
            Some(Value::Bool(flag)) => flag,
            Some(_) => {
                let key = format!("data.apply_chat_template_kwargs.{CONTINUE}");
                return Err(Error::new(key, "is not a boolean", "write true or false"));
            }
        };
        let mut files = Files::read(folder)?;
        let mut template_origin = folder.display().to_string();
        if let Some(source) = custom_template {
            template_origin = "model.custom_chat_template".to_owned();
            if !source.contains("{{") && !source.contains("{%") {
                return Err(Error::new(
                    template_origin,
                    "has no Jinja in it, so every prompt would be the same",
                    "give the template's text, not the name of its file",
                ));
            }
            files.templates = vec![(DEFAULT_TEMPLATE.to_owned(), source.to_owned())];
        }
        let mut templates = jinja::compile(&files.templates).map_err(|error| {
            Error::new(
                template_origin,
                format!("the chat template does not compile: {}", describe(&error)),
                "give a template that does in model.custom_chat_template",
            )
        })?;
        let unreadable = |error| {
            Error::new(
                folder.join("tokenizer.json").display(),
                format!("is not a tokenizer that ferl can read: {error}"),
                "download it again, or save it again with transformers",
            )
        };
        let (vocabulary, first_id) = vocabulary::load(&files).map_err(unreadable)?;
        let control_tokens = ControlTokens::of(&vocabulary, |text| files.template_mentions(text))
            .map_err(unreadable)?;

        let mut saved = Saved::read(folder, &files.config)?;
        saved
            .retain_arguments(|name| files.template_mentions(name) && !explicit.contains_key(name));
        let mut arguments = saved.template_arguments.clone();
        arguments.extend(explicit);
        let date = match &saved.template_date {
            Some(date) => parse_date(date, folder)?,
            None => Local::now().fixed_offset(),
        };
        jinja::set_date(&mut templates, date);
        let mut tokenizer = Self {
            folder: folder.to_owned(),
            files,
            vocabulary,
            templates,
            control_tokens,
            arguments,
            continues_final_message,
            date,
            saved,
            embeddings: usize::MAX,
            call_facts: CallFacts::default(),
            part_facts: PartFacts::default(),
            first_id,
            media: Err(Error::new(
                folder.display(),
                "the model reads only text",
                "use a vision-language model, or remove the images and videos",
            )),
            allows_excerpts: Default::default(),
        };
        if tokenizer.saved.lacks_end_marker && custom_template.is_none() {
            tokenizer.note_end_marker()?;
        }
        Ok(tokenizer)
    }

    /// Writes the files from which transformers loads this tokenizer, with the template in force,
    /// its arguments and its date. The model must be in `folder` already, since the end markers
    /// that SFT taught are added to its generation config.
    pub fn save(&self, folder: &Path) -> Result<()> {
        let template_date = self.files.template_mentions("strftime_now").then(|| self.date());
        self.files.write(folder, &Saved { template_date, ..self.saved.clone() })?;
        self.files.declare_endings(folder, &Vec::from_iter(self.end_markers()))
    }

    /// Makes [`save`](Self::save) keep the explicit template arguments. `shown` has them as they
    /// may be stored: of one that differs there, a secret, only the name is kept.
    pub fn store_arguments(&mut self, shown: &Value) {
        for (name, value) in &self.arguments {
            if self.saved.template_arguments.contains_key(name) {
                continue;
            }
            if shown.get(name) == Some(value) {
                self.saved.template_arguments.insert(name.clone(), value.clone());
            } else {
                self.saved.secret_arguments.insert(name.clone());
            }
        }
        self.saved.retain_arguments(|name| self.files.template_mentions(name));
    }

    /// Makes [`save`](Self::save) declare what SFT teaches: the marker that ends the assistant's
    /// turn, and whether to think. Returns false if the template has no such marker.
    pub fn prepare_for_sft(&mut self, data: &SftDataSettings) -> Result<bool> {
        if self.continues_final_message {
            return Err(Error::new(
                format!("data.apply_chat_template_kwargs.{CONTINUE}"),
                "is for the prompts of RL, and SFT learns whole turns",
                "remove it",
            ));
        }
        if let Some(thinking) = data.enable_thinking_default {
            let name = "enable_thinking";
            self.arguments.insert(name.to_owned(), thinking.into());
            self.saved.secret_arguments.remove(name);
            self.saved.template_arguments.insert(name.to_owned(), thinking.into());
        }
        self.note_end_marker()
    }

    /// From now on, text that gives a token beyond the model's `embeddings` is an error.
    pub fn limit_to(&mut self, embeddings: usize) {
        self.embeddings = embeddings;
    }

    /// [`save`](Self::save) writes them too.
    pub fn processor_configs_mut(&mut self) -> &mut ProcessorConfigs {
        &mut self.files.processor
    }

    /// The files from which transformers builds the processor of the model with this config.
    pub fn processor_files(&self, model: &Map<String, Value>) -> Vec<(&'static str, Vec<u8>)> {
        self.files.of_processor(model)
    }

    pub fn set_media(&mut self, media: Result<Arc<MediaStore>>) {
        self.media = media;
    }

    /// The store of the images and videos in conversations. An error says why there can be none.
    pub fn media(&self) -> Result<&Arc<MediaStore>> {
        self.media.as_ref().map_err(Error::clone)
    }

    /// The variables that the template gets from the settings and the model's folder.
    pub fn template_arguments(&self) -> &Map<String, Value> {
        &self.arguments
    }

    /// Whether a prompt that ends with the assistant's message is continued.
    pub fn continues_final_message(&self) -> bool {
        self.continues_final_message
    }

    /// The time that a template's `strftime_now` formats, in RFC 3339.
    pub fn date(&self) -> String {
        self.date.to_rfc3339_opts(SecondsFormat::Secs, false)
    }

    /// Takes what [`date`](Self::date) gave, so that a resumed run has the same prompts.
    pub fn set_date(&mut self, date: &str) -> Result<()> {
        self.date = parse_date(date, &self.folder)?;
        jinja::set_date(&mut self.templates, self.date);
        Ok(())
    }

    /// The ids of `text` alone: no special token is added.
    pub fn encode(&self, text: &str) -> Result<Vec<u32>> {
        let encoding = self.vocabulary.encode_fast(text, false).map_err(|e| self.failure(e))?;
        self.require_embeddings(encoding.get_ids())?;
        Ok(encoding.get_ids().to_vec())
    }

    /// Ids beyond the vocabulary, which a padded embedding table can give, are skipped. A visual
    /// id is read as its placeholder.
    pub fn decode(&self, ids: &[u32], skip_special: bool) -> Result<String> {
        self.vocabulary.decode(&self.plain_ids(ids)?, skip_special).map_err(|e| self.failure(e))
    }

    /// The ids as the model's processor gives them: with a placeholder for each visual id.
    pub fn plain_ids<'a>(&self, ids: &'a [u32]) -> Result<Cow<'a, [u32]>> {
        match &self.media {
            Ok(store) if ids.iter().copied().any(is_visual) => store.plain_ids(ids).map(Cow::Owned),
            _ => Ok(ids.into()),
        }
    }

    /// A token as the vocabulary writes it, as in `Ġthe` or `<0xE2>`.
    pub fn piece(&self, id: u32) -> Option<String> {
        self.vocabulary.id_to_token(id)
    }

    /// The id of the token that the vocabulary writes as `piece`.
    pub fn token_id(&self, piece: &str) -> Option<u32> {
        self.vocabulary.token_to_id(piece)
    }

    /// The id of the tokenizer's own `eos_token`. A model's configs may declare more.
    pub fn eos_id(&self) -> Option<u32> {
        let text = self.files.special_tokens.get("eos_token")?.as_str()?;
        self.vocabulary.token_to_id(text)
    }

    /// [`eos_id`](Self::eos_id), and the end markers that SFT taught the model.
    pub fn eos_ids(&self) -> Vec<u32> {
        self.eos_id().into_iter().chain(self.end_markers()).collect()
    }

    /// The number of tokens, added ones included.
    pub fn vocab_size(&self) -> usize {
        self.vocabulary.get_vocab_size(true)
    }

    /// Returns false if the template ends the assistant's turn with ordinary text.
    fn note_end_marker(&mut self) -> Result<bool> {
        let closing = self.closing(Conversation::new(&[], &[], Speakers::Client))?;
        self.saved.end_markers.extend(closing.marker.and_then(|id| self.piece(id)));
        Ok(closing.marker.is_some())
    }

    fn end_markers(&self) -> impl Iterator<Item = u32> {
        self.saved.end_markers.iter().filter_map(|text| self.vocabulary.token_to_id(text))
    }

    fn require_embeddings(&self, ids: &[u32]) -> Result<()> {
        let Some(&id) = ids.iter().find(|&&id| id as usize >= self.embeddings) else {
            return Ok(());
        };
        let (piece, embeddings) = (self.piece(id).unwrap_or_default(), self.embeddings);
        Err(Error::new(
            self.folder.display(),
            format!(
                "the text holds `{piece}` (id {id}), and the model has only {embeddings} embeddings"
            ),
            "remove it from the text, or resize the model's embeddings in transformers",
        ))
    }

    fn failure(&self, error: tokenizers::Error) -> Error {
        Error::new(
            self.folder.display(),
            format!("the tokenizer failed: {error}"),
            "check that its vocabulary covers this text, or has a token for unknown words",
        )
    }
}

fn parse_date(date: &str, folder: &Path) -> Result<DateTime<FixedOffset>> {
    DateTime::parse_from_rfc3339(date).map_err(|error| {
        Error::new(
            folder.display(),
            format!("the chat template's saved date `{date}` cannot be read: {error}"),
            "write `template_date` as in 2025-01-31T12:00:00+00:00, or remove it",
        )
    })
}

#[cfg(test)]
mod chat_tests;
#[cfg(test)]
mod item_tests;
#[cfg(test)]
mod saved_tests;
#[cfg(test)]
mod tests;
