//! The parameter store, in which a backbone finds its tensors by `ModuleId`.

mod gathering;

use std::ops::{Index, Range};

use ferl_protocol::{FILE_BYTES, Frozen, Lora, ModelFolder, ModelSpec, ModuleId, Output};
use tch::{Device, Kind};

use self::gathering::Gathering;
use crate::bucket::Bucket;
use crate::carried::Carried;
use crate::flat::Flat;
use crate::param::{Module, Param};
use crate::process_groups::ProcessGroups;

/// One worker's partition of a model's parameters. It holds no memory until it is loaded.
pub struct Params {
    pub folder: ModelFolder,
    pub output: Output,
    pub process_groups: ProcessGroups,
    pub(crate) lora: Option<Lora>,
    /// Whether [`Self::load`] leaves the routers of a trained model frozen.
    pub freezes_routers: bool,
    /// The same for the vision tower.
    pub freezes_tower: bool,
    /// See [`ferl_protocol::Load::file_bytes`].
    pub file_bytes: u64,
    /// Empty except on [the first writer](Self::is_first_writer).
    pub(crate) carried: Carried,
    /// Each bucket's modules, in the order of the spec.
    pub(crate) modules: Vec<Vec<Module>>,
    /// For each bucket of the spec, the vectors of its trained parameters.
    pub(crate) buckets: Vec<Vec<Bucket>>,
    /// The same for its frozen parameters, if they are sharded.
    pub(crate) frozen_flats: Vec<Vec<Flat>>,
    gathering: Gathering,
    /// The layers whose gradients the present backward pass has begun to reduce.
    pub(crate) reduced_layers: usize,
    /// The layer whose gradients may be added to now.
    pub(crate) open_layer: Option<usize>,
    /// Whether a backward pass of this update went through the tower: here, or once the gradients
    /// are finished, on any replica.
    pub(crate) tower_has_gradient: bool,
}

impl Index<ModuleId> for Params {
    type Output = Module;

    /// In a pass over sharded weights, this gathers the module's layer and frees the one before.
    fn index(&self, id: ModuleId) -> &Module {
        self.gather_layer(id.bucket);
        &self.modules[id.bucket][id.index]
    }
}

impl Params {
    /// The spec must [take](ModelSpec::check_mesh) the mesh of `process_groups`.
    pub fn new(
        folder: &ModelFolder,
        output: Output,
        lora: Option<&Lora>,
        process_groups: ProcessGroups,
    ) -> Self {
        let buckets = folder.spec.modules_with_head(output).into_iter();
        let count = buckets.len();
        let module = |spec| Module::new(spec, lora, process_groups.rank);
        Self {
            modules: buckets.map(|specs| specs.into_iter().map(module).collect()).collect(),
            folder: folder.clone(),
            output,
            process_groups,
            lora: lora.cloned(),
            freezes_routers: false,
            freezes_tower: false,
            file_bytes: FILE_BYTES,
            carried: Carried::default(),
            buckets: (0..count).map(|_| Vec::new()).collect(),
            frozen_flats: (0..count).map(|_| Vec::new()).collect(),
            gathering: Gathering::default(),
            reduced_layers: 0,
            open_layer: None,
            tower_has_gradient: false,
        }
    }

    pub fn spec(&self) -> &ModelSpec {
        &self.folder.spec
    }

    pub fn has_adapter(&self) -> bool {
        self.lora.is_some()
    }

    pub(crate) fn frozen(&self) -> Frozen {
        Frozen {
            base: self.has_adapter(),
            routers: self.freezes_routers,
            tower: self.freezes_tower,
        }
    }

    /// Whether any parameter of a loaded model's tower is trained, be it only an adapter.
    pub fn trains_tower(&self) -> bool {
        self.trained_tower_buckets() > 0
    }

    /// How many of [`Self::buckets`], at their end, are the tower's.
    pub fn trained_tower_buckets(&self) -> usize {
        self.buckets[self.spec().tower_buckets()].iter().flatten().count()
    }

    /// The tower's modules, with their adapters.
    pub fn tower_modules(&self) -> impl Iterator<Item = &Module> {
        self.modules[self.spec().tower_buckets()].iter().flatten()
    }

    /// The index of the backbone's last bucket, which has the head.
    pub(crate) fn head_bucket(&self) -> usize {
        self.spec().layers() + 1
    }

    pub(crate) fn is_layer(&self, bucket: usize) -> bool {
        (1..self.head_bucket()).contains(&bucket)
    }

    /// The compute dtype and the device of a loaded model.
    pub fn options(&self) -> (Kind, Device) {
        let embedding = &self.modules[0][0].weight.value;
        (embedding.kind(), embedding.device())
    }

    /// The head's module, which is the embedding if the two are tied.
    pub fn head(&self) -> &Module {
        if self.output == Output::Tokens && self.spec().tied_embeddings {
            return &self.modules[0][0];
        }
        let last = self.head_bucket();
        &self.modules[last][self.spec().buckets[last].modules.len()]
    }

    /// The learned scale of each logit that this worker computes, if the head has them.
    pub fn token_scales(&self) -> Option<&Param> {
        let has_them = self.output == Output::Tokens && self.spec().head.token_scales.is_some();
        Some(&self.modules[self.head_bucket()].last()?.weight).filter(|_| has_them)
    }

    /// The head's outputs that this worker computes.
    pub fn local_outputs(&self) -> Range<usize> {
        self.head().weight.spec().local_rows(self.process_groups.rank).next().expect("one part")
    }

    /// What the optimiser updates. A frozen model has none.
    pub fn buckets(&mut self) -> impl Iterator<Item = &mut Bucket> {
        self.buckets.iter_mut().flatten()
    }

    /// [`Self::buckets`], to read.
    pub(crate) fn trained(&self) -> impl Iterator<Item = &Bucket> + Clone {
        self.buckets.iter().flatten()
    }

    pub(crate) fn params_of(&self, index: usize) -> impl Iterator<Item = &Param> {
        self.modules[index].iter().flat_map(Module::iter)
    }

    pub(crate) fn all(&mut self) -> impl Iterator<Item = &mut Param> {
        self.modules.iter_mut().flatten().flat_map(Module::params)
    }

    pub(crate) fn in_bucket(&mut self, index: usize) -> impl Iterator<Item = &mut Param> {
        self.modules[index].iter_mut().flat_map(Module::params)
    }

    /// Folds the LoRA adapter into the weights.
    pub fn merge_adapter(&mut self) {
        self.modules.iter_mut().flatten().for_each(Module::merge_adapters);
        self.lora = None;
    }
}
