//! Safetensors files, read a few values at a time.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::path::{Path, PathBuf};

use ferl_base::{Error, Result};
use ferl_protocol::INDEX_EXTENSION;
use tch::Tensor;

use crate::json::{self, Fields};
use crate::quantisation::Quantisation;
use crate::raw_tensor::RawTensor;
use crate::stored_tensor::StoredTensor;

pub(crate) const MODEL_FILE: &str = "model.safetensors";

/// The tensors of one file or of a set of shards. Opening reads only their headers.
pub(crate) struct TensorFiles {
    /// The file or folder, for messages.
    pub path: PathBuf,
    pub tensors: BTreeMap<String, StoredTensor>,
}

/// Some values of a stored tensor, counted row by row.
#[derive(Clone)]
pub(crate) struct Values<'a> {
    pub name: &'a str,
    /// The shape of the whole stored tensor.
    pub shape: &'a [usize],
    pub range: Range<usize>,
}

impl TensorFiles {
    pub fn open(file: &Path) -> Result<Self> {
        let tensors = StoredTensor::pair(RawTensor::all_in(file)?, None)?;
        Ok(Self { path: file.to_owned(), tensors })
    }

    /// `file`, or the numbered files that an index beside it names.
    pub fn open_set(file: &Path) -> Result<Self> {
        let index = index_of(file);
        if !index.exists() {
            return Self::open(file);
        }
        let files = read_index(&index)?.into_values().map(|name| file.with_file_name(name));
        Self::open_all(index, files.collect(), None)
    }

    /// A model's `model.safetensors`, or the shards that its index names. Tensors that the folder's
    /// own `config.json` describes as quantised appear converted.
    pub fn of_model(folder: &Path) -> Result<Self> {
        let config_path = folder.join("config.json");
        let mut config = json::read(&config_path).unwrap_or_default();
        let quantisation = Quantisation::take(&config_path, &mut config)?;
        let single = folder.join(MODEL_FILE);
        let (path, files) = match single.exists() {
            true => (single.clone(), BTreeSet::from([single])),
            false => (folder.to_owned(), shards(folder)?),
        };
        Self::open_all(path, files, quantisation)
    }

    fn open_all(
        path: PathBuf,
        files: BTreeSet<PathBuf>,
        quantisation: Option<Quantisation>,
    ) -> Result<Self> {
        let mut raw = BTreeMap::new();
        for file in files {
            raw.extend(RawTensor::all_in(&file)?);
        }
        Ok(Self { path, tensors: StoredTensor::pair(raw, quantisation)? })
    }

    pub fn contains(&self, name: &str) -> bool {
        self.tensors.contains_key(name)
    }

    /// The tensor `name`, which must have this shape.
    pub fn get(&self, name: &str, shape: &[usize]) -> Result<&StoredTensor> {
        let cause = match self.tensors.get(name) {
            Some(tensor) if tensor.shape() == shape => return Ok(tensor),
            Some(tensor) => format!(
                "`{name}` has the shape {:?}, but its config implies {shape:?}",
                tensor.shape()
            ),
            None => format!("the tensor `{name}` is missing"),
        };
        let remedy = "check that the weights and their config belong together and are whole";
        Err(Error::new(self.path.display(), cause, remedy))
    }

    /// The same for a weight, which must also be unquantised or convertible.
    pub fn weight(&self, name: &str, shape: &[usize]) -> Result<&StoredTensor> {
        match self.tensors.get(name) {
            Some(StoredTensor::Plain(raw)) if !raw.is_float() => Err(Error::new(
                self.path.display(),
                format!(
                    "`{name}` is stored as {:?}, with no scales that ferl can apply",
                    raw.dtype
                ),
                "check the `quantization_config` in config.json, or use unquantised weights",
            )),
            _ => self.get(name, shape),
        }
    }

    pub fn read(&self, Values { name, shape, range }: Values) -> Result<Tensor> {
        self.get(name, shape)?.read(range)
    }
}

fn shards(folder: &Path) -> Result<BTreeSet<PathBuf>> {
    Ok(shard_index(folder)?.values().map(|shard| folder.join(shard)).collect())
}

/// The file of each tensor.
pub(crate) fn shard_index(folder: &Path) -> Result<BTreeMap<String, String>> {
    let index = index_of(&folder.join(MODEL_FILE));
    if !index.exists() {
        return Err(Error::new(
            folder.display(),
            "the folder has no model.safetensors and no model.safetensors.index.json",
            "ferl reads safetensors only; load the model in transformers and call save_pretrained to convert it",
        ));
    }
    read_index(&index)
}

/// The index of the numbered files that stand for `file`.
pub(crate) fn index_of(file: &Path) -> PathBuf {
    file.with_extension(INDEX_EXTENSION)
}

fn read_index(path: &Path) -> Result<BTreeMap<String, String>> {
    Fields { path, object: &json::read(path)? }.require("weight_map")
}
