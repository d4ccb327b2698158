//! From what a user calls a model to its files.

mod trained_on;

use std::path::{Path, PathBuf};

use ferl_base::{Error, IoContext, Result};
use ferl_config::BackboneChoice;
use ferl_model::{Adapter, Families};
use ferl_protocol::{BackboneKind, ModelFolder, Output, Role};
use ferl_runs::latest_in;
use ferl_worker::weights_folder;
use serde_json::{Map, Value};

pub(super) use self::trained_on::TrainedOn;
use crate::{Download, Host};

pub(crate) struct Located {
    pub folder: ModelFolder,
    pub adapter: Option<Adapter>,
    pub(super) trained_on: Option<TrainedOn>,
    pub tokenizer_folder: PathBuf,
    /// The hub name or absolute path of `folder`.
    pub base_model: String,
    is_on_hub: bool,
}

/// How a model's config is read.
#[derive(Clone, Copy)]
pub(crate) struct Reading<'a> {
    pub families: Families,
    /// They replace fields of `config.json`.
    pub overrides: &'a Map<String, Value>,
}

impl<'a> Reading<'a> {
    pub fn new(backbone: BackboneChoice, overrides: &'a Map<String, Value>) -> Self {
        let families = match backbone {
            BackboneChoice::Auto => Families::ALL,
            BackboneChoice::Native => Families::NATIVE,
            BackboneChoice::Transformers => Families::only(BackboneKind::Transformers),
        };
        Self { families, overrides }
    }

    pub fn open(self, path: &Path) -> Result<ModelFolder> {
        self.families.open(path, self.overrides)
    }
}

impl Located {
    /// `name` is a hub name, or the folder of a model, an adapter, a checkpoint or a run.
    /// `base_model` replaces the one that an adapter names. Downloads no weights.
    pub fn find(
        name: &str,
        key: &str,
        reading: Reading,
        base_model: Option<&str>,
        host: &dyn Host,
    ) -> Result<Self> {
        let path = weights_in(&folder_of(name, key, host)?);
        if !Adapter::is_in(&path) {
            return Self::whole(name, &path, reading.open(&path)?);
        }
        if base_model.is_none() && path.join("config.json").exists() {
            return Err(both_in_one_folder(&path));
        }
        let adapter = Adapter::open(&path)?;
        let refuse = |cause: String| {
            let remedy = "give the base as model.path and this as model.lora_adapter_path, or use --base-model";
            Err(Error::new(path.display(), cause, remedy))
        };
        let base = match (base_model, adapter.base_model.as_deref(), &adapter.revision) {
            (Some(base), ..) => base.to_owned(),
            (_, Some(base), Some(revision)) if is_hub_name(base) && revision != "main" => {
                return refuse(format!(
                    "its `revision` of {base} is {revision}, and ferl downloads only the latest"
                ));
            }
            (_, Some(base), _) if base != name => base.to_owned(),
            _ => return refuse("this adapter does not name its base model".into()),
        };
        let base_path = weights_in(&folder_of(&base, &format!("the base model of {name}"), host)?);
        let located = Self::adapted(&base, &base_path, adapter, reading)?;
        if is_hub_name(name) {
            host.download(name, Download::Weights)?;
        }
        Ok(located)
    }

    /// The model `name` under the adapter in a folder of its own, a checkpoint or a run.
    pub fn with_adapter(
        name: &str,
        key: &str,
        reading: Reading,
        adapter: &Path,
        host: &dyn Host,
    ) -> Result<Self> {
        let path = weights_in(&folder_of(name, key, host)?);
        let adapter = Adapter::open(&weights_in(adapter))?;
        if is_same_folder(&path, &adapter.path) && !path.join("config.json").exists() {
            return Self::find(name, key, reading, None, host);
        }
        Self::adapted(name, &path, adapter, reading)
    }

