//! Every form of storage is loaded, split and saved, against tensors that libtorch rearranges.

use std::collections::BTreeMap;
use std::path::Path;

use ferl_base::{Purpose, Stream};
use ferl_protocol::{
    Lora, LoraTarget, Mesh, ModelFolder, ModelSpec, ModuleSpec, Output, ParamKind, ParamSpec, Part,
    Rank, Split,
};
use safetensors::{Dtype, SafeTensors};
use serde_json::json;
use tch::{Device, Kind, Tensor};
use tempfile::TempDir;

use crate::quantisation::Quantisation;
use crate::ranges::{narrow, pieces};
use crate::raw_tensor::RawTensor;
use crate::stored_tensor::StoredTensor;
use crate::tensor_file::TensorFiles;
use crate::{Params, ProcessGroups, TensorOptions};

type Tensors = Vec<(String, Tensor)>;

fn random(key: u64) -> Stream {
    Stream::new(key, Purpose::Initialisation)
}

/// Values that bf16 would round.
fn noise(shape: &[i64]) -> Tensor {
    let (len, stream) = (shape.iter().product::<i64>() as u64, random(shape.len() as u64));
    let values = Vec::from_iter((0..len).map(|index| stream.uniform(index) as f32));
    ferl_tensor::vector(&values, Device::Cpu).view(shape)
}

/// A model with an embedding and `module`, whose file also has `tensors`.
fn model(module: ModuleSpec, tensors: &Tensors) -> (TempDir, ModelFolder) {
    let mut spec = ModelSpec { vocabulary: 6, hidden: 2, ..ModelSpec::default() };
    (spec.tied_embeddings, spec.carried) = (true, vec![r"^tower\.".into()]);
    spec.prefixes.push(("model.".into(), "inner.".into()));
    for module in [ParamSpec::matrix("embedding", [6, 2], Split::Rows).into(), module] {
        spec.begin_bucket();
        spec.declare(module);
    }
    spec.begin_bucket();
    let (directory, embedding) = (TempDir::new().unwrap(), ("embedding".into(), noise(&[6, 2])));
    let all = tensors.iter().chain([&embedding]).map(|(name, tensor)| (name, tensor.contiguous()));
    Tensor::write_safetensors(&Vec::from_iter(all), directory.path().join("model.safetensors"))
        .unwrap();
    let folder = ModelFolder {
        path: directory.path().into(),
        spec,
        eos_ids: Vec::new(),
        config: Default::default(),
        generation_config: None,
        quantisation: None,
        checksum: Default::default(),
    };
    (directory, folder)
}

fn params(folder: &ModelFolder, lora: Option<&Lora>, rank: Rank) -> Params {
    Params::new(folder, Output::Tokens, lora, ProcessGroups::unconnected(rank))
}

fn load(params: &mut Params, adapter: Option<&Path>, kind: Kind) {
    params.check_files(adapter).unwrap();
    params.load(adapter, TensorOptions { device: Device::Cpu, kind }, true, random(0)).unwrap();
}

/// Also checks that each tensor is aligned, as readers that map the file need.
fn assert_holds(file: &Path, expected: &Tensors) {
    let mut saved = BTreeMap::from_iter(Tensor::read_safetensors(file).unwrap());
    saved.remove("embedding");
    assert_eq!(saved.len(), expected.len(), "{:?}", saved.keys());
    for (name, tensor) in expected {
        assert!(saved[name].kind() == tensor.kind() && saved[name].equal(tensor), "{name}");
    }
    for (name, info) in
        SafeTensors::read_metadata(&std::fs::read(file).unwrap()).unwrap().1.tensors()
    {
        assert_eq!(info.data_offsets.0 * 8 % info.dtype.bitsize(), 0, "{name}");
    }
}

