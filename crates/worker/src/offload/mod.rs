//! Offloading: the tensors of one model that are *parked* in pinned host memory between uses, and
//! the uploads that bring them back to the GPU behind other work.
//!
//! Uploads may share a copy engine, whatever their streams. So a large one starts only after the
//! inputs of the work that is to hide it have been sent.

mod parkable;

use ferl_kernels::cuda::{Gpu, Lane};
use ferl_model::Model;
use ferl_params::{Storage, Weights};
use ferl_protocol::{Offload, Parking};
use tch::{Kind, Tensor};

use self::parkable::Parkable;

/// A model's offloaded tensors. Empty if the model stays where it is, as on a CPU.
#[derive(Default)]
pub struct Offloaded {
    weights: Vec<OffloadedWeights>,
    /// For each bucket, whichever of its master weights and two moments are parked.
    optimiser: Vec<Vec<Parkable>>,
}

struct OffloadedWeights {
    tensor: Parkable,
    layer: usize,
    is_trained: bool,
}

impl Offloaded {
    /// Parks all that `offload` names of a loaded model, and of the `moments` of its buckets.
    pub fn new(offload: Offload, model: &mut Model, moments: &[[Tensor; 2]]) -> Self {
        let (kind, device) = model.options();
        let Some(gpu) = Gpu::current(device) else { return Self::default() };
        let park = |storage, parking| {
            (parking != Parking::Never)
                .then(|| Parkable::new(storage, parking, gpu.clone(), device))
        };
        let masters = if kind == Kind::Float { Parking::Never } else { offload.masters };
        let optimiser = model.params.buckets().zip(moments).map(|(bucket, [mean, variance])| {
            [(&bucket.master, masters), (mean, offload.moments), (variance, offload.moments)]
                .into_iter()
                .filter_map(|(tensor, parking)| park(Storage::of(tensor), parking))
                .collect()
        });
        let optimiser = optimiser.collect();
        let weights = model.params.weights().into_iter().filter_map(|weights| {
            let Weights { storage, layer, is_trained } = weights;
            Some(OffloadedWeights { tensor: park(storage, offload.weights)?, layer, is_trained })
        });
        Self { weights: weights.collect(), optimiser }
    }

    fn weights(&mut self) -> impl Iterator<Item = &mut Parkable> {
        self.weights.iter_mut().map(|weights| &mut weights.tensor)
    }

    fn all(&mut self) -> impl Iterator<Item = &mut Parkable> {
        let weights = self.weights.iter_mut().map(|weights| &mut weights.tensor);
        weights.chain(self.optimiser.iter_mut().flatten())
    }

    /// The optimiser state that is on the GPU for a whole phase of updates.
    fn unstreamed(&mut self) -> impl Iterator<Item = &mut Parkable> {
        self.optimiser.iter_mut().flatten().filter(|tensor| tensor.parking != Parking::Streamed)
    }

    /// Parks the tensors that leave the GPU at least as readily as `least`.
    pub fn park(&mut self, least: Parking) {
        let mut leaving = Vec::from_iter(self.all().filter(|tensor| tensor.parking >= least));
        leaving.iter_mut().for_each(|tensor| tensor.start_download());
        leaving.into_iter().for_each(Parkable::park);
    }

    /// Starts to copy the changed tensors to the host, so that [`Self::park`] has less to wait for.
    pub fn start_downloads(&mut self) {
        self.all().for_each(Parkable::start_download);
    }

    pub fn allocate_weights(&mut self) {
        self.weights().for_each(Parkable::allocate);
    }

    /// Lets later kernels read the allocated weights up to block `layer`, while the rest are still
    /// uploading.
    pub fn before_layer(&mut self, layer: usize) {
        self.weights().for_each(|tensor| tensor.start_upload(Lane::Background));
        let needed = self.weights.iter_mut().take_while(|weights| weights.layer <= layer);
        needed.for_each(|weights| weights.tensor.before_reading());
    }

    /// Makes every tensor's values ready for later work, whether it is parked or on the GPU.
    pub fn before_reading(&mut self) {
        self.all().for_each(Parkable::before_reading);
    }

    /// Uploads the weights, and allocates the optimiser state on the GPU.
    pub fn before_update(&mut self) {
        self.allocate_weights();
        self.weights().for_each(Parkable::before_reading);
        self.unstreamed().for_each(Parkable::allocate);
    }

    pub fn start_optimiser_upload(&mut self) {
        self.unstreamed().for_each(|tensor| tensor.start_upload(Lane::Background));
    }

    /// Calls `step` for each of `buckets` when its state and weights may be written. A streamed
    /// bucket's download runs beside the next one's upload. After the phase's last step, if this
    /// `is_last`, every bucket's download starts at once, and [`Self::park`] waits for it.
    pub fn step_each<B>(
        &mut self,
        buckets: impl Iterator<Item = B>,
        is_last: bool,
        mut step: impl FnMut(B),
    ) {
        let trained = self.weights.iter_mut().filter(|weights| weights.is_trained);
        trained.for_each(|weights| weights.tensor.before_writing());
        let (mut states, mut leaving) = (self.optimiser.iter_mut(), Vec::new());
        for bucket in buckets {
            let mut state = Vec::from_iter(states.next().into_iter().flatten());
            state.iter_mut().for_each(|tensor| tensor.before_writing());
            step(bucket);
            state.retain(|tensor| is_last || tensor.parking == Parking::Streamed);
            state.iter_mut().for_each(|tensor| tensor.start_download());
            state.retain(|tensor| tensor.parking == Parking::Streamed);
            std::mem::replace(&mut leaving, state).into_iter().for_each(Parkable::park);
        }
        leaving.into_iter().for_each(Parkable::park);
    }
}
