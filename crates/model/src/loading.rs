//! Reads a worker's share of a model from Hugging Face's and PEFT's files.

use std::collections::HashMap;
use std::path::Path;

use ferl_base::{Error, Result, Stream};
use tch::{Kind, Tensor};

use crate::bucket::Bucket;
use crate::decoder::{Model, Output};
use crate::folder::{EMBEDDING, LM_HEAD};
use crate::lora;
use crate::param::{Param, Placement, Purpose};
use crate::shape::{PIECE, Rows};
use crate::tensor_file::TensorFiles;

/// The files that a model's parameters come from.
struct Sources {
    base: TensorFiles,
    adapter: Option<TensorFiles>,
    output: Output,
}

impl Sources {
    fn open(model: &Model, adapter: Option<&Path>) -> Result<Self> {
        Ok(Self {
            base: TensorFiles::of_model(&model.folder.path)?,
            adapter: adapter
                .map(|folder| TensorFiles::open(&folder.join(lora::WEIGHTS_FILE)))
                .transpose()?,
            output: model.output,
        })
    }

    /// Where a part of a parameter is stored, or `None` if it starts afresh.
    fn find(&self, name: &str, purpose: Purpose) -> Option<(&TensorFiles, String)> {
        let in_adapter =
            self.adapter.as_ref().map(|files| (files, format!("{}{name}", lora::PREFIX)));
        let in_base = (&self.base, name.to_owned());
        let exists = |(files, name): &(&TensorFiles, String)| files.contains(name);
        match purpose {
            Purpose::AdapterIn | Purpose::AdapterOut => in_adapter,
            Purpose::Head if self.output == Output::Reward && name == "score.weight" => {
                in_adapter.filter(exists).or(Some(in_base))
            }
            Purpose::Head => in_adapter.filter(exists).or(Some(in_base).filter(exists)),
            // Of two tied tensors, some writers keep the head.
            Purpose::Base
                if name == EMBEDDING && !exists(&in_base) && self.base.contains(LM_HEAD) =>
            {
                Some((&self.base, LM_HEAD.into()))
            }
            Purpose::Base => Some(in_base),
        }
    }

    /// A new adapter's A is drawn from `random`, and anything else that is not stored is zero.
    fn read(&self, rows: Rows, purpose: Purpose, random: Stream) -> Result<Tensor> {
        match self.find(rows.name, purpose) {
            Some((files, name)) => files.read(Rows { name: &name, ..rows }),
            None if purpose == Purpose::AdapterIn => Ok(uniform(&rows, random)),
            None => {
                let len = rows.range.len() as i64 * rows.shape[1..].iter().product::<i64>();
                Ok(ferl_tensor::zeros([len], tch::kind::FLOAT_CPU))
            }
        }
    }
}

impl Model {
    /// With an adapter, the base weights are frozen.
    pub(crate) fn trains(has_adapter: bool, param: &Param) -> bool {
        !has_adapter || param.purpose != Purpose::Base
    }

    /// How many weights this worker holds, and how many of them training changes.
    pub fn weight_counts(&mut self) -> (u64, u64) {
        let all = self.params().map(|param| param.shape.own_len() as u64).sum();
        (all, self.trainable_by_stage().iter().sum())
    }

    /// The weights that training changes in the embedding, in each block and in the head.
    pub fn trainable_by_stage(&mut self) -> Vec<u64> {
        let has_adapter = self.has_adapter();
        let stages = self.stages();
        let count = |stage| {
            let trainable = self.stage(stage).filter(|param| Self::trains(has_adapter, param));
            trainable.map(|param| param.shape.own_len() as u64).sum()
        };
        stages.map(count).collect()
    }

