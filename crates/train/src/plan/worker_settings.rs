//! What the settings of RL and of SFT both say about workers.

use ferl_config::{Deadlines, RayInitSettings, Settings, SftSettings};

use super::HardwareHints;
use super::sides::{Separate, Sides};
use super::sizes::Sizes;

/// Larger buckets take more memory, and on CPUs are slower too.
const USUAL_BUCKET_MEGABYTES: usize = 64;

#[derive(Clone)]
pub(crate) struct WorkerSettings {
    pub sides: Sides,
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
            tensor: engine.tensor_model_parallel_size,
            tensor_key: concat!(stringify!($engine), ".tensor_model_parallel_size"),
        };
        WorkerSettings {
            sides: Sides { shared, separate: None },
            hints: HardwareHints {
                dtype: engine.dtype,
                threads: trainer.num_threads,
                sizes_as_given: trainer.sizes_as_given,
                bucket_bytes: 0,
            },
            max_restarts: trainer.max_restarts,
            deadlines: trainer.deadlines.clone(),
            ray: $settings.ray_kwargs.ray_init.clone(),
        }
    }};
}

impl From<&SftSettings> for WorkerSettings {
    fn from(settings: &SftSettings) -> Self {
        worker_settings!(settings, engine)
    }
}

impl From<&Settings> for WorkerSettings {
    fn from(settings: &Settings) -> Self {
        let mut workers = worker_settings!(settings, rollout);
        let Settings { actor, rollout, trainer, .. } = settings;
        if settings.asynchrony().is_separate && !trainer.val_only {
            let shared = workers.sides.shared;
            workers.sides.separate = Some(Separate {
                learners: Sizes {
                    tensor: actor.tensor_model_parallel_size,
                    tensor_key: "actor.tensor_model_parallel_size",
                    ..shared
                },
                samplers: Sizes {
                    nodes: rollout.nnodes,
                    gpus_per_node: rollout.n_gpus_per_node,
                    workers_per_node: rollout.n_workers_per_node,
                    ..shared
                },
            });
            let megabytes = rollout.checkpoint_engine.update_weights_bucket_megabytes;
            workers.hints.bucket_bytes =
                (megabytes.unwrap_or(USUAL_BUCKET_MEGABYTES) as u64).saturating_mul(1 << 20);
        }
        workers
    }
}
