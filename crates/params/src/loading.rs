//! Reads a worker's partition of a model from Hugging Face's and PEFT's files.

use std::collections::HashMap;
use std::path::Path;

use ferl_base::{Error, Result, Stream};
use ferl_protocol::{LM_HEAD, Output, ParamKind};
use tch::{Kind, Tensor};

use crate::bucket::Bucket;
use crate::param::{Param, TensorOptions};
use crate::partition::{PIECE, Rows};
use crate::peft;
use crate::store::Params;
use crate::tensor_file::{TensorFiles, checksum};

/// The files that a model's parameters come from.
struct Sources {
    base: TensorFiles,
    adapter: Option<TensorFiles>,
    output: Output,
    /// The stored name of the token embedding.
    embedding: String,
}

impl Sources {
    fn open(params: &Params, adapter: Option<&Path>) -> Result<Self> {
        Ok(Self {
            base: TensorFiles::of_model(&params.folder.path)?,
            adapter: adapter
                .map(|folder| TensorFiles::open(&folder.join(peft::WEIGHTS_FILE)))
                .transpose()?,
            output: params.output,
            embedding: params.spec().embedding().into(),
        })
    }

    /// Where a part of a parameter is stored, or `None` if it starts afresh.
    fn find(&self, name: &str, kind: ParamKind) -> Option<(&TensorFiles, String)> {
        let in_adapter =
            self.adapter.as_ref().map(|files| (files, format!("{}{name}", peft::PREFIX)));
        let in_base = (&self.base, name.to_owned());
        let exists = |(files, name): &(&TensorFiles, String)| files.contains(name);
        match kind {
            ParamKind::LoraA | ParamKind::LoraB => in_adapter,
            ParamKind::ScalarHead if self.output == Output::Reward && name == "score.weight" => {
                in_adapter.filter(exists).or(Some(in_base))
            }
            ParamKind::ScalarHead => in_adapter.filter(exists).or(Some(in_base).filter(exists)),
            // Of two tied tensors, some writers keep the head.
            ParamKind::Base
                if name == self.embedding && !exists(&in_base) && self.base.contains(LM_HEAD) =>
            {
                Some((&self.base, LM_HEAD.into()))
            }
            ParamKind::Base => Some(in_base),
        }
    }

    /// A new adapter's A is drawn from `random`, and anything else that is not stored is zero.
    fn read(&self, rows: Rows, kind: ParamKind, random: Stream) -> Result<Tensor> {
        match self.find(rows.name, kind) {
            Some((files, name)) => files.read(Rows { name: &name, ..rows }),
            None if kind == ParamKind::LoraA => Ok(uniform(&rows, random)),
            None => {
                let len = rows.range.len() as i64 * rows.shape[1..].iter().product::<i64>();
                Ok(ferl_tensor::zeros([len], tch::kind::FLOAT_CPU))
            }
        }
    }
}

impl Params {
    /// Checks the files' headers against the config: nothing missing, misshapen or left over.
    pub fn check_files(&mut self, adapter: Option<&Path>) -> Result<()> {
        let sources = Sources::open(self, adapter)?;
        let mut used = std::collections::HashSet::new();
        for param in self.all() {
            for (name, shape) in param.partition.stored() {
                if let Some((files, name)) = sources.find(name, param.spec().kind) {
                    files.check(&name, &shape)?;
                    used.insert(name);
                }
            }
        }
        let is_harmless = |name: &str| {
            name == LM_HEAD || name.starts_with("score.") || name.ends_with("rotary_emb.inv_freq")
        };
        for files in [&sources.base].into_iter().chain(&sources.adapter) {
            if let Some(name) =
                files.names().find(|&name| !used.contains(name) && !is_harmless(name))
            {
                return Err(Error::new(
                    files.path.display(),
                    format!(
                        "the tensor `{name}` has no place in the model that the config describes"
                    ),
                    "check that the weights and their config belong together",
                ));
            }
        }
        Ok(())
    }

