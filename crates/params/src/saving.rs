//! Writes Hugging Face's and PEFT's files, which say nothing of the layout.
//!
//! Every worker takes part. Tensors are gathered one bucket at a time, and rank 0 writes them.

use std::collections::HashMap;
use std::path::Path;

use ferl_base::Result;
use ferl_protocol::{Axis, Digests, Output};
use serde_json::{Value, json};
use tch::{Kind, Tensor};

use crate::assembler::Assembler;
use crate::carried::Carried;
use crate::param::Param;
use crate::partition::Partition;
use crate::store::Params;
use crate::tensor_writer::{Entry, TensorWriter, dtype};
use crate::{json, peft};

pub const GENERATION_FILE: &str = "generation_config.json";

impl Params {
    /// Writes the adapter in PEFT's format if there is one, naming `base_model` as its base, and
    /// otherwise the whole model in Hugging Face's.
    pub fn save(&mut self, folder: &Path, kind: Kind, base_model: &str) -> Result<Digests> {
        let frozen = self.frozen();
        let (file, prefix, carried) = match self.has_adapter() {
            true => (peft::WEIGHTS_FILE, peft::PREFIX, &Carried::default()),
            false => ("model.safetensors", "", &self.carried),
        };
        let path = folder.join(file);
        let entry = |partition| (partition, prefix, "");
        let digests = if self.trained().next().is_none() {
            let is_saved = |param: &Param| param.spec().is_trainable(frozen);
            let params = (0..self.modules.len()).flat_map(|index| self.params_of(index));
            let entries = params.filter(|it| is_saved(it)).map(|it| entry(&it.partition)).collect();
            let values = (0..self.modules.len())
                .flat_map(|index| self.whole_where(index, |_| true))
                .filter_map(|(param, value)| is_saved(param).then_some(value));
            self.write(&path, kind, entries, values, carried)
        } else {
            let buckets = 0..self.modules.len();
            let entries = buckets.clone().flat_map(|index| self.trained_in(index)).map(entry);
            let masters = buckets.flat_map(|index| {
                self.gather_trained(index, self.buckets[index].iter().map(|it| &it.master))
            });
            self.write(&path, kind, entries.collect(), masters, carried)
        }?;
        match &self.lora {
            _ if !self.writes_files() => {}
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
        mut state: &[[Tensor; N]],
    ) -> Result<Digests> {
        let buckets = (self.buckets.iter().enumerate())
            .map_while(|(index, vectors)| Some((index, state.split_off(..vectors.len())?)));
        let shards = Vec::from_iter(
            buckets.flat_map(|(index, state)| (0..N).map(move |at| (index, at, state))),
        );
        let entries = shards.iter().flat_map(|&(index, at, _)| {
            self.trained_in(index).map(move |partition| (partition, "", suffixes[at]))
        });
        let tensors = shards.iter().flat_map(|&(index, at, state)| {
            self.gather_trained(index, state.iter().map(|shards| &shards[at]))
        });
        self.write(path, Kind::Float, entries.collect(), tensors, &Carried::default())
    }

    /// A bucket's trained parameters in the spec's order, which is that of the files in any layout.
    fn trained_in(&self, index: usize) -> impl Iterator<Item = &Partition> {
        self.params_of(index).filter(|param| param.is_trained).map(|param| &param.partition)
    }

    /// A tensor for each of those, from the peers' `shards` of each of the bucket's vectors.
    fn gather_trained<'a>(
        &self,
        index: usize,
        shards: impl Iterator<Item = &'a Tensor>,
    ) -> Vec<Tensor> {
        let tensors = self.buckets[index].iter().zip(shards).flat_map(|(bucket, shard)| {
            bucket.partitions().map(|it| it.spec.name()).zip(bucket.gather(shard))
        });
        let tensors: HashMap<_, _> = tensors.collect();
        self.trained_in(index).map(|it| tensors[it.spec.name()].shallow_clone()).collect()
    }

    pub fn writes_files(&self) -> bool {
        self.process_groups.rank.global == 0
    }

    /// `entries` give each of this worker's `tensors` its partition, and its names a prefix and a suffix.
    fn write<'a>(
        &self,
        path: &Path,
        kind: Kind,
        entries: Vec<(&'a Partition, &'a str, &'a str)>,
        tensors: impl IntoIterator<Item = Tensor>,
        carried: &Carried,
    ) -> Result<Digests> {
        let parts = |&(partition, prefix, suffix): &(&'a Partition, &'a str, &'a str)| {
            partition.stored().map(move |(name, place)| (format!("{prefix}{name}{suffix}"), place))
        };
        let (mut assembler, order) = Assembler::new(entries.iter().flat_map(parts), kind);
        let (before, after) = carried.around(dtype(kind));
        let header = (before.iter().map(|tensor| tensor.entry.clone()))
            .chain(order.into_iter().map(|(name, shape)| Entry { name, dtype: dtype(kind), shape }))
            .chain(after.iter().map(|tensor| tensor.entry.clone()));
        let mut file = self.writes_files().then(|| TensorWriter::create(path, kind, header));
        file.iter_mut().for_each(|file| before.iter().for_each(|tensor| tensor.write(file)));
        for (entry, own) in entries.iter().zip(tensors) {
            // The other replicas have done their part by making `own`.
            let holders =
                if entry.0.spec.experts.is_some() { Axis::ExpertPeer } else { Axis::Peer };
            if !self.process_groups.is_first(holders) {
                continue;
            }
            for (part, (name, place)) in entry.0.join(&own, &self.process_groups).zip(parts(entry))
            {
                if let Some(file) = &mut file
                    && let Some(whole) = assembler.add(name, &place, part)
                {
                    file.write(&whole);
                }
            }
        }
        file.iter_mut().for_each(|file| after.iter().for_each(|tensor| tensor.write(file)));
        file.into_iter().map(|file| Ok((path.to_owned(), file.finish()?))).collect()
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
