//! A request for completions, checked and in tokens.

use std::mem::take;
use std::sync::{Arc, Mutex, PoisonError};

use ferl_media::{Lease, is_visual};
use ferl_protocol::SamplingParams;
use ferl_rollout::{ChatPrompt, History};
use hyper::StatusCode;
use serde::Deserialize;
use serde_json::{Value, json};

use super::chat::{Chat, ImagePart, template_error};
use super::fields::Fields;
use super::{ApiError, Endpoint, length, random};
use crate::ServedModel;
use crate::choice::OutputOptions;

const MAX_CHOICES: usize = 128;
const MAX_ALTERNATIVES: usize = 20;
const MAX_STOPS: usize = 16;
const MAX_STOP_BYTES: usize = 1000;
/// OpenAI's default `max_tokens` for `/v1/completions`.
const COMPLETION_TOKENS: usize = 16;
/// Fields for OpenAI's own accounts and caches.
const HARMLESS: [&str; 6] = [
    "metadata",
    "prompt_cache_key",
    "prompt_cache_retention",
    "safety_identifier",
    "service_tier",
    "user",
];

/// A request whose images are still to be read, and whose prompts to be encoded.
pub struct ParsedRequest {
    fields: Fields,
    chat: Option<Chat>,
    images: Vec<ImagePart>,
    pub context: usize,
}

pub struct CompletionRequest {
    pub endpoint: Endpoint,
    pub prompts: Vec<Prompt>,
    /// The images in the prompt.
    pub media: Arc<[Lease]>,
    /// The number of choices for each prompt.
    pub samples: usize,
    pub seed: u64,
    pub options: OutputOptions,
    pub streams: bool,
    pub includes_usage: bool,
    /// In an episode, the chat as its history knows it.
    pub chat_prompt: Option<ChatPrompt>,
}

pub struct Prompt {
    pub ids: Arc<[u32]>,
    pub params: SamplingParams,
}

/// The part of a request that differs between the endpoints.
struct Input {
    /// The field that holds the prompts.
    field: &'static str,
    prompts: Vec<Vec<u32>>,
    max_tokens: Option<usize>,
    default_tokens: usize,
    context: usize,
    options: OutputOptions,
    chat_prompt: Option<ChatPrompt>,
}

impl ParsedRequest {
    /// An episode answers to any model's name and has its own token budget.
    pub fn new(
        endpoint: Endpoint,
        body: &[u8],
        model: &ServedModel,
        is_episode: bool,
    ) -> Result<Self, ApiError> {
        let mut fields = serde_json::from_slice(body).map(Fields::new).map_err(|error| {
            let message = format!("the request is not a JSON object: {error}");
            ApiError::new(StatusCode::BAD_REQUEST, message)
        })?;
        let name: String = fields.require("model")?;
        if name != model.name && !is_episode {
            return Err(ApiError::unknown_model(&name, model));
        }
        let (context, mut images) =
            (if is_episode { usize::MAX } else { model.context }, Vec::new());
        let chat = match endpoint {
            Endpoint::Chat => Some(Chat::read(&mut fields, context, is_episode, &mut images)?),
            Endpoint::Completions => None,
        };
        let is_named = |image: &&ImagePart| is_episode && !image.url.starts_with("data:");
        if let Some(image) = images.iter().find(is_named) {
            let message = "in training, ferl opens no URL or file for an agent; send a data: URI";
            return Err(ApiError::invalid(&image.field, message));
        }
        Ok(Self { fields, chat, images, context })
    }

    pub fn take_images(&mut self) -> Vec<ImagePart> {
        take(&mut self.images)
    }

