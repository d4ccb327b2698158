//! A model that a worker has loaded, with its optimiser, and its folder in a checkpoint.

use std::path::{Path, PathBuf};

use ferl_base::{Error, Purpose, Result, Stream};
use ferl_kernels::cuda::Gpu;
use ferl_model::{Adapter, Families, Model, tower_of};
use ferl_params::{Params, ProcessGroups, TensorOptions, Transfer};
use ferl_protocol::{
    BucketLimit, Load, ModelFolder, Offload, Output, Parking, PassLimits, Precision, Rank, Role,
    RouteTree, Saved, Score, Scores, Side, Update, Updated,
};
use tch::{Device, Kind};

use crate::learner::{Adamw, Learner};
use crate::logits::Logits;
use crate::machine;
use crate::offload::Offloaded;
use crate::visual::Encoder;

pub struct LoadedModel {
    pub model: Model,
    /// `None` for a frozen model.
    optimiser: Option<Adamw>,
    limits: PassLimits,
    pub offloaded: Offloaded,
    pub encoder: Encoder,
    base_model: String,
}

/// Where the weights are in one role's folder of a checkpoint.
pub fn weights_folder(role_folder: &Path, has_adapter: bool) -> PathBuf {
    role_folder.join(if has_adapter { "lora_adapter" } else { "huggingface" })
}

impl LoadedModel {
    /// The model may share frozen weights with its `peer`, and the features of an equal tower.
    pub fn load(
        mut load: Load,
        families: Families,
        process_groups: ProcessGroups,
        options: TensorOptions,
        peer: Option<&mut Self>,
        encoder: &Encoder,
    ) -> Result<Self> {
        match load.resume.as_ref().map(|folder| weights_folder(folder, load.lora.is_some())) {
            Some(adapter) if load.lora.is_some() => load.adapter = Some(adapter),
            Some(weights) => load.folder.path = weights,
            None => {}
        }
        let mut params = Params::new(&load.folder, load.output, load.lora.as_ref(), process_groups);
        (params.freezes_routers, params.freezes_tower) = (load.freeze_routers, load.freeze_tower);
        params.file_bytes = load.file_bytes;
        let (backbone, tower) = (families.backbone(&load.folder)?, tower_of(&load.folder)?);
        let mut model = Model { params, backbone, tower };
        if let (Some(peer), Some(_)) = (&peer, load.shares_with) {
            model.params.share_frozen(&peer.model.params);
        }
        let gpu = Gpu::current(options.device);
        if let Some(gpu) = &gpu {
            model.heads().into_iter().try_for_each(|heads| gpu.verify(options.kind, heads))?;
        }
        let offload = if gpu.is_some() { offload_on_gpu(&load) } else { Offload::NONE };
        model.params.load(load.adapter.as_deref(), options, load.trained, load.random)?;
        if load.resume.is_some() && load.lora.is_none() {
            // The run may prune that checkpoint.
            model.params.detach_from_files()?;
        }
        let twin = peer.filter(|peer| have_one_frozen_tower(&model.params, &peer.model.params));
        let encoder = encoder.for_model(&model, load.role, twin.map(|twin| &twin.encoder));
        let mut optimiser =
            load.trained.then(|| Adamw::new(&mut model, offload.moments != Parking::Never));
        let moments = optimiser.as_ref().map_or(&[][..], |optimiser| &optimiser.moments);
        let offloaded = Offloaded::new(offload, &mut model, moments);
        if let (Some(optimiser), Some(folder)) = (&mut optimiser, &load.resume) {
            optimiser.restore(&model, folder)?;
        }
        let Load { limits, base_model, .. } = load;
        Ok(Self { model, optimiser, limits, offloaded, encoder, base_model })
    }

    pub fn score(
        &mut self,
        logits: &mut Logits,
        request: &Score,
        routes: Option<&mut RouteTree>,
        meanwhile: &mut dyn FnMut(),
    ) -> Result<Vec<Scores>> {
        let Self { model, limits, offloaded, encoder, .. } = self;
        let scores =
            Learner { model, offloaded, encoder, logits, limits, meanwhile }.score(request, routes);
        model.params.free_gathered();
        scores
    }

