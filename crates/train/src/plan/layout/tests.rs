use ferl_config::{Settings, Sources, resolve};
use ferl_model::Families;
use serde_json::json;

use super::*;
use crate::plan::WorkerSettings;

/// A model with 8 heads, 2 key-value heads and so many experts.
fn spec(experts: usize) -> ModelSpec {
    let mut config = json!({
        "model_type": "llama", "vocab_size": 256, "hidden_size": 64, "intermediate_size": 64,
        "num_hidden_layers": 1, "num_attention_heads": 8, "num_key_value_heads": 2,
    });
    if experts > 0 {
        config["model_type"] = "granitemoe".into();
        (config["num_local_experts"], config["num_experts_per_tok"]) = (experts.into(), 2.into());
    }
    let folder = tempfile::tempdir().unwrap();
    std::fs::write(folder.path().join("config.json"), config.to_string()).unwrap();
    Families::NATIVE.open(folder.path(), &Default::default()).unwrap().spec
}

/// For an actor and a reference on shared devices, four to a node.
fn allowed(nodes: usize, spec: &ModelSpec) -> Allowed<'_> {
    let shape = Shape { nodes, workers_per_node: 4, on_gpus: false };
    let models = vec![(Role::Actor, spec), (Role::Reference, spec)];
    Allowed { shape, models, learns: true, samples: true }
}

/// The learner's data, context, tensor, expert and shard sizes, the sampler's split, and the lines
/// on what was adapted.
fn given(allowed: &Allowed, keys: &str) -> ([usize; 5], usize, String) {
    let overrides = keys.split_whitespace().chain(["model.path=a", "data.train_files=b"]);
    let sources = Sources { overrides: overrides.map(Into::into).collect(), ..Sources::default() };
    let settings = resolve::<Settings>(&sources).unwrap().settings;
    let (layout, adapted) = WorkerSettings::from(&settings).layout.as_given(allowed);
    let Mesh { data, context, tensor, expert, shards } = layout.mesh;
    assert_eq!(layout.sampling.workers(), layout.mesh.workers());
    ([data, context, tensor, expert, shards], layout.sampling.tensor, adapted.join("\n"))
}

#[test]
fn verls_defaults_leave_the_layout_plain() {
    let keys = "actor.fsdp_config.fsdp_size=-1 ref.fsdp_config.fsdp_size=-1 \
                actor.ulysses_sequence_parallel_size=1 actor.megatron.pipeline_model_parallel_size=1";
    assert_eq!(given(&allowed(1, &spec(4)), keys), ([4, 1, 1, 1, 1], 1, String::new()));
}

#[test]
fn an_unset_tensor_split_follows_the_other_phases() {
    let spec = spec(0);
    let splits = |keys| {
        let ([_, _, learning, ..], sampling, adapted) = given(&allowed(1, &spec), keys);
        assert_eq!(adapted, "");
        (learning, sampling)
    };
    assert_eq!(splits("rollout.tensor_model_parallel_size=2"), (2, 2));
    assert_eq!(splits("actor.megatron.tensor_model_parallel_size=2"), (2, 2));
    assert_eq!(splits("ref.megatron.tensor_model_parallel_size=2"), (2, 2));
    assert_eq!(splits("critic.megatron.tensor_model_parallel_size=2"), (1, 1));
    let keys = "actor.tensor_model_parallel_size=1 rollout.tensor_model_parallel_size=2";
    assert_eq!(splits(keys), (1, 2));
}

#[test]
fn a_size_that_cannot_be_used_is_lowered_with_its_reason() {
    let spec = spec(0);
    for (keys, line) in [
        ("rollout.tensor_model_parallel_size=3", "it is 2, since it must divide the 4 workers"),
        ("actor.expert_model_parallel_size=2", "it is 1, since the model has no experts"),
        (
            "ref.tensor_model_parallel_size=4 actor.tensor_model_parallel_size=2",
            "it is 2, since all models share one layout",
        ),
        ("actor.pipeline_model_parallel_size=2", "ferl has no pipeline"),
    ] {
        let (adapted, key) = (given(&allowed(1, &spec), keys).2, keys.split(' ').next().unwrap());
        assert!(adapted.starts_with(&format!("{key}: {line}")), "{adapted}");
    }
}

#[test]
fn shards_cover_the_workers_that_divide_the_experts() {
    let spec = spec(4);
    let mesh = |keys: &str| {
        let keys = format!("actor.megatron.expert_model_parallel_size=2 {keys}");
        let ([.., expert, shards], _, adapted) = given(&allowed(3, &spec), &keys);
        (expert, shards, adapted.is_empty())
    };
    assert_eq!(mesh("actor.fsdp_config.fsdp_size=4"), (2, 4, true));
    assert_eq!(mesh("actor.fsdp_config.fsdp_size=3"), (2, 2, false));
    assert_eq!(mesh("actor.fsdp_config.fsdp_size=32"), (2, 12, false));
    assert_eq!(mesh("actor.megatron.pipeline_model_parallel_size=3"), (2, 6, false));
}

#[test]
fn every_mesh_that_is_tried_or_given_is_well_formed() {
    let spec = spec(6);
    for nodes in [1, 3, 16] {
        let allowed = allowed(nodes, &spec);
        let mut meshes = allowed.meshes();
        for sizes in [[2, 2, 3, 2], [3, 4, 2, 8], [1, 3, 4, 6], [4_000_000_000_u32; 4]] {
            let names = [
                "tensor_model_parallel",
                "ulysses_sequence_parallel",
                "expert_model_parallel",
                "fsdp_config.fsdp",
            ];
            let keys =
                names.iter().zip(sizes).map(|(name, size)| format!("actor.{name}_size={size} "));
            let ([data, context, tensor, expert, shards], ..) =
                given(&allowed, &String::from_iter(keys));
            meshes.push(Mesh { data, context, tensor, expert, shards });
        }
        for mesh in meshes {
            let Mesh { expert, shards, .. } = mesh;
            assert_eq!((mesh.workers(), spec.check_mesh(mesh)), (4 * nodes, Ok(())));
            assert!(mesh.peers().is_multiple_of(expert) && mesh.peers().is_multiple_of(shards));
            assert!(shards == 1 || shards.is_multiple_of(expert), "{mesh:?}");
        }
    }
}
