//! A run's `settings.yaml`, of any release and either command.

use std::fs;
use std::path::{Component, Path, PathBuf};

use ferl_base::IoContext;
use ferl_config::read_saved;
use ferl_runs::SETTINGS;
use serde_json::{Map, Value};

use crate::gap;
use crate::text::abridge;

/// The settings without their secrets, since a page is made to be passed on. Null if unreadable,
/// since the curves are still worth showing.
pub fn read(folder: &Path, gaps: &mut Vec<String>) -> Value {
    let path = folder.join(SETTINGS);
    let text = fs::read_to_string(&path).at(&path, "read the settings");
    text.and_then(|text| read_saved(&path, &text)).unwrap_or_else(|error| {
        gaps.push(gap(&error));
        Value::Null
    })
}

/// Each dotted key with its value as text, in the file's order.
pub fn flatten(settings: &Value) -> Map<String, Value> {
    fn visit(prefix: &str, section: &Map<String, Value>, flat: &mut Map<String, Value>) {
        for (name, value) in section {
            let key = format!("{prefix}{name}");
            match value {
                Value::Object(inner) if !inner.is_empty() => visit(&format!("{key}."), inner, flat),
                _ => drop(flat.insert(key, abridge(value).into())),
            }
        }
    }
    let mut flat = Map::new();
    settings.as_object().into_iter().for_each(|root| visit("", root, &mut flat));
    flat
}

/// Where `trainer.KEY` of the run in `folder` is now. The run may have been started in another
/// working folder, or moved since.
pub fn locate(settings: &Value, key: &str, folder: &Path) -> Option<PathBuf> {
    let path = |key: &str| {
        let parts = Path::new(settings["trainer"][key].as_str()?).components();
        Some(PathBuf::from_iter(parts.filter(|part| *part != Component::CurDir)))
    };
    let (wanted, Some(home)) = (path(key)?, path("default_local_dir")) else {
        return path(key);
    };
    if let Ok(inside) = wanted.strip_prefix(&home) {
        return Some(folder.join(inside));
    }
    let started_in = (folder.ancestors().nth(home.components().count()))
        .filter(|_| home.is_relative() && folder.ends_with(&home));
    Some(started_in.unwrap_or(Path::new("")).join(wanted))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn records_are_found_from_any_working_folder() {
        for (home, records, folder, expected) in [
            ("runs/a", "./runs/a/rollouts", "/copy/b", "/copy/b/rollouts"),
            ("/old/a", "/old/a/rollouts", "/new/a", "/new/a/rollouts"),
            ("./runs/a", "dumps/a", "/job/runs/a", "/job/dumps/a"),
            ("runs/a", "/dumps", "/job/runs/a", "/dumps"),
            (".", "/dumps", "/job", "/dumps"),
            ("/job/runs/a", "dumps", "/job/runs/a", "dumps"),
        ] {
            let settings = json!({"trainer": {"default_local_dir": home, "records": records}});
            assert_eq!(locate(&settings, "records", Path::new(folder)), Some(expected.into()));
        }
    }

    #[test]
    fn secrets_are_hidden_at_any_depth() {
        let settings = json!({
            "env": {"HF_TOKEN": "hf_1", "none": {}},
            "judges": [{"api_key": "sk-1"}],
            "prompt_key": "prompt",
            "cost_per_token": 2,
        });
        let folder = tempfile::tempdir().unwrap();
        fs::write(folder.path().join(SETTINGS), settings.to_string()).unwrap();
        let settings = read(folder.path(), &mut Vec::new());
        let expected = json!({
            "env.HF_TOKEN": "${secret:unsaved}",
            "env.none": "{}",
            "judges": r#"[{"api_key":"${secret:unsaved}"}]"#,
            "prompt_key": "prompt",
            "cost_per_token": "2",
        });
        assert_eq!(Value::Object(flatten(&settings)), expected);
    }
}
