//! Writes a safetensors file as its tensors arrive, and takes its checksum on the way.

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use ferl_base::{IoContext, Result};
use ferl_protocol::Digest;
use safetensors::tensor::{Metadata, TensorInfo};
use tch::{Device, Kind, Tensor};

use crate::partition::PIECE;
use crate::tensor_file::DTYPES;

/// One sync at the end could wait for many gigabytes, which a heartbeat cannot tell from a hang.
const SYNC_BYTES: u64 = 256 << 20;

/// An error is kept until [`Self::finish`], so that the writer stays in step with the other workers.
pub(crate) struct TensorWriter {
    path: PathBuf,
    kind: Kind,
    file: io::Result<File>,
    checksum: crc32fast::Hasher,
    bytes: u64,
}

impl TensorWriter {
    /// `tensors` are the names and shapes of those that will be written, in order.
    pub fn create(
        path: &Path,
        kind: Kind,
        tensors: impl Iterator<Item = (String, Vec<i64>)>,
    ) -> Self {
        let folder = path.parent().map_or(Ok(()), fs::create_dir_all);
        let file = folder.and_then(|()| File::create(path));
        let mut writer =
            Self { path: path.to_owned(), kind, file, checksum: Default::default(), bytes: 0 };
        let header = header(kind, tensors);
        writer.append(&(header.len() as u64).to_le_bytes());
        writer.append(&header);
        writer
    }

    pub fn write(&mut self, tensor: &Tensor) {
        let mut bytes = Vec::new();
        for piece in tensor.reshape(-1).split(PIECE as i64, 0) {
            bytes.resize(piece.numel() * self.kind.elt_size_in_bytes(), 0);
            piece.to_device(Device::Cpu).to_kind(self.kind).copy_data_u8(&mut bytes, piece.numel());
            self.append(&bytes);
        }
    }

    fn append(&mut self, bytes: &[u8]) {
        let is_due = self.bytes % SYNC_BYTES + bytes.len() as u64 >= SYNC_BYTES;
        let sync = |file: &File| if is_due { file.sync_data() } else { Ok(()) };
        if let Ok(file) = &mut self.file
            && let Err(error) = file.write_all(bytes).and_then(|()| sync(file))
        {
            self.file = Err(error);
        }
        self.checksum.update(bytes);
        self.bytes += bytes.len() as u64;
    }

    /// Makes the file durable. One that could not be written whole is removed.
    pub fn finish(self) -> Result<Digest> {
        let synced = self.file.and_then(|file| file.sync_all());
        synced
            .inspect_err(|_| drop(fs::remove_file(&self.path)))
            .at(&self.path, "write the weights")?;
        Ok(Digest { bytes: self.bytes, crc32: self.checksum.finalize() })
    }
}

fn header(kind: Kind, tensors: impl Iterator<Item = (String, Vec<i64>)>) -> Vec<u8> {
    let dtype = DTYPES.iter().find(|(_, known)| *known == kind).expect("a floating-point type").0;
    let mut end = 0;
    let tensors = tensors.map(|(name, shape)| {
        let shape: Vec<usize> = shape.into_iter().map(|n| n as usize).collect();
        let start = end;
        end += shape.iter().product::<usize>() * kind.elt_size_in_bytes();
        (name, TensorInfo { dtype, shape, data_offsets: (start, end) })
    });
    let format = [("format".to_owned(), "pt".to_owned())].into();
    let header = Metadata::new(Some(format), tensors.collect()).expect("consecutive tensors");
    let mut header = serde_json::to_vec(&header).expect("plain values");
    // So that a reader which maps the file finds the tensors aligned.
    header.resize(header.len().next_multiple_of(8), b' ');
    header
}
