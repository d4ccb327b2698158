//! From a request's messages and tools to its prompt.

use ferl_base::Error;
use ferl_data::{Conversation, Speakers, Tokenizer};
use ferl_media::Lease;
use serde_json::{Map, Value, json};

use super::fields::Fields;
use super::{ApiError, length};
use crate::ServedModel;
use crate::message::ParseOptions;

/// What vLLM's clients may put among a template's arguments, though it is no variable.
const NOT_VARIABLES: [&str; 5] =
    ["add_generation_prompt", "chat_template", "continue_final_message", "messages", "tools"];

/// An image that has not been read yet.
pub struct ImagePart {
    /// Where the request has it.
    pub field: String,
    pub url: String,
}

pub struct Chat {
    /// Their images have no digests until [`Self::show`].
    pub messages: Vec<Value>,
    pub tools: Vec<Value>,
    variables: Map<String, Value>,
    /// The most tool calls that a response may make.
    max_calls: usize,
}

impl Chat {
    /// Adds its images to `images`. In an episode, the template's arguments are the run's.
    pub fn read(
        request: &mut Fields,
        context: usize,
        is_episode: bool,
        images: &mut Vec<ImagePart>,
    ) -> Result<Self, ApiError> {
        let messages: Vec<Value> = request.require("messages")?;
        if messages.len() > context {
            let needs = format!("one or more for each of its {} messages", messages.len());
            return Err(length::exceeded("messages", context, &needs));
        }
        let messages = (request.each("messages", messages)?.into_iter())
            .map(|fields| message(fields, images))
            .collect::<Result<Vec<_>, _>>()?;
        if messages.is_empty() {
            return Err(request.invalid("messages", "this is empty; give at least one message"));
        }
        let tools = tools(request)?;
        let is_parallel = request.take("parallel_tool_calls")?.unwrap_or(true);
        let max_calls = if is_parallel { usize::MAX } else { 1 };
        let variables = if is_episode { Map::new() } else { variables(request)? };
        Ok(Self { messages, tools, variables, max_calls })
    }

    /// Puts the images that [`Self::read`] found in their places.
    pub fn show(&mut self, images: &[Lease]) {
        let contents = self.messages.iter_mut().filter_map(|it| it["content"].as_array_mut());
        let parts = contents.flatten().filter(|part| part["type"] == "image");
        parts.zip(images).for_each(|(part, image)| *part = image.part());
    }

    pub fn conversation(&self) -> Conversation<'_> {
        let plain = Conversation::new(&self.messages, &self.tools, Speakers::Client);
        Conversation { variables: Some(&self.variables), ..plain }
    }

    /// What to find in the responses to `prompt`, which is this chat in tokens.
    pub fn parsing(
        &self,
        request: &mut Fields,
        model: &ServedModel,
        prompt: &[u32],
    ) -> Result<Option<ParseOptions>, ApiError> {
        let separates_reasoning =
            request.take("separate_reasoning")?.unwrap_or(model.separates_reasoning);
        let tools = (!self.tools.is_empty()).then(|| self.tools.as_slice().into());
        if tools.is_none() && !separates_reasoning {
            return Ok(None);
        }
        let (format, max_calls) = (model.format, self.max_calls);
        let in_reasoning =
            format.opens_reasoning(&model.tokenizer, prompt).map_err(ApiError::internal)?;
        Ok(Some(ParseOptions { format, tools, max_calls, in_reasoning, separates_reasoning }))
    }

    /// Refuses tools, messages and calls that the model would not be shown. The first `checked`
    /// messages have passed before, and are not all rendered again.
    pub fn check_shown(&self, tokenizer: &Tokenizer, checked: usize) -> Result<(), ApiError> {
        let whole = self.conversation();
        let first_reply = self.messages.iter().position(|message| message["role"] == "assistant");
        let opening = &self.messages[..first_reply.unwrap_or(self.messages.len()).max(1)];
        let render = |tools| {
            tokenizer.render_prompt(Conversation { messages: opening, tools, ..whole }).ok()
        };
        let opened = render(whole.tools);
        if !self.tools.is_empty() && opened.is_some() && render(&[]) == opened {
            let message = "the chat template does not show tools to the model; \
                           leave them out, or serve a model that was trained to call them";
            return Err(ApiError::invalid("tools", message));
        }
        if checked >= opening.len() {
            // An episode keeps the opening's ids, so its messages need not be rendered again.
            // Mistral's older templates show the system's only while the user's is the last.
            let is_opening_shown = opened.is_some()
                && tokenizer.left_out(Conversation { messages: opening, ..whole }).is_none();
            let excused = if is_opening_shown { opening.len() } else { 0 };
            let messages = &[opening, &self.messages[checked..]].concat();
            if tokenizer.left_out_after(Conversation { messages, ..whole }, excused).is_none() {
                return Ok(());
            }
        }
        tokenizer.left_out(whole).map_or(Ok(()), |part| {
            let remedy = "put it in a user's message, or use a model whose template shows it";
            Err(ApiError::invalid("messages", format!("this has {part}; {remedy}")))
        })
    }
}

fn variables(request: &mut Fields) -> Result<Map<String, Value>, ApiError> {
    let variables: Map<String, Value> = request.take("chat_template_kwargs")?.unwrap_or_default();
    match NOT_VARIABLES.into_iter().find(|name| variables.contains_key(*name)) {
        Some(name) => {
            Err(ApiError::unsupported(&format!("chat_template_kwargs.{name}"), "leave it out"))
        }
        None => Ok(variables),
    }
}

/// Keeps only the error's cause: its subject is a path on the server, and its remedy is for training.
pub fn template_error(error: Error) -> ApiError {
    let cause = &error.problems()[0].cause;
    let remedy = "change the messages, or send a prompt of your own to /v1/completions";
    ApiError::invalid("messages", format!("{cause}; {remedy}"))
}

