//! The tensors of a safetensors file, as its header describes them.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, Read};
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::rc::Rc;

use ferl_base::{Error, IoContext, Result};
use safetensors::Dtype;
use safetensors::tensor::Metadata;
use tch::{Device, Kind, Tensor};

/// The dtypes of weights that are not quantised.
pub(crate) const FLOATS: [(Dtype, Kind); 4] = [
    (Dtype::F32, Kind::Float),
    (Dtype::BF16, Kind::BFloat16),
    (Dtype::F16, Kind::Half),
    (Dtype::F64, Kind::Double),
];

/// The dtypes of buffers, and of quantised weights and their scales.
const OTHER_DTYPES: [(Dtype, Kind); 8] = [
    (Dtype::BOOL, Kind::Bool),
    (Dtype::U8, Kind::Uint8),
    (Dtype::I8, Kind::Int8),
    (Dtype::I16, Kind::Int16),
    (Dtype::I32, Kind::Int),
    (Dtype::I64, Kind::Int64),
    (Dtype::F8_E4M3, Kind::Float8e4m3fn),
    // A biased exponent.
    (Dtype::F8_E8M0, Kind::Uint8),
];

/// The format's own limit on the size of a header.
const MAX_HEADER: u64 = 100_000_000;

/// Bytes in an open file.
#[derive(Clone)]
pub(crate) struct RawTensor {
    /// The file's name, for messages.
    pub path: PathBuf,
    pub file: Rc<File>,
    pub start: u64,
    pub dtype: Dtype,
    pub shape: Vec<usize>,
}

impl RawTensor {
    /// Every tensor of a file, by name. It reads only the header.
    pub fn all_in(path: &Path) -> Result<BTreeMap<String, Self>> {
        let (file, data_start, header) = read_header(path).at(path, "read the weights")?;
        let file = Rc::new(file);
        let tensors = header.tensors().into_iter().map(|(name, info)| {
            let (path, file, start) =
                (path.to_owned(), file.clone(), data_start + info.data_offsets.0 as u64);
            (name, Self { path, file, start, dtype: info.dtype, shape: info.shape.clone() })
        });
        Ok(tensors.collect())
    }

    pub fn numel(&self) -> usize {
        self.shape.iter().product()
    }

    pub fn is_float(&self) -> bool {
        FLOATS.iter().any(|(dtype, _)| *dtype == self.dtype)
    }

    /// The bytes of some values, counted row by row.
    pub fn bytes(&self, values: Range<usize>) -> Result<Vec<u8>> {
        let bits = self.dtype.bitsize();
        let mut bytes = vec![0; values.len() * bits / 8];
        let start = self.start + (values.start * bits / 8) as u64;
        self.file.read_exact_at(&mut bytes, start).at(&self.path, "read the weights")?;
        Ok(bytes)
    }

    /// Those values as a vector, in the stored dtype.
    pub fn read(&self, values: Range<usize>) -> Result<Tensor> {
        let mut dtypes = FLOATS.into_iter().chain(OTHER_DTYPES);
        let Some((_, kind)) = dtypes.find(|(dtype, _)| *dtype == self.dtype) else {
            let cause = format!("a tensor is stored as {:?}", self.dtype);
            return Err(Error::new(
                self.path.display(),
                cause,
                "use the model's unquantised weights",
            ));
        };
        Ok(ferl_tensor::from_bytes(&self.bytes(values)?, (kind, Device::Cpu)))
    }
}

/// The open file, the offset of its first tensor, and its header.
fn read_header(path: &Path) -> io::Result<(File, u64, Metadata)> {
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
    Ok((file, 8 + len, header))
}