/// Each parameter, its value on a worker that is alone, and its stored tensors.
fn cases() -> Vec<(ParamSpec, Tensor, Tensors)> {
    let one = |name: &str, tensor: &Tensor| vec![(name.to_owned(), tensor.shallow_clone())];
    let fused = ParamSpec::stacked(Part::fused("model.both", 1, [6, 6]), &[4], Split::Rows);
    let apart = ["gate", "up"].map(|name| Part::whole(format!("model.*.{name}"), 6));
    let gate_up = (fused.clone().of_experts(3))
        .or(ParamSpec::stacked(apart, &[4], Split::Rows))
        .or(fused.transposed());
    let down = ParamSpec::matrix("down", [12, 4], Split::Columns).of_experts(3).or_named("*.down");
    let all = noise(&[3, 12, 4]);
    let each = |name: &str, tensor: Tensor| -> Tensors {
        (0..3).map(|expert| (name.replace('*', &expert.to_string()), tensor.get(expert))).collect()
    };
    let mut halves = each("inner.*.gate", all.narrow(1, 0, 6));
    halves.extend(each("inner.*.up", all.narrow(1, 6, 6)));

    // Two heads, each with 2 rows of queries and 4 of a gate, and the keys held between those.
    let ([query, gate], heads) = (Part::fused("q", 2, [4, 8]), noise(&[2, 6, 5]));
    let (keys, rows) = (noise(&[2, 5]), |start, len| heads.narrow(1, start, len).flatten(0, 1));
    let gated = ParamSpec::stacked([query, Part::whole("k", 2), gate], &[5], Split::Rows);
    let gated_value = Tensor::cat(&[&rows(0, 2), &keys, &rows(2, 4)], 0);
    let convolution = ParamSpec::stacked(Part::fused("c", 1, [2, 4]), &[1, 3], Split::Rows);
    let (filters, scalar) = (noise(&[6, 1, 3]), noise(&[]));
    vec![
        (gate_up.clone(), all.copy(), one("model.both", &all)),
        (gate_up.clone(), all.copy(), one("inner.both", &all.mt())),
        (gate_up, all.copy(), halves),
        (down.clone(), all.copy(), one("down", &all)),
        (down.clone().transposed(), all.copy(), each("*.down", all.mt())),
        (down, all.copy(), each("*.down", all.copy())),
        (gated, gated_value, vec![("q".into(), heads.flatten(0, 1)), ("k".into(), keys)]),
        (convolution, filters.copy(), one("c", &filters)),
        (ParamSpec::tensor("s", &[], Split::Replicated), scalar.view([1]), one("s", &scalar)),
    ]
}

/// What the worker `rank` of two holds of the `whole` parameter.
fn half(spec: &ParamSpec, whole: &Tensor, rank: usize) -> Tensor {
    let rows = i64::from(spec.experts.is_some());
    match spec.split {
        Split::Rows => {
            let sizes = Vec::from_iter(spec.parts.iter().map(|part| part.rows as i64));
            let parts = whole.split_with_sizes(sizes, rows).into_iter();
            Tensor::cat(&Vec::from_iter(parts.map(|part| part.chunk(2, rows).remove(rank))), rows)
        }
        Split::Columns => whole.chunk(2, -1).remove(rank),
        _ => whole.copy(),
    }
}

#[test]
fn each_form_is_loaded_in_any_pieces_and_saved_as_it_came() {
    for (spec, whole, tensors) in cases() {
        let (directory, folder) = model(spec.clone().into(), &tensors);
        let mut alone = params(&folder, None, Rank::ALONE);
        load(&mut alone, None, Kind::Float);
        assert!(alone.modules[1][0].weight.value.equal(&whole), "{spec:?}");
        alone.save(&directory.path().join("saved"), Kind::Float, "").unwrap();
        assert_holds(&directory.path().join("saved/model.safetensors"), &tensors);

        let files = TensorFiles::of_model(&folder.path).unwrap();
        for (global, step) in [(0, 1), (1, 7), (1, 1000)] {
            let mut partition = alone.modules[1][0].weight.partition.clone();
            partition.rank = Rank { mesh: Mesh::new(1, 2), global };
            let own = ferl_tensor::zeros(partition.shape(), tch::kind::FLOAT_CPU);
            for span in pieces(0..partition.numel(), step) {
                let into = narrow(&own.view(-1), 0, &span);
                partition.fill(span, &into, |values| files.read(values)).unwrap();
            }
            assert!(own.equal(&half(&spec, &whole, global)), "{spec:?}");
        }
    }
}

#[test]
fn an_adapter_follows_the_rows_of_its_tensor_and_is_merged_into_them() {
    for (spec, whole, tensors) in cases().into_iter().filter(|(spec, ..)| spec.columns.len() == 1) {
        let (experts, inputs) = (spec.experts.unwrap_or(1) as i64, spec.width() as i64);
        let (a, b) = (noise(&[experts, 2, inputs]), noise(&[12, 2, experts]));
        let factors = [("A", a.flatten(0, 1)), ("B", b.flatten(1, 2))]
            .map(|(factor, tensor)| (format!("base_model.model.m.lora_{factor}.weight"), tensor));
        let target = LoraTarget { rank: 2, alpha: 6.0, module: "m".into() };
        let lora = Lora { rank: 2, alpha: 6.0, targets: [(spec.name().into(), target)].into() };
        let module = ModuleSpec { takes_lora: true, ..spec.clone().into() };
        let (directory, folder) = model(module, &tensors);
        let file = |folder: &Path| folder.join("adapter_model.safetensors");
        Tensor::write_safetensors(&factors, file(directory.path())).unwrap();

        let (mut params, saved) =
            (params(&folder, Some(&lora), Rank::ALONE), folder.path.join("s"));
        load(&mut params, Some(directory.path()), Kind::Float);
        params.save(&saved, Kind::Float, "").unwrap();
        assert_holds(&file(&saved), &factors.into());

        let mut change = b.permute([2, 0, 1]).matmul(&a) * 3.0;
        if spec.experts.is_none() {
            let rows = |start, len| change.view([2, 6, 5]).narrow(1, start, len).flatten(0, 1);
            change = Tensor::cat(&[rows(0, 2), noise(&[2, 5]) * 0.0, rows(2, 4)], 0);
        }
        params.merge_adapter();
        assert!(params.modules[1][0].weight.value.allclose(&(whole + change), 1e-5, 1e-6, false));
    }
}