    /// Checks the files' headers against the config: nothing missing, misshapen or left over.
    pub fn check_files(&mut self, adapter: Option<&Path>) -> Result<()> {
        let sources = Sources::open(self, adapter)?;
        let mut used = std::collections::HashSet::new();
        for param in self.params() {
            for (name, shape) in param.shape.stored() {
                if let Some((files, name)) = sources.find(name, param.purpose) {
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
        placement: Placement,
        train: bool,
        random: Stream,
    ) -> Result<()> {
        let sources = Sources::open(self, adapter)?;
        let (has_adapter, peers) = (self.has_adapter(), self.peers.clone());
        let mut streams = (0..).map(|index| random.child(index));
        for stage in self.stages() {
            let mut trained = Vec::new();
            for (param, random) in self.stage(stage).zip(&mut streams) {
                if param.value.defined() {
                    continue;
                }
                let (sources, purpose) = (&sources, param.purpose);
                let read = move |rows: Rows| sources.read(rows, purpose, random);
                param.is_trained = train && Self::trains(has_adapter, param);
                if param.is_trained {
                    trained.push((param, read));
                } else {
                    param.value =
                        ferl_tensor::empty(param.shape.own(), (placement.kind, placement.device));
                    param.shape.fill(0..param.shape.own_len(), &param.value.view(-1), read)?;
                }
            }
            if trained.is_empty() {
                continue;
            }
            let shapes = trained.iter().map(|(param, _)| param.shape.clone()).collect();
            let mut bucket = Bucket::new(shapes, &peers, placement);
            let places = bucket.values().into_iter().zip(bucket.pieces(&bucket.master));
            for ((param, read), (value, (shape, span, piece))) in trained.into_iter().zip(places) {
                param.value = value;
                shape.fill(span, &piece, read)?;
            }
            bucket.refresh();
            self.buckets.insert(stage, bucket);
        }
        if has_adapter && train && self.writes_files() {
            // For the adapter's checkpoints, while the files still hold what was just read.
            self.folder.checksum()?;
        }
        self.check_tie(&sources.base)
    }

    /// In place of [`Self::load`], for timing: frozen random weights, made on the device.
    pub fn randomise(&mut self, Placement { kind, device }: Placement) {
        let deviation = (self.architecture().hidden as f64).sqrt().recip();
        for param in self.params() {
            let mut value = ferl_tensor::empty(param.shape.own(), (kind, device));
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
                for (shape, span, piece) in bucket.pieces(shard) {
                    shape.fill(span, &piece, read)?;
                }
            }
        }
        Ok(())
    }

    /// Shares the weights that `other` never changes, so that [`Self::load`] skips them.
    pub fn share_frozen(&mut self, other: &mut Model) {
        self.folder.checksum = other.folder.checksum.clone();
        self.pair_with(other, |own, other| {
            if !other.is_trained {
                own.value = other.value.shallow_clone();
            }
        });
    }

    /// Takes the present values of the weights that `other` trains.
    pub fn copy_trained(&mut self, other: &mut Model) {
        self.pair_with(other, |own, other| {
            if other.is_trained {
                own.value.copy_(&other.value);
            }
        });
    }

    fn pair_with(&mut self, other: &mut Model, action: impl Fn(&mut Param, &Param)) {
        let others: HashMap<&str, &Param> =
            other.params().map(|param| (param.shape.name(), &*param)).collect();
        for own in self.params() {
            if let Some(other) = others.get(own.shape.name()) {
                action(own, other);
            }
        }
    }

    /// A config that ties two different tensors has no one meaning.
    fn check_tie(&self, files: &TensorFiles) -> Result<()> {
        let architecture = self.architecture();
        if !(self.output == Output::Tokens
            && architecture.tied_embeddings
            && files.contains(LM_HEAD)
            && files.contains(EMBEDDING))
        {
            return Ok(());
        }
        let shape = [architecture.vocabulary as i64, architecture.hidden as i64];
        let (own, step) = (self.own_outputs(), PIECE.div_ceil(architecture.hidden));
        for start in own.clone().step_by(step) {
            let read = |name| {
                let range = start..own.end.min(start + step);
                files
                    .read(Rows { name, shape: &shape, range })
                    .map(|rows| rows.to_kind(Kind::Float))
            };
            if !read(LM_HEAD)?.equal(&read(EMBEDDING)?) {
                return Err(Error::new(
                    self.folder.path.display(),
                    format!(
                        "`tie_word_embeddings` is true, but `{LM_HEAD}` differs from `{EMBEDDING}`"
                    ),
                    "keep both with +model.override_config.tie_word_embeddings=false",
                ));
            }
        }
        Ok(())
    }

    pub fn has_adapter(&self) -> bool {
        self.lora.is_some()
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
