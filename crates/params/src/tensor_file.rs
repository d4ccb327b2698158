//! Safetensors files, read a few rows at a time.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::io::{self, Read};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use ferl_base::{Error, IoContext, Result};
use ferl_protocol::{LM_HEAD, ModelFolder};
use safetensors::Dtype;
use safetensors::tensor::{Metadata, TensorInfo};
use tch::{Kind, Tensor};

use crate::json::{self, Fields};
use crate::partition::{PIECE, Rows};

pub(crate) const DTYPES: [(Dtype, Kind); 4] = [
    (Dtype::F32, Kind::Float),
    (Dtype::BF16, Kind::BFloat16),
    (Dtype::F16, Kind::Half),
    (Dtype::F64, Kind::Double),
];

/// The format's own limit on the size of a header.
const MAX_HEADER: u64 = 100_000_000;

/// The tensors of one file or of a set of shards. Opening reads only their headers.
pub(crate) struct TensorFiles {
    /// The file or folder, for messages.
    pub path: PathBuf,
    tensors: BTreeMap<String, Stored>,
}

struct Stored {
    file: PathBuf,
    data_start: u64,
    info: TensorInfo,
}

impl TensorFiles {
    pub fn open(file: &Path) -> Result<Self> {
        let mut files = Self { path: file.to_owned(), tensors: BTreeMap::new() };
        files.add(file)?;
        Ok(files)
    }

    /// A model's `model.safetensors`, or the shards that its index names.
    pub fn of_model(folder: &Path) -> Result<Self> {
        let (single, index) =
            (folder.join("model.safetensors"), folder.join("model.safetensors.index.json"));
        if single.exists() {
            return Self::open(&single);
        }
        if !index.exists() {
            return Err(Error::new(
                folder.display(),
                "the folder has no model.safetensors and no model.safetensors.index.json",
                "ferl reads safetensors only; load the model in transformers and call save_pretrained to convert it",
            ));
        }
        let shards: BTreeMap<String, String> =
            Fields { path: &index, object: &json::read(&index)? }.require("weight_map")?;
        let mut files = Self { path: folder.to_owned(), tensors: BTreeMap::new() };
        for shard in shards.values().collect::<BTreeSet<_>>() {
            files.add(&folder.join(shard))?;
        }
        Ok(files)
    }

    fn add(&mut self, file: &Path) -> Result<()> {
        let (data_start, header) = read_header(file).at(file, "read the weights")?;
        for (name, info) in header.tensors() {
            self.tensors
                .insert(name, Stored { file: file.to_owned(), data_start, info: info.clone() });
        }
        Ok(())
    }

    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.tensors.keys().map(String::as_str)
    }

    pub fn contains(&self, name: &str) -> bool {
        self.tensors.contains_key(name)
    }

    /// Checks that a tensor is there, with this shape and a floating-point type.
    pub fn check(&self, name: &str, shape: &[i64]) -> Result<Kind> {
        let error = |cause: String| {
            Error::new(
                self.path.display(),
                cause,
                "check that the weights and their config belong together and are whole",
            )
        };
        let info = &self
            .tensors
            .get(name)
            .ok_or_else(|| error(format!("the tensor `{name}` is missing")))?
            .info;
        if !info.shape.iter().map(|&n| n as i64).eq(shape.iter().copied()) {
            return Err(error(format!(
                "`{name}` has the shape {:?}, but its config implies {shape:?}",
                info.shape
            )));
        }
        let kind = DTYPES.iter().find(|(dtype, _)| *dtype == info.dtype).map(|(_, kind)| *kind);
        kind.ok_or_else(|| {
            let cause = format!("`{name}` is stored as {:?}", info.dtype);
            Error::new(self.path.display(), cause, "use the model's unquantised weights")
        })
    }

    /// The rows' values end to end, in the stored dtype.
    pub fn read(&self, rows: Rows) -> Result<Tensor> {
        let kind = self.check(rows.name, rows.shape)?;
        let Stored { file, data_start, info } = &self.tensors[rows.name];
        let width: usize = info.shape[1..].iter().product();
        let row_bytes = width * kind.elt_size_in_bytes();
        let start = data_start + (info.data_offsets.0 + rows.range.start * row_bytes) as u64;
        let mut bytes = vec![0; rows.range.len() * row_bytes];
        File::open(file)
            .and_then(|file| file.read_exact_at(&mut bytes, start))
            .at(file, "read the weights")?;
        Ok(ferl_tensor::from_bytes(&bytes, (kind, tch::Device::Cpu)))
    }

    /// A CRC-32 of the values of the tensors that count, in bf16 and in the order of their names.
    pub fn checksum(&self, counts: impl Fn(&str) -> bool) -> Result<u32> {
        let mut checksum = crc32fast::Hasher::new();
        for (name, Stored { info, .. }) in self.tensors.iter().filter(|(name, _)| counts(name)) {
            let Some((&rows, columns)) = info.shape.split_first() else { continue };
            let shape = Vec::from_iter(info.shape.iter().map(|&len| len as i64));
            let step = PIECE.div_ceil(columns.iter().product::<usize>().max(1));
            for start in (0..rows).step_by(step) {
                let range = start..rows.min(start + step);
                checksum.update(&bf16_bytes(&self.read(Rows { name, shape: &shape, range })?));
            }
        }
        Ok(checksum.finalize())
    }
}

