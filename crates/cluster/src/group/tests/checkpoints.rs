use ferl_protocol::Digest;

use super::*;

pub fn save(worker: &mut dyn Worker) -> (TempDir, Vec<Digest>) {
    let folder = TempDir::new().unwrap();
    let digests = worker.save(Role::Actor, folder.path().into()).unwrap().digests;
    assert_eq!(digests.len(), 2);
    for (file, digest) in &digests {
        let bytes = std::fs::read(file).unwrap();
        assert_eq!(*digest, Digest { bytes: bytes.len() as u64, crc32: crc32fast::hash(&bytes) });
    }
    (folder, digests.into_values().collect())
}

#[test]
fn any_layout_writes_back_the_bytes_that_another_saved() {
    let model = write_model("llama");
    for load in [actor(&model), with_lora(actor(&model))] {
        for precision in [Precision::Float32, Precision::Bfloat16] {
            let mut workers = start_in(precision, mesh(2, 2), &load);
            workers.update(update(&load, sequences(1))).unwrap();
            let (folder, digests) = save(workers.as_mut());
            let resumed = Load { resume: Some(folder.path().into()), ..load.clone() };
            for mesh in [Mesh::SINGLE].into_iter().chain(LAYOUTS) {
                assert_eq!(save(start_in(precision, mesh, &resumed).as_mut()).1, digests);
            }
        }
    }
}

#[test]
fn the_update_after_a_resume_is_the_same() {
    let model = write_model("qwen2");
    let load = actor(&model);
    let next = |worker: &mut dyn Worker| {
        worker.update(update(&load, sequences(2))).unwrap();
        state(worker, Role::Actor)
    };
    let mut workers = start(mesh(2, 1), &load);
    workers.update(update(&load, sequences(1))).unwrap();
    let (folder, _) = save(workers.as_mut());
    let (weights, moments) = next(workers.as_mut());
    let resumed = Load { resume: Some(folder.path().into()), ..load.clone() };
    for (mesh, tolerance) in
        [(mesh(2, 1), 0.0), (Mesh::SINGLE, 1e-5), (mesh(3, 1), 1e-5), (mesh(1, 2), 1e-5)]
    {
        let actual = next(start(mesh, &resumed).as_mut());
        assert_close(&actual.0, &weights, tolerance, "weights");
        assert_close(&actual.1, &moments, tolerance, "moments");
    }
}

#[test]
fn a_save_that_fails_leaves_the_workers_in_step() {
    let model = write_model("qwen2");
    let mut workers = start(mesh(2, 2), &actor(&model));
    let error = workers.save(Role::Actor, model.path().join("config.json/inside")).unwrap_err();
    assert!(error.to_string().contains("a file is in the way"), "{error}");
    save(workers.as_mut());
}
