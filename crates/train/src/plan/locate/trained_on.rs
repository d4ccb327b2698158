//! What one of ferl's adapters says of the model that it was trained on.

use std::fs;
use std::path::{Path, PathBuf};

use ferl_base::{Error, Result};
use ferl_params::peft::Base;
use ferl_params::{checksum, fingerprint};
use ferl_protocol::{ModelFolder, Role};
use ferl_worker::weights_folder;
use serde_json::{Map, Value};

use super::Reading;

#[derive(Clone)]
pub(crate) struct TrainedOn {
    adapter: PathBuf,
    record: Record,
}

#[derive(Clone)]
enum Record {
    Beside(Base),
    /// From the manifest of a checkpoint whose adapter has no record of its own.
    Manifest {
        overrides: Map<String, Value>,
        fingerprint: Option<u64>,
    },
}

impl TrainedOn {
    /// `None` for an adapter that ferl did not write.
    pub fn read(adapter: &Path) -> Result<Option<Self>> {
        let record =
            Base::of_adapter(adapter)?.map(Record::Beside).or_else(|| in_manifest(adapter));
        Ok(record.map(|record| Self { adapter: adapter.to_owned(), record }))
    }

    /// The model in `path` as the adapter knew it, with the overrides on top.
    pub fn open(&self, path: &Path, reading: Reading) -> Result<ModelFolder> {
        let Reading { families, overrides } = reading;
        match &self.record {
            Record::Beside(base) => families.open_base(base, path, overrides),
            Record::Manifest { overrides: earlier, .. } => {
                families.open(path, &earlier.clone().into_iter().chain(overrides.clone()).collect())
            }
        }
    }

    /// Refuses other weights than those that the adapter was trained on. It reads them.
    pub fn check(&self, folder: &ModelFolder) -> Result<()> {
        let is_same = match &self.record {
            Record::Beside(base) => checksum(folder)? == base.checksum,
            Record::Manifest { fingerprint: began, .. } => began
                .zip(fingerprint(&folder.path))
                .is_none_or(|(began, now)| began == u64::from(now)),
        };
        if is_same {
            return Ok(());
        }
        Err(Error::new(
            folder.path.display(),
            format!(
                "it holds other weights than the adapter in {} was trained on",
                self.adapter.display()
            ),
            "name the original model: with --base-model to export, or as model.path beside model.lora_adapter_path. \
             If the change is meant, use a copy of the adapter's folder without its base_model.json",
        ))
    }
}

fn in_manifest(adapter: &Path) -> Option<Record> {
    let adapter = adapter.canonicalize().ok()?;
    let role_folder = adapter.parent().filter(|role| weights_folder(role, true) == adapter)?;
    let manifest = fs::read(role_folder.with_file_name("checkpoint.json")).ok()?;
    let manifest: Value = serde_json::from_slice(&manifest).ok()?;
    let (role, section) = if role_folder.ends_with(Role::Critic.name()) {
        (Role::Critic, &manifest["settings"]["critic"])
    } else {
        (Role::Actor, &manifest["settings"])
    };
    Some(Record::Manifest {
        overrides: section["model"]["override_config"].as_object()?.clone(),
        fingerprint: manifest["origins"][role.name()].as_u64(),
    })
}
