//! The tokenizer's files in a Hugging Face model folder.

use std::borrow::Cow;
use std::fs;
use std::io::ErrorKind;
use std::path::Path;

use ferl_base::{Error, IoContext, Result};
use ferl_media::ProcessorConfigs;
use serde_json::{Map, Value, json};

use super::saved::{ENTRY, Saved};

const VOCABULARY: &str = "tokenizer.json";
const CONFIG: &str = "tokenizer_config.json";
const MODEL_CONFIG: &str = "config.json";
const GENERATION_CONFIG: &str = "generation_config.json";
/// A file in an adapter's folder that holds the model and generation configs of its base model.
const BASE_MODEL: &str = "base_model.json";
const SPECIAL_TOKENS: &str = "special_tokens_map.json";
const PROCESSOR_CONFIG: &str = "processor_config.json";
const PROCESSOR_TEMPLATE: &str = "chat_template.json";
const TEMPLATE_FILES: [(&str, &str); 2] = [
    (DEFAULT_TEMPLATE, "chat_template.jinja"),
    (TOOL_TEMPLATE, "additional_chat_templates/tool_use.jinja"),
];
/// Files that only other programs read. They are passed on to checkpoints.
const OTHERS: [&str; 4] = ["added_tokens.json", "merges.txt", "tokenizer.model", "vocab.json"];

pub(super) const DEFAULT_TEMPLATE: &str = "default";
pub(super) const TOOL_TEMPLATE: &str = "tool_use";

/// The files' contents. They are held in memory because the folder may be a checkpoint that is
/// pruned during the run.
pub(super) struct Files {
    pub vocabulary: Vec<u8>,
    pub config: Map<String, Value>,
    /// The text of `eos_token`, `bos_token` and the like, by name.
    pub special_tokens: Map<String, Value>,
    /// Pairs of name and source.
    pub templates: Vec<(String, String)>,
    /// Whether transformers prepares this model's chats with a processor, not the tokenizer alone.
    pub has_processor: bool,
    pub processor: ProcessorConfigs,
    /// The two configs of the model or of an adapter's base. Empty where the folder lacks them.
    model: Map<String, Value>,
    generation: Map<String, Value>,
    others: Vec<(&'static str, Vec<u8>)>,
}

impl Files {
    pub(super) fn read(folder: &Path) -> Result<Self> {
        fs::read_dir(folder).at(folder, "read the tokenizer's folder")?;
        let vocabulary = read(&folder.join(VOCABULARY))?.ok_or_else(|| no_vocabulary(folder))?;
        let config = read_object(&folder.join(CONFIG))?;
        let mut others = Vec::new();
        for name in OTHERS.into_iter().chain([SPECIAL_TOKENS]) {
            others.extend(read(&folder.join(name))?.map(|bytes| (name, bytes)));
        }
        let base = read_object(&folder.join(BASE_MODEL))?;
        let own_or_base = |file, entry| {
            let own = read_object(&folder.join(file))?;
            let of_base = base.get(entry).and_then(Value::as_object).filter(|_| own.is_empty());
            Ok::<_, Error>(of_base.cloned().unwrap_or(own))
        };
        let model = own_or_base(MODEL_CONFIG, "config")?;
        let processor = ProcessorConfigs::read(folder)?;
        let has_processor = model.contains_key("vision_config") || !processor.is_empty();
        Ok(Self {
            special_tokens: special_tokens(folder, &config)?,
            templates: templates(folder, &config, has_processor)?,
            has_processor,
            processor,
            model,
            generation: own_or_base(GENERATION_CONFIG, "generation_config")?,
            vocabulary,
            config,
            others,
        })
    }

    /// The name of transformers' class, without the suffix `Fast`. Empty if no config has one.
    pub(super) fn class(&self) -> &str {
        let mut configs = [&self.config, &self.model].into_iter();
        let class = configs.find_map(|config| config.get("tokenizer_class")?.as_str());
        class.unwrap_or_default().trim_end_matches("Fast")
    }

    pub(super) fn flag(&self, name: &str) -> Option<bool> {
        self.config.get(name)?.as_bool()
    }

    pub(super) fn model_type(&self) -> Option<&str> {
        self.model.get("model_type")?.as_str()
    }

    pub(super) fn template_mentions(&self, text: &str) -> bool {
        self.templates.iter().any(|(_, source)| source.contains(text))
    }

