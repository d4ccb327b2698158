//! Finds a model's parameters in Hugging Face's and PEFT's files.

use std::collections::HashSet;
use std::ops::Range;
use std::path::Path;

use ferl_base::{Error, Result, Stream};
use ferl_protocol::{ModelFolder, ModelSpec, Output, ParamKind, ParamSpec, Part, Stored, Weight};
use regex::RegexSet;
use tch::{Kind, Tensor};

use crate::partition::Partition;
use crate::peft;
use crate::placement::Placement;
use crate::ranges::{PIECE, pieces};
use crate::stored_tensor::StoredTensor;
use crate::tensor_file::{TensorFiles, Values, shard_index};

/// The files that a model's parameters come from.
pub(crate) struct Sources {
    base: TensorFiles,
    adapter: Option<TensorFiles>,
    output: Output,
    spec: ModelSpec,
    carried: RegexSet,
}

impl Sources {
    pub fn open(folder: &ModelFolder, output: Output, adapter: Option<&Path>) -> Result<Self> {
        let carried = RegexSet::new(&folder.spec.carried);
        Ok(Self {
            base: TensorFiles::of_model(&folder.path)?,
            adapter: adapter
                .map(|folder| TensorFiles::open(&folder.join(peft::WEIGHTS_FILE)))
                .transpose()?,
            output,
            spec: folder.spec.clone(),
            carried: carried
                .map_err(|error| Error::internal("a model's spec", error.to_string()))?,
        })
    }

    /// The form in which the base model stores each part of `spec`. The errors are left to
    /// [`Self::check`], so a part that is nowhere gets its first form.
    pub fn forms(&self, spec: &ParamSpec) -> Vec<Stored> {
        let form = |part: &Part| {
            let forms = part.forms.iter().flat_map(|form| {
                self.spec.spellings(&form.name).map(|name| Stored { name, ..form.clone() })
            });
            let is_misshapen = |form: &Stored| {
                self.base.get(&form.name_for(0), &Placement::new(spec, form).shape).is_err()
            };
            let found = forms.filter(|form| self.base.contains(&form.name_for(0)));
            found.min_by_key(is_misshapen).unwrap_or_else(|| part.forms[0].clone())
        };
        spec.parts.iter().map(form).collect()
    }

    /// What the base model calls a tensor, if it has it.
    fn in_base(&self, name: &str) -> Option<String> {
        self.spec.spellings(name).find(|name| self.base.contains(name))
    }

    /// Where a tensor is stored, or `None` if it starts afresh.
    fn find(&self, name: &str, kind: ParamKind) -> Option<(&TensorFiles, String)> {
        let in_adapter = self.adapter.as_ref().map(|files| {
            let mut names = self.spec.spellings(name).map(|name| format!("{}{name}", peft::PREFIX));
            let found = names.find(|name| files.contains(name));
            (files, found.unwrap_or_else(|| format!("{}{name}", peft::PREFIX)))
        });
        let in_base = (&self.base, name.to_owned());
        let exists = |(files, name): &(&TensorFiles, String)| files.contains(name);
        match kind {
            ParamKind::LoraA | ParamKind::LoraB => in_adapter,
            ParamKind::ScalarHead if self.output == Output::Reward && name == "score.weight" => {
                in_adapter.filter(exists).or(Some(in_base))
            }
            ParamKind::ScalarHead => in_adapter.filter(exists).or(Some(in_base).filter(exists)),
            // Of two tied tensors, some writers keep the head.
            _ if name == self.spec.embedding() && !exists(&in_base) => Some(
                self.in_base(&self.spec.head_weight()).map_or(in_base, |head| (&self.base, head)),
            ),
            _ => Some(in_base),
        }
    }

    /// A new adapter's A is drawn from `random`, and anything else that is not stored is zero.
    pub fn read(&self, values: Values, kind: ParamKind, random: Stream) -> Result<Tensor> {
        match self.find(values.name, kind) {
            Some((files, name)) => files.read(Values { name: &name, ..values }),
            None if kind == ParamKind::LoraA => Ok(uniform(&values, random)),
            None => Ok(ferl_tensor::zeros([values.range.len() as i64], tch::kind::FLOAT_CPU)),
        }
    }

