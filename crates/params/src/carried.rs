//! What a saved model takes over unchanged from the one that was loaded: the tensors that are not
//! trained, such as a frozen vision tower's, and the files of its processor.

use std::cmp::Reverse;
use std::fs;
use std::io::Write;
use std::path::Path;
use std::rc::Rc;

use ferl_base::{IoContext, Result};
use safetensors::Dtype;

use crate::raw_tensor::RawTensor;
use crate::stored_tensor::StoredTensor;
use crate::tensor_writer::{Entry, TensorWriter};

const PROCESSOR_FILES: [&str; 3] =
    ["preprocessor_config.json", "processor_config.json", "video_preprocessor_config.json"];

/// The tensors stay in their files, which are kept open.
#[derive(Default)]
pub(crate) struct Carried {
    tensors: Vec<(String, StoredTensor)>,
    files: Vec<(&'static str, Vec<u8>)>,
}

/// One tensor to carry into a file whose other tensors have one dtype.
pub(crate) struct CarriedTensor<'a> {
    pub entry: Entry,
    source: &'a StoredTensor,
}

impl Carried {
    /// `tensors` of the model in `folder`.
    pub fn new(folder: &Path, tensors: Vec<(String, StoredTensor)>) -> Result<Self> {
        let mut files = Vec::new();
        for name in PROCESSOR_FILES.into_iter().filter(|name| folder.join(name).exists()) {
            let path = folder.join(name);
            files.push((name, fs::read(&path).at(&path, "read the file")?));
        }
        Ok(Self { tensors, files })
    }

    /// Copies the tensors into a temporary file with no name, so that their folder may be removed.
    /// An open file would outlast that on a local disk, but not on a network's. A quantised tensor
    /// is left where it is: no checkpoint has one.
    pub fn detach(&mut self) -> Result<()> {
        if self.tensors.is_empty() {
            return Ok(());
        }
        let (folder, action) = (std::env::temp_dir(), "keep a copy of the untrained tensors");
        let (file, mut end) = (Rc::new(tempfile::tempfile_in(&folder).at(&folder, action)?), 0);
        for (_, tensor) in &mut self.tensors {
            let (pieces, start) = (tensor.pieces(), end);
            let StoredTensor::Plain(raw) = tensor else { continue };
            for piece in pieces {
                let bytes = raw.bytes(piece)?;
                (&*file).write_all(&bytes).at(&folder, action)?;
                end += bytes.len() as u64;
            }
            *raw = RawTensor { path: folder.clone(), file: file.clone(), start, ..raw.clone() };
        }
        Ok(())
    }

    /// The tensors that go before those in `dtype`, and those that go after. Wider dtypes come
    /// first, so that every tensor is aligned. Quantised ones are converted to `dtype`.
    pub fn around(&self, dtype: Dtype) -> (Vec<CarriedTensor<'_>>, Vec<CarriedTensor<'_>>) {
        let mut tensors = Vec::from_iter(self.tensors.iter().map(|(name, source)| {
            let dtype = if let StoredTensor::Plain(raw) = source { raw.dtype } else { dtype };
            let entry = Entry { name: name.clone(), dtype, shape: source.shape() };
            CarriedTensor { entry, source }
        }));
        tensors.sort_by_key(|tensor| Reverse(tensor.entry.dtype.bitsize()));
        tensors.into_iter().partition(|tensor| tensor.entry.dtype.bitsize() > dtype.bitsize())
    }

    /// The tensors' size in a file of that `dtype`.
    pub fn bytes(&self, dtype: Dtype) -> u64 {
        let (before, after) = self.around(dtype);
        before.iter().chain(&after).map(|tensor| tensor.entry.bytes() as u64).sum()
    }

    pub fn write_files(&self, folder: &Path) -> Result<()> {
        self.files.iter().try_for_each(|(name, bytes)| {
            let path = folder.join(name);
            fs::write(&path, bytes).at(&path, "write the file")
        })
    }
}

impl CarriedTensor<'_> {
    pub fn write(&self, file: &mut TensorWriter) {
        let written = self.source.pieces().try_for_each(|piece| match self.source {
            StoredTensor::Plain(raw) => raw.bytes(piece).map(|bytes| file.append(&bytes)),
            quantised => quantised.read(piece).map(|values| file.write(&values)),
        });
        written.unwrap_or_else(|error| file.fail(error));
    }
}
