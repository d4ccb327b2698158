//! What the settings of RL and of SFT both say about workers.

use ferl_config::{Deadlines, RayInitSettings, Settings, SftSettings};
use ferl_protocol::Role;

use super::HardwareHints;
use super::layout::{LayoutHints, SizeHint};
use super::sides::{Separate, Sides};
use super::sizes::Sizes;

/// Larger buckets take more memory, and on CPUs are slower too.
const USUAL_BUCKET_MEGABYTES: usize = 64;

#[derive(Clone)]
pub(crate) struct WorkerSettings {
    pub sides: Sides,
    pub layout: LayoutHints,
    pub hints: HardwareHints,
    pub max_restarts: usize,
    pub deadlines: Deadlines,
    pub ray: RayInitSettings,
}

/// For workers that are all alike. The two commands have these keys in sections of different types.
/// `$engine` has the precision.
macro_rules! worker_settings {
    ($settings:ident, $engine:ident) => {{
        let (trainer, engine) = (&$settings.trainer, &$settings.$engine);
        let shared = Sizes {
            device: trainer.device,
            nodes: trainer.nnodes,
            gpus_per_node: trainer.n_gpus_per_node,
            workers_per_node: trainer.n_workers_per_node,
        };
        WorkerSettings {
            sides: Sides { shared, separate: None },
            layout: LayoutHints::default(),
            hints: HardwareHints {
                dtype: engine.dtype,
                threads: trainer.num_threads,
                sizes_as_given: trainer.sizes_as_given,
                bucket_bytes: (USUAL_BUCKET_MEGABYTES as u64) << 20,
            },
            max_restarts: trainer.max_restarts,
            deadlines: trainer.deadlines.clone(),
            ray: $settings.ray_kwargs.ray_init.clone(),
        }
    }};
}

/// Adds the sizes that one model's `$section` gives to the `$layout`'s hints. `$fsdp` is the key of
/// its sharding, and that key's value.
macro_rules! add_sizes {
    ($layout:expr, $role:expr, $name:literal, $section:expr, $fsdp:expr) => {{
        let (layout, section) = (&mut $layout, &$section);
        // These are 1 by default, so 1 is no hint.
        let [context, expert, pipeline] = [
            section.ulysses_sequence_parallel_size,
            section.expert_model_parallel_size,
            section.pipeline_model_parallel_size,
        ]
        .map(|size| size.filter(|&size| size > 1));
        let tensor = section.tensor_model_parallel_size;
        for (hints, (key, size)) in [
            (&mut layout.tensor, ("tensor_model_parallel_size", tensor)),
            (&mut layout.context, ("ulysses_sequence_parallel_size", context)),
            (&mut layout.expert, ("expert_model_parallel_size", expert)),
            (&mut layout.pipeline, ("pipeline_model_parallel_size", pipeline)),
            (&mut layout.shards, $fsdp),
        ] {
            let key = format!("{}.{key}", $name);
            hints.extend(size.map(|size| SizeHint { key, role: $role, size }));
        }
    }};
}

impl From<&SftSettings> for WorkerSettings {
    fn from(settings: &SftSettings) -> Self {
        let (mut workers, engine) = (worker_settings!(settings, engine), &settings.engine);
        add_sizes!(workers.layout, Role::Actor, "engine", engine, ("fsdp_size", engine.fsdp_size));
        workers
    }
}

impl From<&Settings> for WorkerSettings {
    fn from(settings: &Settings) -> Self {
        let mut workers = worker_settings!(settings, rollout);
        let Settings { actor, critic, r#ref: reference, rollout, trainer, .. } = settings;
        let (layout, fsdp) = (&mut workers.layout, "fsdp_config.fsdp_size");
        add_sizes!(*layout, Role::Actor, "actor", actor, (fsdp, actor.fsdp_config.fsdp_size));
        add_sizes!(
            *layout,
            Role::Critic,
            "critic",
            critic,
            ("fsdp.fsdp_size", critic.fsdp.fsdp_size)
        );
        add_sizes!(
            *layout,
            Role::Reference,
            "ref",
            reference,
            (fsdp, reference.fsdp_config.fsdp_size)
        );
        layout.sampling.extend(rollout.tensor_model_parallel_size.map(|size| SizeHint {
            key: "rollout.tensor_model_parallel_size".into(),
            role: Role::Actor,
            size,
        }));
        if settings.asynchrony().is_separate && !trainer.val_only {
            let shared = workers.sides.shared;
            workers.sides.separate = Some(Separate {
                learners: shared,
                samplers: Sizes {
                    nodes: rollout.nnodes,
                    gpus_per_node: rollout.n_gpus_per_node,
                    workers_per_node: rollout.n_workers_per_node,
                    ..shared
                },
            });
        }
        if let Some(megabytes) = rollout.checkpoint_engine.update_weights_bucket_megabytes {
            workers.hints.bucket_bytes = (megabytes as u64).saturating_mul(1 << 20);
        }
        workers
    }
}
