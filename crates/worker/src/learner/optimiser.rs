use std::fs;
use std::iter::{repeat, repeat_n};
use std::path::Path;

use ferl_base::{Error, IoContext, Result};
use ferl_kernels::{AdamwStep, adamw};
use ferl_model::Model;
use ferl_protocol::{Digests, Update};
use serde::{Deserialize, Serialize};
use tch::{Device, Kind, Tensor};

use crate::offload::Offloaded;

const MOMENTS_FILE: &str = "optimizer.safetensors";
const STATE_FILE: &str = "optimizer.json";
/// torch's names for the two moments, which follow each of Hugging Face's names in the file.
const MOMENT_SUFFIXES: [&str; 2] = [".exp_avg", ".exp_avg_sq"];

/// AdamW's state for this worker's shard of each of a model's buckets.
pub struct Adamw {
    pub moments: Vec<[Tensor; 2]>,
    state: State,
}

#[derive(Default, Serialize, Deserialize)]
struct State {
    steps: u64,
    /// Those in which the vision tower had a gradient. As in torch, the others leave it alone.
    #[serde(default, skip_serializing_if = "is_zero")]
    tower_steps: u64,
}

fn is_zero(count: &u64) -> bool {
    *count == 0
}

impl Adamw {
    /// Starts the moments at zero. If they `will_be_parked`, each is a view of a single zero, and
    /// takes no memory until then.
    pub fn new(model: &mut Model, will_be_parked: bool) -> Self {
        let zeros = |master: &Tensor| match will_be_parked {
            true => {
                ferl_tensor::zeros([1], (Kind::Float, Device::Cpu)).expand(master.size(), false)
            }
            false => ferl_tensor::untouched_zeros(master.numel(), (Kind::Float, master.device())),
        };
        let moments = model.params.buckets().map(|bucket| [(); 2].map(|()| zeros(&bucket.master)));
        Self { moments: moments.collect(), state: State::default() }
    }

    /// The bytes of the master weights, gradients and moments that this worker holds in an update.
    pub fn bytes(&self) -> u64 {
        self.moments.iter().map(|[mean, _]| 4 * 4 * mean.numel() as u64).sum()
    }

    /// Clips the gradients, whose norm is `norm`, takes a step and clears them. If `norm` is not
    /// finite, it only clears them.
    pub fn step(
        &mut self,
        model: &mut Model,
        offloaded: &mut Offloaded,
        update: &Update,
        norm: f64,
    ) {
        if !norm.is_finite() {
            return model.params.discard_gradients();
        }
        let steps_tower = model.params.tower_has_gradient();
        self.state.steps += 1;
        self.state.tower_steps += u64::from(steps_tower);
        let settings = update.optimiser;
        let step = AdamwStep {
            learning_rate: settings.learning_rate,
            betas: settings.betas,
            eps: 1e-8,
            weight_decay: settings.weight_decay,
            number: self.state.steps,
            gradient_scale: (settings.max_gradient_norm / (norm + 1e-6)).min(1.0),
        };
        let tower_step = AdamwStep { number: self.state.tower_steps, ..step };
        let steps = repeat_n(&step, self.backbone_buckets(model));
        let steps = steps.chain(repeat(&tower_step).take_while(|_| steps_tower));
        let buckets = model.params.buckets().zip(&mut self.moments).zip(steps);
        offloaded.step_each(buckets, update.is_last, |((bucket, moments), step)| {
            adamw(&mut bucket.master, &mut bucket.gradient, moments, step);
            bucket.refresh();
        });
    }

    fn backbone_buckets(&self, model: &Model) -> usize {
        self.moments.len() - model.params.trained_tower_buckets()
    }

    /// How many buckets' moments a checkpoint has. The tower's are zero until its first step.
    fn saved_buckets(&self, model: &Model) -> usize {
        if self.state.tower_steps > 0 { self.moments.len() } else { self.backbone_buckets(model) }
    }

    pub fn save(&self, model: &Model, folder: &Path) -> Result<Digests> {
        let moments = &self.moments[..self.saved_buckets(model)];
        let digests =
            model.params.save_state(&folder.join(MOMENTS_FILE), MOMENT_SUFFIXES, moments)?;
        if model.params.is_first_writer() {
            let path = folder.join(STATE_FILE);
            fs::write(&path, serde_json::json!(self.state).to_string())
                .at(&path, "write the optimiser's state")?;
        }
        Ok(digests)
    }

    pub fn restore(&mut self, model: &Model, folder: &Path) -> Result<()> {
        let path = folder.join(STATE_FILE);
        let state = fs::read(&path).at(&path, "read the optimiser's state")?;
        self.state = serde_json::from_slice(&state).map_err(|error| {
            Error::new(path.display(), error.to_string(), "resume from an earlier checkpoint")
        })?;
        if !model.params.trains_tower() {
            self.state.tower_steps = 0;
        }
        let saved = self.saved_buckets(model);
        let moments = &mut self.moments[..saved];
        model.params.load_state(&folder.join(MOMENTS_FILE), MOMENT_SUFFIXES, moments)
    }
}
