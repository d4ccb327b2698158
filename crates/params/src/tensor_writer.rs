//! Writes a safetensors file as its tensors arrive, and takes its checksum on the way.

use std::fs::{self, File};
use std::io::Write;
use std::path::{Path, PathBuf};

use ferl_base::{Error, IoContext, Result};
use ferl_protocol::Digest;
use safetensors::Dtype;
use safetensors::tensor::{Metadata, TensorInfo};
use tch::{Device, Kind, Tensor};

use crate::ranges::PIECE;
use crate::raw_tensor::FLOATS;

/// One sync at the end could wait for many gigabytes, which a heartbeat cannot tell from a hang.
const SYNC_BYTES: u64 = 256 << 20;

const ACTION: &str = "write the weights";

/// What a file's header says of a tensor.
#[derive(Clone)]
pub(crate) struct Entry {
    pub name: String,
    pub dtype: Dtype,
    pub shape: Vec<usize>,
}

impl Entry {
    pub fn bytes(&self) -> usize {
        self.shape.iter().product::<usize>() * self.dtype.bitsize() / 8
    }
}

/// An error is kept until [`Self::finish`], so that the writer stays in step with the other workers.
pub(crate) struct TensorWriter {
    path: PathBuf,
    kind: Kind,
    file: Result<File>,
    checksum: crc32fast::Hasher,
    bytes: u64,
}

impl TensorWriter {
    /// `entries` are those of the tensors that will be written, in order.
    pub fn create(path: &Path, kind: Kind, entries: impl Iterator<Item = Entry>) -> Self {
        let folder = path.parent().map_or(Ok(()), fs::create_dir_all);
        let file = folder.and_then(|()| File::create(path)).at(path, ACTION);
        let mut writer =
            Self { path: path.to_owned(), kind, file, checksum: Default::default(), bytes: 0 };
        let header = header(entries);
        writer.append(&(header.len() as u64).to_le_bytes());
        writer.append(&header);
        writer
    }

    /// Appends values in the writer's `kind`.
    pub fn write(&mut self, tensor: &Tensor) {
        let mut bytes = Vec::new();
        for piece in tensor.reshape(-1).split(PIECE as i64, 0) {
            bytes.resize(piece.numel() * self.kind.elt_size_in_bytes(), 0);
            piece.to_device(Device::Cpu).to_kind(self.kind).copy_data_u8(&mut bytes, piece.numel());
            self.append(&bytes);
        }
    }

    pub fn append(&mut self, bytes: &[u8]) {
        let is_due = self.bytes % SYNC_BYTES + bytes.len() as u64 >= SYNC_BYTES;
        let sync = |file: &File| if is_due { file.sync_data() } else { Ok(()) };
        if let Ok(file) = &mut self.file
            && let Err(error) =
                file.write_all(bytes).and_then(|()| sync(file)).at(&self.path, ACTION)
        {
            self.file = Err(error);
        }
        self.checksum.update(bytes);
        self.bytes += bytes.len() as u64;
    }

    /// Gives up the file, because what it should hold could not be read.
    pub fn fail(&mut self, error: Error) {
        if self.file.is_ok() {
            self.file = Err(error);
        }
    }

    /// Makes the file durable. One that could not be written whole is removed.
    pub fn finish(self) -> Result<Digest> {
        let synced = self.file.and_then(|file| file.sync_all().at(&self.path, ACTION));
        synced.inspect_err(|_| drop(fs::remove_file(&self.path)))?;
        Ok(Digest { bytes: self.bytes, crc32: self.checksum.finalize() })
    }
}

pub(crate) fn dtype(kind: Kind) -> Dtype {
    FLOATS.iter().find(|(_, known)| *known == kind).expect("a floating-point type").0
}

fn header(entries: impl Iterator<Item = Entry>) -> Vec<u8> {
    let mut end = 0;
    let tensors = entries.map(|entry| {
        let start = end;
        end += entry.bytes();
        let Entry { name, dtype, shape } = entry;
        (name, TensorInfo { dtype, shape, data_offsets: (start, end) })
    });
    let format = [("format".to_owned(), "pt".to_owned())].into();
    let header = Metadata::new(Some(format), tensors.collect()).expect("consecutive tensors");
    let mut header = serde_json::to_vec(&header).expect("plain values");
    // So that a reader which maps the file finds the tensors aligned.
    header.resize(header.len().next_multiple_of(8), b' ');
    header
}