    /// The templates go into the config, where every version of transformers looks for them. A
    /// processor reads them only from files of their own.
    pub(super) fn write(&self, folder: &Path, saved: &Saved) -> Result<()> {
        let mut config = self.config.clone();
        let templates = match self.templates.as_slice() {
            [] => Value::Null,
            [(name, source)] if name == DEFAULT_TEMPLATE => json!(source),
            several => several
                .iter()
                .map(|(name, source)| json!({"name": name, "template": source}))
                .collect(),
        };
        config.insert("chat_template".to_owned(), templates);
        // Even an empty entry says that the checkpoint's manifest need not be asked.
        config.insert(ENTRY.to_owned(), json!(saved));
        let config = format!("{:#}\n", Value::Object(config)).into_bytes();

        fs::create_dir_all(folder).at(folder, "create the tokenizer's folder")?;
        for (name, bytes) in self.passed_on().chain([(CONFIG, Cow::from(config))]) {
            let path = folder.join(name);
            fs::write(&path, bytes).at(&path, "write the tokenizer")?;
        }
        for (name, source) in self.templates.iter().filter(|_| self.has_processor) {
            if let Some((_, file)) = TEMPLATE_FILES.iter().find(|(known, _)| known == name) {
                let path = folder.join(file);
                let parent = path.parent().unwrap_or(folder);
                fs::create_dir_all(parent).at(parent, "create the tokenizer's folder")?;
                fs::write(&path, source).at(&path, "write the chat template")?;
            }
        }
        Ok(())
    }

    /// The files from which transformers builds the processor of the model with this config.
    pub(super) fn of_processor(&self, model: &Map<String, Value>) -> Vec<(&'static str, Vec<u8>)> {
        let configs = [(CONFIG, &self.config), (MODEL_CONFIG, model)]
            .map(|(name, config)| (name, json!(config).to_string().into_bytes()));
        let [(default, file), _] = TEMPLATE_FILES;
        let template = self.templates.iter().find(|(name, _)| name == default);
        let template = template.map(|(_, source)| (file, source.clone().into_bytes()));
        let passed_on = self.passed_on().map(|(name, bytes)| (name, bytes.into_owned()));
        passed_on.chain(configs).chain(template).collect()
    }

    fn passed_on(&self) -> impl Iterator<Item = (&'static str, Cow<'_, [u8]>)> {
        let others = self.others.iter().map(|(name, bytes)| (*name, bytes));
        let files = others.chain(self.processor.files()).chain([(VOCABULARY, &self.vocabulary)]);
        files.map(|(name, bytes)| {
            let edited = (name == PROCESSOR_CONFIG).then(|| without_template(bytes)).flatten();
            (name, edited.map_or(Cow::from(bytes.as_slice()), Cow::from))
        })
    }