#[test]
fn untrained_tensors_are_saved_unrounded_after_their_folder_is_gone() {
    for kind in [ParamKind::Buffer, ParamKind::Router] {
        let tensors: Tensors = vec![
            ("frozen".into(), noise(&[3])),
            ("tower.a".into(), (noise(&[3]) * 100.0).to_kind(Kind::Uint8)),
            ("tower.b".into(), noise(&[1, 5]).to_kind(Kind::BFloat16)),
            ("tower.c".into(), (noise(&[]) * 1e15).to_kind(Kind::Int64)),
        ];
        let frozen = ParamSpec::vector("frozen", 3, Split::Replicated).of_kind(kind);
        let (directory, folder) = model(frozen.into(), &tensors);
        let mut params = params(&folder, None, Rank::ALONE);
        params.freezes_routers = true;
        load(&mut params, None, Kind::BFloat16);
        let held = &params.modules[1][0].weight;
        assert!(!held.is_trained);
        assert_eq!(held.value.kind() == Kind::Float, kind == ParamKind::Buffer);

        assert_eq!(params.carried_bytes().unwrap(), 12 + 3 + 10 + 8);
        params.detach_from_files().unwrap();
        std::fs::write(folder.path.join("model.safetensors"), "").unwrap();
        for kind in [Kind::Float, Kind::BFloat16] {
            params.save(&directory.path().join("saved"), kind, "").unwrap();
            assert_holds(&directory.path().join("saved/model.safetensors"), &tensors);
        }
    }
}

#[test]
fn any_quantised_pair_is_refused_or_reads_alike_in_any_pieces() {
    let (directory, stream, mut accepted) = (TempDir::new().unwrap(), random(1), [0; 2]);
    let path = directory.path().join("bytes");
    // No byte is a NaN, as a value or as a scale.
    std::fs::write(&path, Vec::from_iter((0..1 << 16).map(|index| (index % 61) as u8))).unwrap();
    let file = std::rc::Rc::new(std::fs::File::open(&path).unwrap());
    let mut draws = (0..).map(|index| stream.uniform(index));
    let mut below = |bound: usize| (draws.next().unwrap() * bound as f64) as usize;
    for _ in 0..20_000 {
        let is_fp8 = below(2) == 0;
        let scales = Vec::from_iter((0..below(4)).map(|_| below(3)));
        let values = match is_fp8 {
            true => scales.iter().map(|len| (len * 2).saturating_sub(below(3))).collect(),
            false => [&scales[..], &[15 + below(2)]].concat(),
        };
        let (names, settings) = match is_fp8 {
            true => {
                (["w", "w_scale_inv"], json!({"quant_method": "fp8", "weight_block_size": [2, 2]}))
            }
            false => (["w_blocks", "w_scales"], json!({"quant_method": "mxfp4"})),
        };
        let raw = names.into_iter().zip([values, scales]).map(|(name, shape)| {
            let dtype = [Dtype::U8, Dtype::F8_E4M3, Dtype::F32][below(3)];
            let (path, file) = (path.clone(), file.clone());
            (name.to_owned(), RawTensor { path, file, start: 0, dtype, shape })
        });
        let mut config = [("quantization_config".to_owned(), settings)].into_iter().collect();
        let quantisation = Quantisation::take(&path, &mut config).unwrap();
        let Ok(tensors) = StoredTensor::pair(raw.collect(), quantisation) else { continue };
        let (tensor, len) = (&tensors["w"], tensors["w"].shape().iter().product());
        let pieces = pieces(0..len, 1 + below(40));
        let pieces = Vec::from_iter(pieces.map(|piece| tensor.read(piece).unwrap()));
        assert!(len == 0 || Tensor::cat(&pieces, 0).equal(&tensor.read(0..len).unwrap()));
        accepted[usize::from(is_fp8)] += 1;
    }
    assert!(accepted.iter().all(|&count| count > 20), "{accepted:?}");
}