    /// `media` are its images. An episode is given by its history.
    pub fn encode(
        self,
        media: Arc<[Lease]>,
        model: &ServedModel,
        episode: Option<&Mutex<History>>,
    ) -> Result<CompletionRequest, ApiError> {
        let Self { mut fields, chat, context, .. } = self;
        let (endpoint, input) = match chat {
            Some(mut chat) => {
                chat.show(&media);
                (Endpoint::Chat, Input::chat(&chat, &mut fields, model, context, episode)?)
            }
            None => (Endpoint::Completions, Input::completions(&mut fields, model, context)?),
        };
        let samples = fields.within("n", 1..=MAX_CHOICES)?.unwrap_or(1);
        check_choices(input.field, input.prompts.len() * samples)?;
        let mut params = sampling(&mut fields, model)?;
        if input.options.parsing.is_some() {
            params.stop_tokens.extend(model.format.stop_tokens(&model.tokenizer));
        }
        let streams = fields.take("stream")?.unwrap_or(false);
        let request = CompletionRequest {
            endpoint,
            prompts: (input.prompts.iter())
                .map(|ids| input.prompt(ids, !media.is_empty(), &params, model))
                .collect::<Result<_, _>>()?,
            media,
            samples,
            seed: (fields.take::<i64>("seed")?).map_or_else(random, i64::cast_unsigned),
            options: input.options,
            chat_prompt: input.chat_prompt,
            streams,
            includes_usage: includes_usage(&mut fields, streams)?,
        };
        refuse_unsupported(fields, samples)?;
        Ok(request)
    }
}

impl CompletionRequest {
    pub fn choices(&self) -> usize {
        self.prompts.len() * self.samples
    }
}

impl Input {
    fn chat(
        chat: &Chat,
        fields: &mut Fields,
        model: &ServedModel,
        context: usize,
        episode: Option<&Mutex<History>>,
    ) -> Result<Self, ApiError> {
        let tokenizer = &model.tokenizer;
        let history = episode.map(|it| it.lock().unwrap_or_else(PoisonError::into_inner));
        let chat_prompt = history.map(|mut history| history.encode(&chat.messages, &chat.tools));
        let chat_prompt = chat_prompt.transpose().map_err(template_error)?;
        let ids = match &chat_prompt {
            Some(chat_prompt) => chat_prompt.ids.to_vec(),
            None => {
                let prompt =
                    tokenizer.render_prompt(chat.conversation()).map_err(template_error)?;
                let encode = || tokenizer.encode_rendered(&prompt);
                length::encode_within(context, "messages", tokenizer, &prompt.text(), encode)?
            }
        };
        chat.check_shown(tokenizer, chat_prompt.as_ref().map_or(0, ChatPrompt::repeated_messages))?;
        let parsing = chat.parsing(fields, model, &ids)?;
        let alternatives = fields.within("top_logprobs", 0..=MAX_ALTERNATIVES)?;
        let log_probs = match (fields.take("logprobs")?, alternatives.unwrap_or(0)) {
            (Some(true), alternatives) => Some(alternatives),
            (_, 0) => None,
            _ => return Err(fields.invalid("top_logprobs", "this needs `logprobs` to be true")),
        };
        let older = fields.within("max_tokens", 1..=context)?;
        let newer = fields.within("max_completion_tokens", 1..=context)?;
        let stops = stops(fields)?;
        Ok(Self {
            field: "messages",
            prompts: vec![ids],
            max_tokens: older.into_iter().chain(newer).min(),
            default_tokens: context,
            context,
            chat_prompt,
            options: OutputOptions { stops, log_probs, parsing, is_message: true },
        })
    }

    fn completions(
        fields: &mut Fields,
        model: &ServedModel,
        context: usize,
    ) -> Result<Self, ApiError> {
        let prompts = match fields.require_value("prompt")? {
            Value::Array(items) if items.first().is_some_and(|first| !first.is_number()) => items,
            one => vec![one],
        };
        check_choices("prompt", prompts.len())?;
        let read = |prompt| match prompt {
            Value::String(text) => {
                let encode = || model.tokenizer.encode(&text);
                length::encode_within(context, "prompt", &model.tokenizer, &text, encode)
            }
            ids => Vec::<u32>::deserialize(ids).map_err(|_| {
                fields.invalid("prompt", "give a string, a list of token ids, or a list of either")
            }),
        };
        let prompts = prompts.into_iter().map(read).collect::<Result<_, _>>()?;
        Ok(Self {
            field: "prompt",
            prompts,
            max_tokens: fields.within("max_tokens", 1..=context)?,
            default_tokens: COMPLETION_TOKENS,
            context,
            chat_prompt: None,
            options: OutputOptions {
                stops: stops(fields)?,
                log_probs: fields.within("logprobs", 0..=MAX_ALTERNATIVES)?,
                parsing: None,
                is_message: false,
            },
        })
    }