    pub fn update(
        &mut self,
        logits: &mut Logits,
        update: &Update,
        meanwhile: &mut dyn FnMut(),
    ) -> Result<Updated> {
        let Self { model, optimiser, limits, offloaded, encoder, .. } = self;
        let optimiser = optimiser
            .as_mut()
            .ok_or_else(|| Error::internal("worker", "a frozen model cannot be updated"))?;
        let (tally, gradient_norm) =
            Learner { model, offloaded, encoder, logits, limits, meanwhile }.accumulate(update)?;
        optimiser.step(model, offloaded, update, gradient_norm);
        if model.params.trains_tower() {
            encoder.invalidate();
        }
        // A CPU would have to page the gradients in again.
        if Gpu::current(model.options().1).is_some() {
            model.params.free_gradients();
        }
        if update.is_last {
            offloaded.start_downloads();
        }
        let (optimiser_bytes, peak_bytes) = (optimiser.bytes(), machine::peak_memory());
        Ok(Updated { tally, gradient_norm, optimiser_bytes, peak_bytes })
    }

    /// Copies the parameters that `source` trains. Those that are offloaded go straight to pinned
    /// host memory.
    pub fn copy_trained(&mut self, source: &mut Self) {
        self.offloaded.park(Parking::WhileSampling);
        source.offloaded.before_reading();
        self.model.params.copy_trained(&source.model.params);
        if source.model.params.trains_tower() {
            self.encoder.invalidate();
        }
    }

    /// The actor's weights are never parked, so they can be read and written as they are.
    pub fn prepare_transfer(&mut self, side: Side, bucket: BucketLimit) -> Transfer {
        if matches!(side, Side::Samplers { .. }) && self.model.params.has_trainable_tower() {
            self.encoder.invalidate();
        }
        Transfer::new(&self.model.params, side, bucket, machine::kind(bucket.precision))
    }

    pub fn save(&mut self, folder: &Path) -> Result<Saved> {
        self.offloaded.before_reading();
        let weights = weights_folder(folder, self.model.params.has_adapter());
        // Both are tried before an error is returned, since the other workers go on to the
        // optimiser's collectives.
        let model = self.model.params.save(&weights, Kind::Float, &self.base_model);
        let moments = self.optimiser.as_ref().map(|optimiser| optimiser.save(&self.model, folder));
        let mut digests = model?;
        digests.extend(moments.transpose()?.unwrap_or_default());
        Ok(Saved { weights, digests })
    }
}

/// Whether two towers give the same features, now and after any update.
fn have_one_frozen_tower(a: &Params, b: &Params) -> bool {
    let is_fixed = |params: &Params| {
        !params.trains_tower() && params.tower_modules().all(|it| it.adapters.is_empty())
    };
    let values = |params: &Params| {
        let all = params.tower_modules().flat_map(|it| [&it.weight].into_iter().chain(&it.bias));
        Vec::from_iter(all.map(|param| param.value.shallow_clone()))
    };
    a.spec().tower == b.spec().tower && is_fixed(a) && is_fixed(b) && values(a) == values(b)
}

/// What to offload of a model. The actor's weights, and any that are shared with it, stay on the
/// GPU, because the sampler's CUDA graphs hold their addresses.
fn offload_on_gpu(load: &Load) -> Offload {
    let stays = load.role == Role::Actor || load.shares_with.is_some();
    Offload { weights: if stays { Parking::Never } else { load.offload.weights }, ..load.offload }
}

/// Writes a plain Hugging Face model, with `adapter` merged into it in f32.
pub fn export(
    folder: &ModelFolder,
    output: Output,
    adapter: Option<&Adapter>,
    precision: Precision,
    to: &Path,
) -> Result<()> {
    let lora = adapter.map(|adapter| adapter.lora(&folder.spec)).transpose()?;
    let mut params =
        Params::new(folder, output, lora.as_ref(), ProcessGroups::unconnected(Rank::ALONE));
    let adapter = adapter.map(|adapter| adapter.path.as_path());
    params.check_files(adapter)?;
    let kind = machine::kind(precision);
    let options = TensorOptions {
        device: Device::Cpu,
        kind: if adapter.is_some() { Kind::Float } else { kind },
    };
    params.load(adapter, options, false, Stream::new(0, Purpose::Initialisation))?;
    params.merge_adapter();
    params.save(to, kind, "").map(drop)
}