    /// Adds `ids` to those at which transformers and vLLM stop the model in `folder`.
    pub(super) fn declare_endings(&self, folder: &Path, ids: &[u32]) -> Result<()> {
        let endings = |config: &Map<String, Value>| match config.get("eos_token_id") {
            Some(Value::Array(ids)) => ids.clone(),
            single => Vec::from_iter(single.filter(|id| !id.is_null()).cloned()),
        };
        let path = folder.join(GENERATION_CONFIG);
        let mut config = read_object(&path)?;
        if ids.iter().all(|&id| endings(&config).contains(&id.into())) {
            return Ok(());
        }
        // An adapter's folder has neither config.
        let own = Some(read_object(&folder.join(MODEL_CONFIG))?).filter(|own| !own.is_empty());
        if config.is_empty() && own.is_none() {
            config = self.generation.clone();
        }
        let model = own.as_ref().unwrap_or(&self.model);
        if config.is_empty() {
            // Once the file exists, transformers no longer takes these from the model's config.
            for name in ["bos_token_id", "pad_token_id"] {
                config.extend(model.get(name).map(|id| (name.to_owned(), id.clone())));
            }
        }
        let mut all = endings(&config);
        for id in endings(model).into_iter().chain(ids.iter().map(|&id| id.into())) {
            if !all.contains(&id) {
                all.push(id);
            }
        }
        config.insert("eos_token_id".to_owned(), all.into());
        // With this flag, transformers 4 may take the ids from the model's config again.
        config.shift_remove("_from_model_config");
        fs::write(&path, format!("{:#}\n", Value::Object(config))).at(&path, "write the config")
    }
}

/// A processor's config without its template, which would win over the one that is saved beside
/// it. `None` if it has none.
fn without_template(config: &[u8]) -> Option<Vec<u8>> {
    let mut config: Map<String, Value> = serde_json::from_slice(config).ok()?;
    config.shift_remove("chat_template")?;
    Some(format!("{:#}\n", Value::Object(config)).into_bytes())
}

/// As in transformers, the older map file overrides a config that has no table of added tokens.
fn special_tokens(folder: &Path, config: &Map<String, Value>) -> Result<Map<String, Value>> {
    let map = read_object(&folder.join(SPECIAL_TOKENS))?;
    let layers =
        if config.contains_key("added_tokens_decoder") { [&map, config] } else { [config, &map] };
    let mut tokens = Map::new();
    for (name, token) in layers.into_iter().flatten() {
        let text = token.get("content").unwrap_or(token);
        if name.ends_with("_token") && (text.is_string() || text.is_null()) {
            tokens.insert(name.clone(), text.clone());
        }
    }
    tokens.retain(|_, text| !text.is_null());
    Ok(tokens)
}

/// A processor's JSON files come first, then `.jinja` files, then the config. Without a processor,
/// `chat_template.json` comes last.
fn templates(
    folder: &Path,
    config: &Map<String, Value>,
    has_processor: bool,
) -> Result<Vec<(String, String)>> {
    for file in [PROCESSOR_CONFIG, PROCESSOR_TEMPLATE].iter().filter(|_| has_processor) {
        let found = listed_templates(&read_object(&folder.join(file))?);
        if !found.is_empty() {
            return Ok(found);
        }
    }
    let mut found = Vec::new();
    for (name, file) in TEMPLATE_FILES {
        let path = folder.join(file);
        if let Some(bytes) = read(&path)? {
            let source = String::from_utf8(bytes).map_err(|_| not_utf8(&path))?;
            found.push((name.to_owned(), source));
        }
    }
    if found.is_empty() {
        found = listed_templates(config);
    }
    if found.is_empty() {
        found = listed_templates(&read_object(&folder.join(PROCESSOR_TEMPLATE))?);
    }
    Ok(found)
}

fn listed_templates(config: &Map<String, Value>) -> Vec<(String, String)> {
    let pair = |name: &str, source: &Value| Some((name.to_owned(), source.as_str()?.to_owned()));
    match config.get("chat_template") {
        Some(Value::Array(list)) => list
            .iter()
            .filter_map(|entry| pair(entry["name"].as_str()?, &entry["template"]))
            .collect(),
        Some(Value::Object(map)) => {
            map.iter().filter_map(|(name, source)| pair(name, source)).collect()
        }
        single => single.and_then(|source| pair(DEFAULT_TEMPLATE, source)).into_iter().collect(),
    }
}

/// A file's bytes, without the byte order mark that a template would put before every prompt.
fn read(path: &Path) -> Result<Option<Vec<u8>>> {
    let bytes = match fs::read(path) {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(None),
        result => result.at(path, "read the tokenizer")?,
    };
    match bytes.as_slice() {
        [0xFF, 0xFE, ..] | [0xFE, 0xFF, ..] => Err(not_utf8(path)),
        [0xEF, 0xBB, 0xBF, rest @ ..] => Ok(Some(rest.to_vec())),
        _ => Ok(Some(bytes)),
    }
}

fn no_vocabulary(folder: &Path) -> Error {
    if folder.join("tiktoken.model").exists() {
        return Error::new(
            folder.display(),
            format!(
                "has no {VOCABULARY}, only a tiktoken.model for the model's own code, which ferl never runs"
            ),
            "write that file with transformers.integrations.tiktoken.convert_tiktoken_to_fast, \
             or set model.tokenizer_path to a folder that has it",
        );
    }
    Error::new(
        folder.display(),
        format!("has no {VOCABULARY}"),
        "load the tokenizer with transformers' AutoTokenizer and call save_pretrained \
         on this folder, or set model.tokenizer_path",
    )
}

fn not_utf8(path: &Path) -> Error {
    Error::new(path.display(), "is not UTF-8 text", "save it again as UTF-8")
}

/// A file that is absent counts as empty.
fn read_object(path: &Path) -> Result<Map<String, Value>> {
    let Some(bytes) = read(path)? else {
        return Ok(Map::new());
    };
    serde_json::from_slice(&bytes).map_err(|error| {
        Error::new(
            path.display(),
            format!("is not a JSON object: {error}"),
            "fix the file, or download it again",
        )
    })
}
