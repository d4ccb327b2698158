//! Checkpoints that are cut into numbered files, which several workers write.

use std::fs;
use std::path::PathBuf;

use ferl_protocol::{Digest, Digests};
use serde_json::Value;

use super::families::{hybrid, write_random_model};
use super::*;

/// More workers than files and fewer, along every axis.
const MESHES: [Mesh; 6] = [
    mesh(3, 1),
    mesh(2, 2),
    Mesh { context: 2, shards: 2, ..mesh(2, 1) },
    Mesh { expert: 2, ..mesh(4, 1) },
    Mesh { expert: 2, shards: 2, ..mesh(2, 2) },
    Mesh { expert: 3, shards: 6, ..mesh(6, 1) },
];

fn expert_model() -> TempDir {
    write_random_model(&hybrid("qwen3_next", ["full_attention", "linear_attention"]))
}

/// The digests are by the files' paths within the folder, and are checked against their bytes.
fn save(worker: &mut dyn Worker, role: Role) -> (TempDir, Digests) {
    let folder = TempDir::new().unwrap();
    let digests = worker.save(role, folder.path().into()).unwrap().digests;
    let digests = digests.into_iter().map(|(file, digest)| {
        let bytes = fs::read(&file).unwrap();
        assert_eq!(digest, Digest { bytes: bytes.len() as u64, crc32: crc32fast::hash(&bytes) });
        (file.strip_prefix(folder.path()).unwrap().to_owned(), digest)
    });
    let digests = digests.collect();
    (folder, digests)
}

/// The tensors that stand for `file`, found through its index, and the number of their files.
fn read_numbered(file: PathBuf) -> (Tensors, usize) {
    assert!(!file.exists());
    let index = fs::read(file.with_extension("safetensors.index.json")).unwrap();
    let index: Value = serde_json::from_slice(&index).unwrap();
    let (mut tensors, mut files) = (Tensors::new(), BTreeMap::new());
    for (name, shard) in index["weight_map"].as_object().unwrap() {
        let path = file.with_file_name(shard.as_str().unwrap());
        let left = files.entry(path.clone()).or_insert_with(|| read(&path));
        tensors.insert(name.clone(), left.remove(name).unwrap());
    }
    assert!(files.values().all(Tensors::is_empty));
    assert_eq!(
        index["metadata"]["total_size"],
        tensors.values().map(|it| 4 * it.numel()).sum::<usize>()
    );
    (tensors, files.len())
}

#[test]
fn every_layout_writes_and_resumes_the_same_numbered_files() {
    let model = expert_model();
    // Frozen routers are carried from the model's files.
    let load = Load { freeze_routers: true, ..actor(&model) };
    let mut single = start(Mesh::SINGLE, &load);
    single.update(update(&load, sequences(1))).unwrap();
    let (whole, whole_digests) = save(single.as_mut(), Role::Actor);
    assert_eq!(whole_digests.len(), 2);
    let resumed = |folder: &TempDir, file_bytes| Load {
        resume: Some(folder.path().into()),
        file_bytes,
        ..load.clone()
    };
    // A file for each bucket, and files of several buckets.
    let model_bytes = whole_digests[Path::new("huggingface/model.safetensors")].bytes;
    for (limit, counts) in [(1, [4..=4, 8..=8]), (model_bytes * 2 / 3, [2..=2, 3..=5])] {
        let (cut, digests) = save(start(Mesh::SINGLE, &resumed(&whole, limit)).as_mut(), load.role);
        for (file, counts) in whole_digests.keys().zip(counts) {
            let (tensors, count) = read_numbered(cut.path().join(file));
            assert!(counts.contains(&count), "{file:?} became {count} files");
            assert_close(&tensors, &read(&whole.path().join(file)), 0.0, "numbered files");
        }
        for mesh in MESHES {
            let (_, again) = save(start(mesh, &resumed(&cut, limit)).as_mut(), load.role);
            assert_eq!(again, digests, "{mesh:?}");
        }
        let mut joined = start(MESHES[4], &resumed(&cut, load.file_bytes));
        assert_eq!(save(joined.as_mut(), load.role).1, whole_digests);
    }
}

#[test]
fn a_frozen_model_is_cut_and_an_adapter_is_not() {
    let model = expert_model();
    let load = Load { file_bytes: 1, ..actor(&model) };
    let reference = Load { role: Role::Reference, trained: false, ..load.clone() };
    let (folder, _) = save(start(MESHES[4], &reference).as_mut(), reference.role);
    let mut expected = read(&model.path().join("model.safetensors"));
    expected.remove("score.weight");
    let (tensors, count) = read_numbered(folder.path().join("huggingface/model.safetensors"));
    assert_eq!(count, 4);
    assert_close(&tensors, &expected, 0.0, "a reference");

    let adapted = with_lora(load);
    let (folder, digests) = save(start(MESHES[1], &adapted).as_mut(), adapted.role);
    assert!(digests.contains_key(Path::new("lora_adapter/adapter_model.safetensors")));
    let resumed = Load { resume: Some(folder.path().into()), ..adapted };
    assert_eq!(save(start(MESHES[3], &resumed).as_mut(), resumed.role).1, digests);
}

#[test]
fn the_error_of_any_writer_is_reported_and_leaves_the_workers_in_step() {
    let model = expert_model();
    let mut workers = start(mesh(2, 2), &Load { file_bytes: 1, ..actor(&model) });
    let (_, digests) = save(workers.as_mut(), Role::Actor);
    for file in digests.keys() {
        let folder = TempDir::new().unwrap();
        fs::create_dir_all(folder.path().join(file)).unwrap();
        let error = workers.save(Role::Actor, folder.path().into()).unwrap_err().to_string();
        assert!(error.contains(file.to_str().unwrap()), "{error}");
    }
    assert_eq!(save(workers.as_mut(), Role::Actor).1, digests);
}
