//! An offloaded tensor, which lives in pinned host memory and is copied to the GPU for each use.

use std::rc::Rc;

use ferl_kernels::cuda::{Gpu, Lane, Pinned, Transfer};
use ferl_params::Storage;
use ferl_protocol::Parking;
use tch::Device;

/// A tensor goes through the [`State`]s in order. Each method does nothing if it is already past
/// that state, so one stay on the GPU costs one upload, and one download if the values changed.
pub struct Parkable {
    pub parking: Parking,
    state: State,
    storage: Storage,
    pinned: Pinned,
    gpu: Rc<Gpu>,
    device: Device,
}

/// Dropping a transfer makes later kernels wait for it.
enum State {
    /// The storage is the pinned memory, which the host may read and write.
    Parked,
    /// The storage is on the GPU, and its values are not set.
    Allocated,
    Uploading {
        _transfer: Transfer,
    },
    Unchanged,
    Changed,
    Downloading {
        _transfer: Transfer,
    },
}

impl Parkable {
    /// Parks `storage`, wherever it is now.
    pub fn new(mut storage: Storage, parking: Parking, gpu: Rc<Gpu>, device: Device) -> Self {
        let tensor = storage.tensor();
        let pinned = gpu.pinned(tensor.numel(), tensor.kind());
        pinned.tensor().view(&tensor.size()[..]).copy_(tensor);
        storage.replace(pinned.tensor());
        Self { parking, state: State::Parked, storage, pinned, gpu, device }
    }

    /// Allocates the tensor on the GPU without uploading it, so that micro-batches are sized to
    /// what is left.
    pub fn allocate(&mut self) {
        if let State::Parked = self.state {
            let tensor = self.storage.tensor();
            let vector = ferl_tensor::empty([tensor.numel() as i64], (tensor.kind(), self.device));
            self.storage.replace(&vector);
            self.state = State::Allocated;
        }
    }

    pub fn start_upload(&mut self, lane: Lane) {
        if let State::Allocated = self.state {
            let _transfer = self.gpu.upload(self.storage.tensor(), &self.pinned, lane);
            self.state = State::Uploading { _transfer };
        }
    }

    /// Lets later kernels read a tensor that has been allocated. The host does not wait.
    pub fn before_reading(&mut self) {
        self.start_upload(Lane::Compute);
        if let State::Uploading { .. } = self.state {
            self.state = State::Unchanged;
        }
    }

    /// Lets later kernels read and write the tensor. The host does not wait.
    pub fn before_writing(&mut self) {
        self.allocate();
        self.before_reading();
        self.state = State::Changed;
    }

    pub fn start_download(&mut self) {
        if let State::Changed = self.state {
            let _transfer =
                self.gpu.download(&self.pinned, self.storage.tensor(), Lane::Background);
            self.state = State::Downloading { _transfer };
        }
    }

    /// Frees the GPU's memory. The host waits for any copy that is under way.
    pub fn park(&mut self) {
        self.start_download();
        if !matches!(self.state, State::Parked) {
            let on_host = self.pinned.tensor();
            self.state = State::Parked;
            self.storage.replace(on_host);
        }
    }
}