/// The tools that the model is shown, as they were sent.
fn tools(request: &mut Fields) -> Result<Vec<Value>, ApiError> {
    let tools: Vec<Value> = request.take("tools")?.unwrap_or_default();
    for tool in request.each("tools", tools.clone())? {
        let (_, mut function) = function_of(tool)?;
        function.require::<String>("name")?;
        function.allow_only("strict", json!(false))?;
    }
    match request.take::<Value>("tool_choice")? {
        Some(choice) if choice == "none" => Ok(Vec::new()),
        Some(choice) if choice != "auto" => {
            Err(ApiError::unsupported("tool_choice", r#"give "auto" or "none""#))
        }
        _ => Ok(tools),
    }
}

/// The other fields of a tool or a call, and those of its function.
fn function_of(mut outer: Fields) -> Result<(Fields, Fields), ApiError> {
    outer.allow_only("type", json!("function"))?;
    let function = outer.require("function")?;
    let function = outer.inner("function", function)?;
    Ok((outer, function))
}

/// A message in the form that chat templates expect. Other fields, such as `name`, pass through.
fn message(mut fields: Fields, images: &mut Vec<ImagePart>) -> Result<Value, ApiError> {
    let role: String = fields.require("role")?;
    let role = match role.as_str() {
        "developer" => "system",
        role @ ("system" | "user" | "assistant" | "tool") => role,
        other => {
            let message = format!("`{other}` is no role; give system, user, assistant or tool");
            return Err(fields.invalid("role", message));
        }
    };
    let content = match fields.take("content")? {
        Some(text @ Value::String(_)) => text,
        Some(Value::Array(parts)) => content(fields.each("content", parts)?, images)?,
        None if role == "assistant" => "".into(),
        _ => return Err(fields.invalid("content", "give a string, or a list of parts")),
    };
    if role == "assistant" && content.is_array() {
        let message = "the assistant's message holds an image; move it to a user's or a tool's";
        return Err(fields.invalid("content", message));
    }
    for name in ["audio", "function_call"] {
        fields.allow_only(name, Value::Null)?;
    }
    let calls = fields.take("tool_calls")?.unwrap_or_default();
    let calls =
        (fields.each("tool_calls", calls)?.into_iter()).map(call).collect::<Result<Vec<_>, _>>()?;

    let mut message =
        Map::from_iter([("role".to_owned(), role.into()), ("content".to_owned(), content)]);
    if !calls.is_empty() {
        message.insert("tool_calls".to_owned(), calls.into());
    }
    message.extend(fields.into_rest());
    Ok(message.into())
}

/// Texts alone become one, with a line for each. Beside an image they stay parts, as in transformers.
fn content(parts: Vec<Fields>, images: &mut Vec<ImagePart>) -> Result<Value, ApiError> {
    let read = |mut part: Fields| match part.take::<String>("type")?.as_deref() {
        None | Some("text") => Ok(json!({"type": "text", "text": part.require::<String>("text")?})),
        Some("image_url") => {
            images.push(image(part)?);
            Ok(json!({"type": "image"}))
        }
        Some(other) => {
            let remedy = format!("give a part of the type text or image_url, not `{other}`");
            Err(ApiError::unsupported(&part.path("type"), remedy))
        }
    };
    let parts = parts.into_iter().map(read).collect::<Result<Vec<_>, _>>()?;
    let texts: Option<Vec<_>> = parts.iter().map(|part| part["text"].as_str()).collect();
    let joined = texts.map(|texts| texts.join("\n"));
    Ok(joined.map_or(parts.into(), Value::from))
}

fn image(mut part: Fields) -> Result<ImagePart, ApiError> {
    let field = part.path("image_url");
    let mut image = match part.require_value("image_url")? {
        url @ Value::String(_) => part.inner("image_url", json!({"url": url}))?,
        other => part.inner("image_url", other)?,
    };
    let url = image.require("url")?;
    // The model's processor alone decides an image's size.
    if image.take::<String>("detail")?.is_some_and(|it| !["auto", "high"].contains(&&*it)) {
        let remedy = r#"give "auto" or "high", and scale the image yourself"#;
        return Err(ApiError::unsupported(&image.path("detail"), remedy));
    }
    image.finish(&[])?;
    part.finish(&["cache_control"])?;
    Ok(ImagePart { field, url })
}

/// The API has the arguments as JSON text, and templates want the object.
fn call(call: Fields) -> Result<Value, ApiError> {
    let (mut call, mut function) = function_of(call)?;
    let name: String = function.require("name")?;
    let arguments: String = function.require("arguments")?;
    let arguments: Map<String, Value> = serde_json::from_str(&arguments).map_err(|error| {
        function.invalid("arguments", format!("{error}; give a JSON object as text"))
    })?;
    Ok(json!({
        "id": call.take::<String>("id")?,
        "type": "function",
        "function": {"name": name, "arguments": arguments},
    }))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::tests::{SYSTEM_WHILE_USER_IS_LAST, tokenizer_with};

    #[test]
    fn an_episode_that_keeps_its_opening_may_have_it_left_out_later() {
        let roles = ["system", "user", "assistant", "tool"];
        let messages = roles.map(|role| json!({"role": role, "content": "a"})).to_vec();
        let chat = Chat { messages, tools: Vec::new(), variables: Map::new(), max_calls: 1 };
        let tokenizer = tokenizer_with(SYSTEM_WHILE_USER_IS_LAST);
        assert!(chat.check_shown(&tokenizer, 2).is_ok());
        assert!(chat.check_shown(&tokenizer, 0).is_err());
    }
}
