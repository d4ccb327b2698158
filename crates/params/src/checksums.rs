//! Tells one model's weights from another's, however they are sharded.

use std::path::Path;

use ferl_base::Result;
use ferl_protocol::ModelFolder;
use tch::{Kind, Tensor};

use crate::tensor_file::TensorFiles;

/// A CRC-32 of every weight in bf16. The first call reads them all. Adapters hold it, so it must
/// never change.
pub fn checksum(folder: &ModelFolder) -> Result<u32> {
    if let Some(&known) = folder.checksum.get() {
        return Ok(known);
    }
    let files = TensorFiles::of_model(&folder.path)?;
    // Writers differ in whether they store these tensors, which follow from the rest.
    let spec = &folder.spec;
    let has_embedding = spec.spellings(spec.embedding()).any(|name| files.contains(&name));
    let copies = spec.spellings(&spec.head_weight());
    let copies = Vec::from_iter(copies.filter(|_| spec.tied_embeddings && has_embedding));
    let checksum = checksum_of(&files, |name| {
        !(name.ends_with("rotary_emb.inv_freq") || copies.iter().any(|copy| copy == name))
    })?;
    Ok(*folder.checksum.get_or_init(|| checksum))
}

/// A CRC-32 of the values of the tensors that count, in bf16 and in the order of their names.
pub(crate) fn checksum_of(files: &TensorFiles, counts: impl Fn(&str) -> bool) -> Result<u32> {
    let mut checksum = crc32fast::Hasher::new();
    for (_, tensor) in files.tensors.iter().filter(|(name, _)| counts(name)) {
        for piece in tensor.pieces() {
            checksum.update(&bf16_bytes(&tensor.read(piece)?));
        }
    }
    Ok(checksum.finalize())
}

/// A checksum of the first row of each projection in bf16, or of every matrix if none has such a
/// name. Checkpoints hold it, so it must never change. `None` if the weights cannot be read.
pub fn fingerprint(folder: &Path) -> Option<u32> {
    let (files, mut checksum) = (TensorFiles::of_model(folder).ok()?, crc32fast::Hasher::new());
    let is_projection = |name: &String| name.ends_with("_proj.weight");
    let has_projections = files.tensors.keys().any(is_projection);
    for (name, tensor) in &files.tensors {
        if (is_projection(name) || !has_projections)
            && let [(1..), width] = tensor.shape()[..]
        {
            checksum.update(&bf16_bytes(&tensor.read(0..width).ok()?));
        }
    }
    Some(checksum.finalize())
}

fn bf16_bytes(values: &Tensor) -> Vec<u8> {
    let mut bytes = vec![0; 2 * values.numel()];
    values.to_kind(Kind::BFloat16).copy_data_u8(&mut bytes, values.numel());
    bytes
}