    /// Reads the weights. A new adapter is drawn from `random`.
    ///
    /// Of trained weights each replica reads its shard, and gets the rest from the others.
    pub fn load(
        &mut self,
        adapter: Option<&Path>,
        options: TensorOptions,
        train: bool,
        random: Stream,
    ) -> Result<()> {
        let sources = Sources::open(self, adapter)?;
        let (has_adapter, process_groups) = (self.has_adapter(), self.process_groups.clone());
        // Keyed by a parameter's index, so reordering parameters changes a new adapter's values.
        let mut streams = (0..).map(|index| random.child(index));
        for index in 0..self.modules.len() {
            let mut trained = Vec::new();
            for (param, random) in self.in_bucket(index).zip(&mut streams) {
                if param.value.defined() {
                    continue;
                }
                let (sources, kind) = (&sources, param.spec().kind);
                let read = move |rows: Rows| sources.read(rows, kind, random);
                param.is_trained = train && param.spec().is_trainable(has_adapter);
                if param.is_trained {
                    trained.push((param, read));
                } else {
                    param.value =
                        ferl_tensor::empty(param.partition.shape(), (options.kind, options.device));
                    param.partition.fill(
                        0..param.partition.numel(),
                        &param.value.view(-1),
                        read,
                    )?;
                }
            }
            if trained.is_empty() {
                continue;
            }
            let partitions = trained.iter().map(|(param, _)| param.partition.clone()).collect();
            let mut bucket = Bucket::new(partitions, &process_groups, options);
            let places = bucket.values().into_iter().zip(bucket.pieces(&bucket.master));
            for ((param, read), (value, (partition, span, piece))) in
                trained.into_iter().zip(places)
            {
                param.value = value;
                partition.fill(span, &piece, read)?;
            }
            bucket.refresh();
            self.buckets.insert(index, bucket);
        }
        if has_adapter && train && self.writes_files() {
            // For the adapter's checkpoints, while the files still hold what was just read.
            checksum(&self.folder)?;
        }
        self.check_tie(&sources.base)
    }

    /// In place of [`Self::load`], for timing: frozen random weights, made on the device.
    pub fn randomise(&mut self, TensorOptions { kind, device }: TensorOptions) {
        let deviation = (self.spec().hidden as f64).sqrt().recip();
        for param in self.all() {
            let mut value = ferl_tensor::empty(param.partition.shape(), (kind, device));
            // A norm's weights are near 1.
            param.value = value.normal_(if value.dim() == 1 { 1.0 } else { 0.0 }, deviation);
        }
    }

    /// Reads this worker's shards of what [`Self::save_state`] wrote.
    pub fn load_state<const N: usize>(
        &self,
        path: &Path,
        suffixes: [&str; N],
        state: &mut [[Tensor; N]],
    ) -> Result<()> {
        let files = TensorFiles::open(path)?;
        for (bucket, shards) in self.buckets.values().zip(state) {
            for (suffix, shard) in suffixes.iter().zip(shards) {
                let read = |rows: Rows| {
                    files.read(Rows { name: &format!("{}{suffix}", rows.name), ..rows })
                };
                for (partition, span, piece) in bucket.pieces(shard) {
                    partition.fill(span, &piece, read)?;
                }
            }
        }
        Ok(())
    }

    /// Shares the weights that `other` never changes, so that [`Self::load`] skips them.
    pub fn share_frozen(&mut self, other: &mut Self) {
        self.folder.checksum = other.folder.checksum.clone();
        self.pair_with(other, |own, other| {
            if !other.is_trained {
                own.value = other.value.shallow_clone();
            }
        });
    }

    /// Takes the present values of the weights that `other` trains.
    pub fn copy_trained(&mut self, other: &mut Self) {
        self.pair_with(other, |own, other| {
            if other.is_trained {
                own.value.copy_(&other.value);
            }
        });
    }

    fn pair_with(&mut self, other: &mut Self, action: impl Fn(&mut Param, &Param)) {
        let others: HashMap<&str, &Param> =
            other.all().map(|param| (param.spec().name(), &*param)).collect();
        for own in self.all() {
            if let Some(other) = others.get(own.spec().name()) {
                action(own, other);
            }
        }
    }

    /// A config that ties two different tensors has no one meaning.
    fn check_tie(&self, files: &TensorFiles) -> Result<()> {
        let (spec, embedding) = (self.spec(), self.spec().embedding());
        if !(self.output == Output::Tokens
            && spec.tied_embeddings
            && files.contains(LM_HEAD)
            && files.contains(embedding))
        {
            return Ok(());
        }
        let shape = [spec.vocabulary as i64, spec.hidden as i64];
        let (own, step) = (self.local_outputs(), PIECE.div_ceil(spec.hidden));
        for start in own.clone().step_by(step) {
            let read = |name| {
                let range = start..own.end.min(start + step);
                files
                    .read(Rows { name, shape: &shape, range })
                    .map(|rows| rows.to_kind(Kind::Float))
            };
            if !read(LM_HEAD)?.equal(&read(embedding)?) {
                return Err(Error::new(
                    self.folder.path.display(),
                    format!(
                        "`tie_word_embeddings` is true, but `{LM_HEAD}` differs from `{embedding}`"
                    ),
                    "keep both with +model.override_config.tie_word_embeddings=false",
                ));
            }
        }
        Ok(())
    }
}

/// Uniform within 1/sqrt(inputs), which is how PEFT starts its A.
fn uniform(rows: &Rows, random: Stream) -> Tensor {
    let inputs = rows.shape[1] as usize;
    let bound = (inputs as f64).sqrt().recip();
    let indices = rows.range.start * inputs..rows.range.end * inputs;
    let values: Vec<f64> =
        indices.map(|i| (2.0 * random.uniform(i as u64) - 1.0) * bound).collect();
    ferl_tensor::vector(&values, tch::Device::Cpu)
}
