//! Writes Hugging Face's and PEFT's files, which say nothing of the layout.
//!
//! Every worker takes part, and tensors are gathered one bucket at a time.

use std::collections::HashMap;
use std::path::Path;

use ferl_base::Result;
use ferl_protocol::{Digests, Output};
use serde_json::{Value, json};
use tch::{Kind, Tensor};

use crate::bucket::Bucket;
use crate::carried::Carried;
use crate::dealing::{Batch, FileSet};
use crate::param::Param;
use crate::store::Params;
use crate::tensor_file::MODEL_FILE;
use crate::{json, peft};

pub const GENERATION_FILE: &str = "generation_config.json";

impl Params {
    /// Writes the adapter in PEFT's format if there is one, naming `base_model` as its base, and
    /// otherwise the whole model in Hugging Face's.
    pub fn save(&self, folder: &Path, kind: Kind, base_model: &str) -> Result<Digests> {
        let (file, prefix, limit, carried) = match self.has_adapter() {
            // PEFT reads only one file.
            true => (peft::WEIGHTS_FILE, peft::PREFIX, u64::MAX, &Carried::default()),
            false => (MODEL_FILE, "", self.file_bytes, &self.carried),
        };
        let (path, batches) = (folder.join(file), self.weight_batches(prefix));
        let files = FileSet::cut(&path, kind, &batches, limit);
        let digests = files.write(&self.process_groups, carried)?;
        match &self.lora {
            _ if !self.is_first_writer() => {}
            Some(lora) => {
                peft::write_config(lora, &self.folder, folder, base_model, self.output)?;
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
        let (mut batches, mut state) = (Vec::new(), state.iter());
        for (index, buckets) in self.buckets.iter().enumerate() {
            let states = Vec::from_iter(state.by_ref().take(buckets.len()));
            for (at, suffix) in suffixes.into_iter().enumerate().filter(|_| !states.is_empty()) {
                let shards = buckets.iter().zip(&states).map(|(bucket, all)| (bucket, &all[at]));
                batches.push(self.trained_batch(index, ("", suffix), shards.collect()));
            }
        }
        let files = FileSet::cut(path, Kind::Float, &batches, self.file_bytes);
        files.write(&self.process_groups, &Carried::default())
    }

    /// Whether this worker writes the carried tensors, and the files that have no tensors.
    pub fn is_first_writer(&self) -> bool {
        self.process_groups.rank.global == 0
    }

    /// The master weights, or in a frozen model the weights that could be trained.
    fn weight_batches<'a>(&'a self, prefix: &'a str) -> Vec<Batch<'a>> {
        let (frozen, is_trained) = (self.frozen(), self.trained().next().is_some());
        let is_saved = move |param: &Param| param.spec().is_trainable(frozen);
        let batches = self.buckets.iter().enumerate().map(|(index, buckets)| {
            if is_trained {
                let masters = buckets.iter().map(|bucket| (bucket, &bucket.master));
                return self.trained_batch(index, (prefix, ""), masters.collect());
            }
            let params = self.params_of(index).filter(|param| is_saved(param));
            let partitions = params.map(|param| &param.partition).collect();
            let gather = move || {
                self.whole_where(index, is_saved).into_iter().map(|(_, value)| value).collect()
            };
            Batch { partitions, affixes: (prefix, ""), gather: Box::new(gather) }
        });
        batches.filter(|batch| !batch.partitions.is_empty()).collect()
    }

    /// The trained parameters of a bucket of the spec, from a tensor like the shard of each of its
    /// vectors. They are in the spec's order, however the layout sorts them into vectors.
    fn trained_batch<'a>(
        &'a self,
        index: usize,
        affixes: (&'a str, &'a str),
        shards: Vec<(&'a Bucket, &'a Tensor)>,
    ) -> Batch<'a> {
        let trained = move || self.params_of(index).filter(|param| param.is_trained);
        let gather = move || {
            let mut tensors = HashMap::new();
            for (bucket, shard) in &shards {
                let names = bucket.partitions().map(|partition| partition.spec.name());
                tensors.extend(names.zip(bucket.gather(shard)));
            }
            trained().map(|param| tensors[param.spec().name()].shallow_clone()).collect()
        };
        let partitions = trained().map(|param| &param.partition).collect();
        Batch { partitions, affixes, gather: Box::new(gather) }
    }

    fn write_configs(&self, folder: &Path, kind: Kind) -> Result<()> {
        let mut config = self.folder.config.clone();
        let dtype = if kind == Kind::BFloat16 { "bfloat16" } else { "float32" };
        // transformers renamed the field in version 4.56.
        let dtypes = ["torch_dtype", "dtype"].map(|name| (name.to_owned(), json!(dtype)));
        config.extend(dtypes.clone());
        let tower = self.spec().tower.as_ref().map(|_| "vision_config");
        for name in ["text_config"].into_iter().chain(tower) {
            if let Some(Value::Object(part)) = config.get_mut(name) {
                part.extend(dtypes.clone());
            }
        }
        let mut set = |name: &str, value| config.insert(name.into(), value);
        set("architectures", json!([self.folder.class_for(self.output)]));
        if self.output != Output::Tokens {
            set("id2label", json!({"0": "LABEL_0"}));
            set("label2id", json!({"LABEL_0": 0}));
            set("classifier_dropout", json!(0.0));
        } else if let Some(generation_config) = &self.folder.generation_config {
            json::write(&folder.join(GENERATION_FILE), generation_config)?;
        }
        self.carried.write_files(folder)?;
        json::write(&folder.join("config.json"), &config)
    }
}