    fn adapted(name: &str, path: &Path, adapter: Adapter, reading: Reading) -> Result<Self> {
        let trained_on = TrainedOn::read(&adapter.path)?;
        if Adapter::is_in(path) && !path.join("config.json").exists() {
            return Err(Error::new(
                path.display(),
                format!(
                    "this is an adapter, so it cannot be the base of the one in {}",
                    adapter.path.display()
                ),
                "name the whole model that the latter was trained on; `ferl export` merges an adapter into its base",
            ));
        }
        // One of ferl's own adapters is known to go on the weights alone.
        if Adapter::is_in(path) && trained_on.is_none() && !is_same_folder(path, &adapter.path) {
            return Err(both_in_one_folder(path));
        }
        let folder = match &trained_on {
            Some(trained_on) => trained_on.open(path, reading)?,
            None => reading.open(path)?,
        };
        let mut located = Self::whole(name, path, folder)?;
        if adapter.path.join("tokenizer.json").exists() {
            located.tokenizer_folder = adapter.path.clone();
        }
        Ok(Self { adapter: Some(adapter), trained_on, ..located })
    }

    fn whole(name: &str, path: &Path, folder: ModelFolder) -> Result<Self> {
        let is_on_hub = is_hub_name(name);
        let base_model = if is_on_hub {
            name.to_owned()
        } else {
            path.canonicalize().at(path, "read the model")?.display().to_string()
        };
        let tokenizer_folder = path.to_owned();
        Ok(Self {
            folder,
            adapter: None,
            trained_on: None,
            tokenizer_folder,
            base_model,
            is_on_hub,
        })
    }

    pub fn output(&self) -> Output {
        self.adapter.as_ref().map_or_else(|| self.folder.output(), |adapter| adapter.output)
    }

    pub fn is_on_hub(&self) -> bool {
        self.is_on_hub
    }

    /// Downloads the weights if need be, and checks that they are the adapter's base.
    pub fn fetch_weights(&self, host: &dyn Host) -> Result<()> {
        if self.is_on_hub {
            host.download(&self.base_model, Download::Weights)?;
        }
        self.trained_on.iter().try_for_each(|trained_on| trained_on.check(&self.folder))
    }
}

fn is_same_folder(one: &Path, other: &Path) -> bool {
    one.canonicalize().is_ok_and(|one| other.canonicalize().is_ok_and(|other| one == other))
}

/// transformers would apply the adapter, but such weights often have it merged in already.
fn both_in_one_folder(path: &Path) -> Error {
    Error::new(
        path.display(),
        "the folder holds an adapter (adapter_config.json) beside a whole model (config.json)",
        "to apply the adapter, give this folder as model.lora_adapter_path and its base as model.path, or merge them with \
         `ferl export --base-model`; the base may be this folder. If the weights include the adapter, remove its files",
    )
}

/// `OWNER/NAME`, unless a folder here has that name.
fn is_hub_name(name: &str) -> bool {
    let is_word = |word: &str| {
        word.starts_with(char::is_alphanumeric)
            && word.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c))
    };
    name.split_once('/').is_some_and(|(owner, model)| is_word(owner) && is_word(model))
        && !Path::new(name).exists()
}

/// A local folder, or the hub's cache with the repository's small files in it.
pub(super) fn folder_of(name: &str, key: &str, host: &dyn Host) -> Result<PathBuf> {
    if is_hub_name(name) {
        return host.download(name, Download::Configs);
    }
    let cause = match Path::new(name) {
        path if path.is_dir() => return Ok(path.to_owned()),
        path if path.exists() => "is a file",
        _ => "does not exist",
    };
    let remedy =
        "name a model's folder, or a model on the hub such as HuggingFaceTB/SmolLM2-135M-Instruct";
    Err(Error::new(key, format!("{name} {cause}"), remedy))
}

/// Descends from a run to its latest checkpoint, to the actor, to the weights.
fn weights_in(folder: &Path) -> PathBuf {
    let holds_weights =
        |folder: &PathBuf| folder.join("config.json").exists() || Adapter::is_in(folder);
    let checkpoint = latest_in(folder).unwrap_or_else(|| folder.to_owned());
    let roles = [checkpoint.join(Role::Actor.name()), checkpoint];
    let inner = roles
        .iter()
        .flat_map(|role| [false, true].map(|has_adapter| weights_folder(role, has_adapter)));
    [folder.to_owned()]
        .into_iter()
        .chain(inner)
        .find(holds_weights)
        .unwrap_or_else(|| folder.to_owned())
}
