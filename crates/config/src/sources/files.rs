//! YAML files and their `defaults:` lists.

use std::cell::RefCell;
use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};

use ferl_base::{Error, IoContext, Result};
use serde_json::{Map, Value};

use crate::keys::{Vocabulary, head};
use crate::leaf::expand_home;
use crate::limits::MAX_FILE;
use crate::schema::join;
use crate::syntax::scalar::{is_boolean_word, yaml_scalar};
use crate::yaml;

/// The files that verl ships. They stand for our own defaults.
const VERL_FILES: &[&str] = &[
    "ppo_trainer",
    "ppo_megatron_trainer",
    "_generated_ppo_trainer",
    "_generated_ppo_megatron_trainer",
    "fully_async_ppo_trainer",
    "fully_async_ppo_megatron_trainer",
    "one_step_off_ppo_trainer",
    "one_step_off_ppo_megatron_trainer",
    "legacy_reward_impl",
    "sft_trainer",
    "sft_trainer_engine",
];

/// The folders of options that those files choose from.
const VERL_GROUPS: &[&str] = &[
    "actor",
    "algorithm",
    "critic",
    "data",
    "distillation",
    "engine",
    "hydra",
    "model",
    "model_engine",
    "npu_profile",
    "optim",
    "profiler",
    "ref",
    "reward",
    "reward_model",
    "rollout",
    "transfer_queue",
];

/// One file's own keys.
pub struct Document {
    pub path: PathBuf,
    /// The section that they belong in; empty for the root.
    pub package: String,
    pub values: Map<String, Value>,
    pub warnings: Vec<String>,
}

/// The file that verl's `--config-path` and `--config-name` choose, if it is not one of verl's own.
pub fn config_file(folder: Option<&Path>, name: Option<&str>) -> Option<PathBuf> {
    let name = name.or(folder.map(|_| VERL_FILES[0]))?;
    let folder = expand(folder.unwrap_or(Path::new("")));
    let path = yaml_in(&folder, name);
    // verl's folder of these files is called `config`. Any other that is missing is a mistake.
    let may_be_verls = folder.ends_with("config") || Path::new(".").join(&folder).is_dir();
    (path.is_file() || !is_verls(name) || !may_be_verls).then_some(path)
}

/// The file and those that it includes, in the order in which they apply.
pub fn load(path: &Path, vocabulary: &Vocabulary) -> Result<Vec<Document>> {
    let path = expand(path);
    let mut loader = Loader {
        vocabulary,
        root: folder_of(&path).to_owned(),
        open: Vec::new(),
        documents: Vec::new(),
    };
    loader.load(&path, Package::Usual(String::new()))?;
    Ok(loader.documents)
}

enum Package {
    /// Given as `name@package`.
    Chosen(String),
    /// Applies unless the file has a `# @package` line.
    Usual(String),
}

struct Loader<'v> {
    vocabulary: &'v Vocabulary,
    root: PathBuf,
    /// The chain of includes that leads to the current file.
    open: Vec<PathBuf>,
    documents: Vec<Document>,
}

impl Loader<'_> {
    fn load(&mut self, path: &Path, package: Package) -> Result<()> {
        let text = read_text(path)?;
        // A pipe has no canonical path.
        let identity = path.canonicalize().unwrap_or(path.to_owned());
        if self.open.contains(&identity) {
            let remedy = "take it out of the `defaults:` list that leads back to it";
            return Err(Error::new(path.display(), "includes itself", remedy));
        }
        let package = match package {
            Package::Chosen(package) => package,
            Package::Usual(package) => declared_package(&text).unwrap_or(package),
        };
        let warnings = RefCell::new(Vec::new());
        let wants_text = |key: &str, value: &str| {
            // The names in a `defaults:` list are text, even `no` and `1.10`.
            if head(key) == "defaults" {
                return true;
            }
            let key = join(&package, key);
            let (is_text, doubt) = reading(self.vocabulary, &key, value);
            let warning = doubt.map(|doubt| format!("{key} in {}: {doubt}", path.display()));
            warnings.borrow_mut().extend(warning);
            is_text
        };
        let mut values = parse_mapping(path, &text, &wants_text)?;
        let defaults = match values.shift_remove("defaults") {
            Some(Value::Array(items)) => items,
            None | Some(Value::Null) => Vec::new(),
            Some(other) => return Err(bad_default(path, &other)),
        };
        let own_place = defaults.iter().position(|item| item == "_self_");
        let (before, after) = defaults.split_at(own_place.unwrap_or(defaults.len()));

        self.open.push(identity);
        for item in before {
            self.include(path, &package, item)?;
        }
        self.documents.push(Document {
            path: path.to_owned(),
            package: package.clone(),
            values,
            warnings: warnings.take(),
        });
        for item in after.iter().skip(1) {
            self.include(path, &package, item)?;
        }
        self.open.pop();
        Ok(())
    }

    /// `item` is `name[@package]`, or `[override] [optional] group[@package]: name`.
    fn include(&mut self, parent: &Path, parent_package: &str, item: &Value) -> Result<()> {
        let (head, option) = match (item, item.as_object().and_then(|pair| pair.iter().next())) {
            (Value::String(name), _) => (name, None),
            (_, Some((_, Value::Null))) => return Ok(()),
            (_, Some((group, Value::String(option)))) => (group, Some(option)),
            _ => return Err(bad_default(parent, item)),
        };
        let (keywords, target) = head.rsplit_once(' ').unwrap_or(("", head));
        let (target, package) = match target.split_once('@') {
            Some((target, package)) => (target, Some(package)),
            None => (target, None),
        };
        let name = option.map_or(target.to_owned(), |option| format!("{target}/{option}"));
        let (folder, name) = match name.strip_prefix('/') {
            Some(name) => (self.root.as_path(), name),
            None => (folder_of(parent), name.as_str()),
        };
        let path = yaml_in(folder, name);
        // A user's `ppo_trainer.yaml` that lists `ppo_trainer` means verl's.
        if !path.is_file() || (path == parent && is_verls(name)) {
            if is_verls(name) || keywords.contains("optional") {
                return Ok(());
            }
            return Err(Error::new(
                parent.display(),
                format!("its `defaults:` list names {}, which does not exist", path.display()),
                "correct the name, or copy that file there; for a recipe's own file, use --recipe",
            ));
        }
        let groups = name.rsplit('/').skip(1).filter(|group| !group.starts_with('.'));
        let group = groups.fold(String::new(), |inner, group| join(group, &inner));
        let package = match package {
            Some("_here_") => Package::Chosen(parent_package.to_owned()),
            Some(package) => {
                Package::Chosen(from_root(package).unwrap_or(join(parent_package, package)))
            }
            None => Package::Usual(join(parent_package, &group)),
        };
        self.load(&path, package)
    }
}