fn bf16_bytes(values: &Tensor) -> Vec<u8> {
    let mut bytes = vec![0; 2 * values.numel()];
    values.to_kind(Kind::BFloat16).copy_data_u8(&mut bytes, values.numel());
    bytes
}

/// A CRC-32 of every weight in bf16, however they are sharded. The first call reads them all.
/// Adapters hold it, so it must never change.
pub fn checksum(folder: &ModelFolder) -> Result<u32> {
    if let Some(&known) = folder.checksum.get() {
        return Ok(known);
    }
    let files = TensorFiles::of_model(&folder.path)?;
    // Writers differ in whether they store these tensors, which follow from the rest.
    let has_copied_head = folder.spec.tied_embeddings && files.contains(folder.spec.embedding());
    let checksum = files.checksum(|name| {
        !(name.ends_with("rotary_emb.inv_freq") || (has_copied_head && name == LM_HEAD))
    })?;
    Ok(*folder.checksum.get_or_init(|| checksum))
}

/// Tells one model's weights from another's, however they are sharded, by a checksum of the first
/// row of each projection in bf16. Checkpoints hold it, so it must never change. `None` if the
/// weights cannot be read.
pub fn fingerprint(folder: &Path) -> Option<u32> {
    let (files, mut checksum) = (TensorFiles::of_model(folder).ok()?, crc32fast::Hasher::new());
    for (name, Stored { info, .. }) in &files.tensors {
        if name.ends_with("_proj.weight")
            && let [rows @ (1..), width] = info.shape[..]
        {
            let row = files.read(Rows { name, shape: &[rows as i64, width as i64], range: 0..1 });
            checksum.update(&bf16_bytes(&row.ok()?));
        }
    }
    Some(checksum.finalize())
}

fn read_header(path: &Path) -> io::Result<(u64, Metadata)> {
    let invalid = |cause: String| io::Error::new(io::ErrorKind::InvalidData, cause);
    let mut file = File::open(path)?;
    let file_len = file.metadata()?.len();
    let mut len = [0; 8];
    file.read_exact(&mut len)?;
    let len = u64::from_le_bytes(len);
    if len > MAX_HEADER.min(file_len) {
        return Err(invalid("it is not a safetensors file (is it a Git LFS pointer?)".into()));
    }
    let mut header = vec![0; len as usize];
    file.read_exact(&mut header)?;
    let header: Metadata =
        serde_json::from_slice(&header).map_err(|error| invalid(error.to_string()))?;
    let expected = 8 + len + header.data_len() as u64;
    if file_len != expected {
        return Err(invalid(format!(
            "it has {file_len} bytes, and its header describes {expected}"
        )));
    }
    Ok((8 + len, header))
}
