//! Writes Hugging Face's and PEFT's files, which say nothing of the layout.
//!
//! Every worker takes part. Tensors are gathered one bucket at a time, and rank 0 writes them.

use std::path::Path;

use ferl_base::Result;
use ferl_protocol::{Axis, Digests, Output};
use serde_json::json;
use tch::{Kind, Tensor};

use crate::partition::Partition;
use crate::store::Params;
use crate::tensor_writer::TensorWriter;
use crate::{json, peft};

pub const GENERATION_FILE: &str = "generation_config.json";

impl Params {
    /// Writes the adapter in PEFT's format if there is one, naming `base_model` as its base, and
    /// otherwise the whole model in Hugging Face's.
    pub fn save(&mut self, folder: &Path, kind: Kind, base_model: &str) -> Result<Digests> {
        let has_adapter = self.has_adapter();
        let (file, prefix) = if has_adapter {
            (peft::WEIGHTS_FILE, peft::PREFIX)
        } else {
            ("model.safetensors", "")
        };
        let (partitions, values): (Vec<_>, Vec<_>) = (self.all())
            .filter(|param| param.spec().is_trainable(has_adapter))
            .map(|param| (param.partition.clone(), param.value.shallow_clone()))
            .unzip();
        let path = folder.join(file);
        let entries = partitions.iter().map(|partition| (partition, prefix, "")).collect();
        let digests = if self.buckets.is_empty() || self.options().0 == Kind::Float {
            self.write(&path, kind, entries, values)
        } else {
            let masters = self.buckets.values().flat_map(|bucket| bucket.gather(&bucket.master));
            self.write(&path, kind, entries, masters)
        }?;
        match &self.lora {
            _ if !self.writes_files() => {}
            Some(lora) => {
                peft::write_config(lora, folder, base_model, self.output)?;
                peft::Base::write(&self.folder, folder)?;
            }
            None => self.write_configs(folder, kind)?,
        }
        Ok(digests)
    }

    /// Writes an optimiser's `state`: for each bucket, a tensor like its shard for each suffix.
    pub fn save_state<const N: usize>(
        &self,
        path: &Path,
        suffixes: [&str; N],
        state: &[[Tensor; N]],
    ) -> Result<Digests> {
        let shards = self.buckets.values().zip(state).flat_map(|(bucket, shards)| {
            suffixes.into_iter().zip(shards).map(move |(suffix, shard)| (bucket, suffix, shard))
        });
        let entries = (shards.clone()).flat_map(|(bucket, suffix, _)| {
            bucket.partitions().map(move |partition| (partition, "", suffix))
        });
        let tensors = shards.flat_map(|(bucket, _, shard)| bucket.gather(shard));
        self.write(path, Kind::Float, entries.collect(), tensors)
    }

    pub fn writes_files(&self) -> bool {
        self.process_groups.rank.global == 0
    }

    /// `entries` give each of this worker's `tensors` its partition, and its names a prefix and a suffix.
    fn write(
        &self,
        path: &Path,
        kind: Kind,
        entries: Vec<(&Partition, &str, &str)>,
        tensors: impl IntoIterator<Item = Tensor>,
    ) -> Result<Digests> {
        let stored = entries.iter().flat_map(|&(partition, prefix, suffix)| {
            partition.stored().map(move |(name, size)| (format!("{prefix}{name}{suffix}"), size))
        });
        let mut file = self.writes_files().then(|| TensorWriter::create(path, kind, stored));
        for ((partition, ..), own) in entries.iter().zip(tensors) {
            // The other replicas have done their part by making `own`.
            if self.process_groups.is_first(Axis::Data) {
                for whole in partition.join(&own, &self.process_groups) {
                    file.iter_mut().for_each(|file| file.write(&whole));
                }
            }
        }
        file.into_iter().map(|file| Ok((path.to_owned(), file.finish()?))).collect()
    }

    fn write_configs(&self, folder: &Path, kind: Kind) -> Result<()> {
        let mut config = self.folder.config.clone();
        let mut set = |name: &str, value| config.insert(name.into(), value);
        let dtype = if kind == Kind::BFloat16 { "bfloat16" } else { "float32" };
        // transformers renamed the field in version 4.56.
        set("torch_dtype", json!(dtype));
        set("dtype", json!(dtype));
        let task = if self.output == Output::Tokens { "CausalLM" } else { "TokenClassification" };
        set("architectures", json!([format!("{}For{task}", self.spec().family)]));
        if self.output != Output::Tokens {
            set("id2label", json!({"0": "LABEL_0"}));
            set("label2id", json!({"LABEL_0": 0}));
            set("classifier_dropout", json!(0.0));
        } else if let Some(generation_config) = &self.folder.generation_config {
            json::write(&folder.join(GENERATION_FILE), generation_config)?;
        }
        json::write(&folder.join("config.json"), &config)
    }
}