/// Whether a bare number or boolean stays text, and a warning if it may be meant otherwise.
fn reading(vocabulary: &Vocabulary, key: &str, value: &str) -> (bool, Option<String>) {
    if is_boolean_word(value) && vocabulary.has_unknown_type(key) {
        let cause = format!("`{value}` is passed on as text, though verl reads a boolean");
        let remedy = format!("write true or false, or '{value}' if you mean the text");
        return (true, Some(format!("{cause}\nhint: {remedy}")));
    }
    // These make the name of the run's folder, which must be the same in every release.
    let names_folder = ["trainer.project_name", "trainer.experiment_name"].contains(&key);
    let typed = yaml_scalar(value).to_string();
    if names_folder && typed != value && !is_boolean_word(value) && !value.contains('_') {
        let cause = format!("`{value}` is read as `{typed}`");
        return (false, Some(format!("{cause}\nhint: write '{value}' to keep its spelling")));
    }
    (vocabulary.wants_text(key, value), None)
}

/// The file's text without the byte order mark that Windows editors add, which the parser would
/// count as an indent.
fn read_text(path: &Path) -> Result<String> {
    let mut bytes = Vec::new();
    File::open(path)
        .and_then(|file| file.take(MAX_FILE.0 + 1).read_to_end(&mut bytes))
        .at(path, "read the settings")?;
    if bytes.len() as u64 > MAX_FILE.0 {
        return Err(Error::new(
            path.display(),
            format!("is larger than {MAX_FILE}, the limit for a file of settings"),
            "if it is a dataset, give it as data.train_files=FILE",
        ));
    }
    let text = String::from_utf8(bytes)
        .map_err(|_| Error::new(path.display(), "is not UTF-8 text", "save it again as UTF-8"))?;
    Ok(text.trim_start_matches('\u{feff}').to_owned())
}

fn is_verls(name: &str) -> bool {
    match name.split_once('/') {
        Some((group, _)) => VERL_GROUPS.contains(&group),
        None => VERL_FILES.contains(&name.trim_end_matches(".yaml")),
    }
}

fn declared_package(text: &str) -> Option<String> {
    let mut header =
        text.lines().map(str::trim).take_while(|line| line.is_empty() || line.starts_with('#'));
    let package = header
        .find_map(|line| line.trim_start_matches(['#', ' ']).strip_prefix("@package "))?
        .trim();
    Some(from_root(package).unwrap_or(package.to_owned()))
}

fn from_root(package: &str) -> Option<String> {
    Some(package.strip_prefix("_global_")?.trim_start_matches('.').to_owned())
}

fn bad_default(path: &Path, item: &Value) -> Error {
    Error::new(
        path.display(),
        format!("cannot read {item} in `defaults:`"),
        "write a list of file names, as in `defaults: [ppo_trainer, base, _self_]`",
    )
}

fn expand(path: &Path) -> PathBuf {
    path.to_str().map_or(path.to_owned(), |text| expand_home(text).into())
}

fn folder_of(path: &Path) -> &Path {
    path.parent().unwrap_or(Path::new(""))
}

fn yaml_in(folder: &Path, name: &str) -> PathBuf {
    let complete = name.ends_with(".yaml") || name.ends_with(".yml");
    folder.join(format!("{name}{}", if complete { "" } else { ".yaml" }))
}

fn parse_mapping(
    path: &Path,
    text: &str,
    wants_text: &dyn Fn(&str, &str) -> bool,
) -> Result<Map<String, Value>> {
    match yaml::read(path, text, wants_text)? {
        Value::Object(values) => Ok(values),
        Value::Null => Ok(Map::new()),
        _ => Err(Error::new(path.display(), "holds no mapping of settings", yaml::LAYOUT)),
    }
}