    /// Checks the files' headers: nothing of `partitions` is missing or misshapen, and nothing is
    /// left over that is not carried. An adapter may have idle layers on what is carried.
    pub fn check<'a>(&self, partitions: impl Iterator<Item = &'a Partition>) -> Result<()> {
        // A tied model and a critic pass over the stored head.
        let head = [self.spec.head_weight(), format!("{}.bias", self.spec.head.name)];
        let head = &head[..1 + usize::from(self.spec.head.bias)];
        let head = head.iter().chain(&self.spec.head.token_scales);
        let mut used: HashSet<_> = head.flat_map(|name| self.spec.spellings(name)).collect();
        for partition in partitions {
            let kind = partition.spec.kind;
            for (name, place) in partition.stored() {
                let Some((files, name)) = self.find(&name, kind) else { continue };
                match kind {
                    ParamKind::Buffer => files.get(&name, &place.shape)?,
                    _ => files.weight(&name, &place.shape)?,
                };
                used.insert(name);
            }
        }
        let is_idle = |(adapter, layer): (&TensorFiles, &str)| {
            self.carried.is_match(layer) && peft::is_idle(adapter, layer)
        };
        let is_left_over = |name: &&String| {
            !(used.contains(*name)
                || name.starts_with("score.")
                || name.ends_with("rotary_emb.inv_freq")
                || (self.base.contains(name) && self.carried.is_match(name))
                || self.adapter.as_ref().zip(peft::layer_of(name)).is_some_and(is_idle))
        };
        for files in [&self.base].into_iter().chain(&self.adapter) {
            if let Some(name) = files.tensors.keys().find(is_left_over) {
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

    /// The base model's tensors that a saved model takes over: those that the spec declares and
    /// the `frozen` ones, unless they are `written` from memory.
    pub fn carried(
        &self,
        frozen: &HashSet<String>,
        written: &HashSet<String>,
    ) -> Vec<(String, StoredTensor)> {
        let tensors = self.base.tensors.iter().filter(|(name, _)| {
            !written.contains(*name) && (frozen.contains(*name) || self.carried.is_match(name))
        });
        tensors.map(|(name, tensor)| (name.clone(), tensor.clone())).collect()
    }

    /// A config that ties two different tensors has no one meaning. It compares the `rows` given.
    pub fn check_tie(&self, rows: Range<usize>) -> Result<()> {
        let ModelSpec { vocabulary, hidden, tied_embeddings, .. } = self.spec;
        let both = self.in_base(&self.spec.head_weight()).zip(self.in_base(self.spec.embedding()));
        let Some((head, embedding)) = both.filter(|_| tied_embeddings) else { return Ok(()) };
        for range in pieces(rows.start * hidden..rows.end * hidden, PIECE) {
            let read = |name| {
                let values = Values { name, shape: &[vocabulary, hidden], range: range.clone() };
                self.base.read(values).map(|values| values.to_kind(Kind::Float))
            };
            if !read(&head)?.equal(&read(&embedding)?) {
                return Err(Error::new(
                    self.base.path.display(),
                    format!(
                        "`tie_word_embeddings` is true, but `{head}` differs from `{embedding}`"
                    ),
                    "keep both with +model.override_config.tie_word_embeddings=false",
                ));
            }
        }
        Ok(())
    }
}

/// Whether the weights in `folder` are known to have none of the tensors of the tower in `spec`. The
/// index of shards tells that before they are downloaded.
pub fn lacks_tower(folder: &Path, spec: &ModelSpec) -> bool {
    let parts = spec.tensors().filter(|weight| weight.is_in_tower()).flat_map(Weight::parts);
    let mut names = parts.flat_map(|part| &part.forms).flat_map(|form| spec.spellings(&form.name));
    match TensorFiles::of_model(folder) {
        Ok(files) => !names.any(|name| files.contains(&name)),
        Err(_) => shard_index(folder).is_ok_and(|index| !names.any(|it| index.contains_key(&it))),
    }
}

/// Uniform within 1/sqrt(inputs), which is how PEFT starts its A.
fn uniform(values: &Values, random: Stream) -> Tensor {
    let bound = (values.shape[1] as f64).sqrt().recip();
    let draw = |index: usize| (2.0 * random.uniform(index as u64) - 1.0) * bound;
    ferl_tensor::vector(&Vec::from_iter(values.range.clone().map(draw)), tch::Device::Cpu)
}
