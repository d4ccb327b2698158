//! A model that a worker holds, and its folder in a checkpoint.

use std::path::{Path, PathBuf};

use ferl_base::{Purpose, Result, Stream};
use ferl_kernels::cuda::Gpu;
use ferl_model::{Adapter, Model, ModelFolder, Output, Peers, Placement};
use ferl_protocol::{Load, Offload, PassLimits, Precision, Saved};
use tch::{Device, Kind, Tensor};

use crate::learner::Adamw;
use crate::machine;

pub struct Held {
    pub model: Model,
    /// `None` for a frozen model.
    pub optimiser: Option<Adamw>,
    pub limits: PassLimits,
    base_model: String,
    /// For a frozen model whose weights stay on the host: the device that they visit.
    visits: Option<Device>,
}

/// Where the weights are in one role's folder of a checkpoint.
pub fn weights_folder(role_folder: &Path, has_adapter: bool) -> PathBuf {
    role_folder.join(if has_adapter { "lora_adapter" } else { "huggingface" })
}

pub fn copy_to(tensor: &Tensor, device: Device) -> Tensor {
    tensor.to_device_(device, tensor.kind(), false, true)
}

impl Held {
    pub fn load(
        mut load: Load,
        peers: Peers,
        placement: Placement,
        shared: Option<&mut Model>,
    ) -> Result<Self> {
        match load.resume.as_ref().map(|folder| weights_folder(folder, load.lora.is_some())) {
            Some(adapter) if load.lora.is_some() => load.adapter = Some(adapter),
            Some(weights) => load.folder.path = weights,
            None => {}
        }
        let mut model = load.model_among(peers);
        if let Some(shared) = shared {
            model.share_frozen(shared);
        }
        let gpu = Gpu::current(placement.device);
        gpu.iter().try_for_each(|gpu| gpu.verify(placement.kind, model.heads()))?;
        let offloads = load.offload != Offload::NONE && gpu.is_some();
        let visits =
            (offloads && !load.trained && load.shares_with.is_none()).then_some(placement.device);
        let home = if visits.is_some() {
            Placement { device: Device::Cpu, ..placement }
        } else {
            placement
        };
        model.load(load.adapter.as_deref(), home, load.trained, load.random)?;
        let mut optimiser = load.trained.then(|| Adamw::new(&mut model, offloads));
        if let (Some(optimiser), Some(folder)) = (&mut optimiser, &load.resume) {
            optimiser.restore(&model, folder)?;
        }
        Ok(Self { model, optimiser, limits: load.limits, base_model: load.base_model, visits })
    }

    /// Does `work` with the weights on the worker's device.
    pub fn on_device<T>(&mut self, work: impl FnOnce(&mut Self) -> T) -> T {
        let Some(device) = self.visits else { return work(self) };
        let swap = |value: &mut Tensor| std::mem::replace(value, copy_to(value, device));
        let at_home: Vec<Tensor> = self.model.frozen_values().map(swap).collect();
        let result = work(self);
        self.model.frozen_values().zip(at_home).for_each(|(value, at_home)| *value = at_home);
        result
    }

    /// The optimiser steps that the weights have taken.
    pub fn version(&self) -> u64 {
        self.optimiser.as_ref().map_or(0, Adamw::steps)
    }

    pub fn save(&mut self, folder: &Path) -> Result<Saved> {
        let weights = weights_folder(folder, self.model.has_adapter());
        // Both before any error, since the other workers go on to the second.
        let model = self.model.save(&weights, Kind::Float, &self.base_model);
        let moments = self.optimiser.as_ref().map(|optimiser| optimiser.save(&self.model, folder));
        let mut digests = model?;
        digests.extend(moments.transpose()?.unwrap_or_default());
        Ok(Saved { weights, digests })
    }
}

/// Writes a plain Hugging Face model, with `adapter` merged into it in f32.
pub fn export(
    folder: &ModelFolder,
    output: Output,
    adapter: Option<&Adapter>,
    precision: Precision,
    to: &Path,
) -> Result<()> {
    let mut model = Model::new(folder, output, adapter.map(|adapter| &adapter.lora));
    let adapter = adapter.map(|adapter| adapter.path.as_path());
    model.check_files(adapter)?;
    let kind = machine::kind(precision);
    let placement =
        Placement { device: Device::Cpu, kind: if adapter.is_some() { Kind::Float } else { kind } };
    model.load(adapter, placement, false, Stream::new(0, Purpose::Initialisation))?;
    model.merge_adapter();
    model.save(to, kind, "").map(drop)
}