    /// Checks all that would make the sampler fail, since that would stop the server.
    fn prompt(
        &self,
        ids: &[u32],
        has_images: bool,
        params: &SamplingParams,
        model: &ServedModel,
    ) -> Result<Prompt, ApiError> {
        let invalid = |message: String| ApiError::invalid(self.field, message);
        let (vocabulary, context) = (model.vocabulary, self.context);
        if ids.is_empty() {
            return Err(invalid("a prompt is empty; give at least one token".into()));
        }
        let is_known = |id: u32| (id as usize) < vocabulary || (has_images && is_visual(id));
        if let Some(id) = ids.iter().find(|&&id| !is_known(id)) {
            return Err(invalid(format!("{id} is no token; give ids below {vocabulary}")));
        }
        let (room, wanted) = (context.saturating_sub(ids.len()), self.max_tokens.unwrap_or(1));
        if wanted > room {
            let needs = format!("{} for the prompt and {wanted} for the response", ids.len());
            return Err(length::exceeded(self.field, context, &needs));
        }
        let max_tokens = self.max_tokens.unwrap_or(self.default_tokens.min(room));
        Ok(Prompt { ids: ids.into(), params: SamplingParams { max_tokens, ..params.clone() } })
    }
}

/// Refuses the fields that are left, unless their values change nothing.
fn refuse_unsupported(mut fields: Fields, samples: usize) -> Result<(), ApiError> {
    for (name, neutral) in [
        ("best_of", json!(samples)),
        ("echo", json!(false)),
        ("frequency_penalty", json!(0)),
        ("logit_bias", json!({})),
        ("min_p", json!(0)),
        ("modalities", json!(["text"])),
        ("presence_penalty", json!(0)),
        ("repetition_penalty", json!(1)),
        ("response_format", json!({"type": "text"})),
        ("store", json!(false)),
        ("suffix", json!("")),
    ] {
        fields.allow_only(name, neutral)?;
    }
    fields.finish(&HARMLESS)
}

fn check_choices(field: &str, choices: usize) -> Result<(), ApiError> {
    if choices > MAX_CHOICES {
        let message = format!("this makes {choices} choices; ask for at most {MAX_CHOICES}");
        return Err(ApiError::invalid(field, message));
    }
    Ok(())
}

/// The parameters that all prompts share. `max_tokens` is set later, for each prompt.
fn sampling(fields: &mut Fields, model: &ServedModel) -> Result<SamplingParams, ApiError> {
    let temperature = fields.within("temperature", 0.0..=2.0)?.unwrap_or(1.0);
    // As in vLLM, 0 and -1 both keep every token.
    let top_k = fields.within("top_k", -1..=i32::MAX)?;
    Ok(SamplingParams {
        temperature: SamplingParams::usable_temperature(temperature),
        top_k: top_k.filter(|&k| k > 0).map(|k| k as usize),
        top_p: fields.within("top_p", 0.0..=1.0)?.unwrap_or(1.0),
        max_tokens: model.context,
        stop_tokens: model.stop_tokens.clone(),
    })
}

fn stops(fields: &mut Fields) -> Result<Arc<[String]>, ApiError> {
    #[derive(Deserialize)]
    #[serde(untagged, expecting = "give a string, or a list of strings")]
    enum Stops {
        One(String),
        Many(Vec<String>),
    }
    let stops = match fields.take("stop")? {
        Some(Stops::One(stop)) => vec![stop],
        Some(Stops::Many(stops)) => stops,
        None => Vec::new(),
    };
    let fits = |stop: &String| (1..=MAX_STOP_BYTES).contains(&stop.len());
    if stops.len() > MAX_STOPS || !stops.iter().all(fits) {
        let message = format!("give up to {MAX_STOPS} strings of 1 to {MAX_STOP_BYTES} bytes");
        return Err(fields.invalid("stop", message));
    }
    Ok(stops.into())
}

fn includes_usage(fields: &mut Fields, streams: bool) -> Result<bool, ApiError> {
    let Some(options) = fields.take::<Value>("stream_options")? else {
        return Ok(false);
    };
    if !streams {
        return Err(fields.invalid("stream_options", "this needs `stream` to be true"));
    }
    let mut options = fields.inner("stream_options", options)?;
    let includes_usage = options.take("include_usage")?.unwrap_or(false);
    options.allow_only("include_obfuscation", json!(false))?;
    options.finish(&[])?;
    Ok(includes_usage)
}
