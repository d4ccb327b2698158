//! The pinned buffer through which one pass's inputs are uploaded and its tokens are downloaded.

use std::rc::Rc;

use ferl_kernels::cuda::{Gpu, Lane, Pinned};
use tch::{Kind, Tensor};

/// The buffer's first size, which is enough for the inputs of 1,024 rows.
const MIN_BYTES: usize = 1 << 17;

/// Both copies are on the compute stream, so the download's end is also that of the upload: once
/// the tokens are read, the buffer serves another pass without a wait.
pub struct Staging {
    gpu: Rc<Gpu>,
    pinned: Pinned,
    capacity: usize,
    downloaded_bytes: usize,
}

impl Staging {
    pub fn new(gpu: &Rc<Gpu>) -> Self {
        let pinned = gpu.pinned(MIN_BYTES, Kind::Uint8);
        Self { gpu: gpu.clone(), pinned, capacity: MIN_BYTES, downloaded_bytes: 0 }
    }

    /// Grows the buffer to hold a contiguous `vector`, and returns that vector viewed as bytes.
    fn fit(&mut self, vector: &Tensor) -> Tensor {
        let bytes = vector.view_dtype(Kind::Uint8);
        if bytes.numel() > self.capacity {
            self.capacity = bytes.numel().next_power_of_two();
            self.pinned = self.gpu.pinned(self.capacity, Kind::Uint8);
        }
        bytes
    }

    pub fn upload(&mut self, to: &Tensor, words: &[i64]) {
        assert_eq!(to.numel(), words.len());
        let to = self.fit(to);
        let places = self.pinned.as_slice::<u8>().as_chunks_mut().0;
        places.iter_mut().zip(words).for_each(|(place, word)| *place = word.to_ne_bytes());
        self.gpu.upload(&to, &self.pinned, Lane::Compute).before_compute();
    }

    /// Queues the copy of an f32 vector. Later work may overwrite it.
    pub fn download(&mut self, from: &Tensor) {
        let from = self.fit(from);
        self.downloaded_bytes = from.numel();
        self.gpu.download(&self.pinned, &from, Lane::Compute).before_compute();
    }

    /// The values of the last download. It waits for that copy, and not for any work that was
    /// queued after it.
    pub fn downloaded(&mut self) -> Vec<f32> {
        let bytes = &self.pinned.as_slice::<u8>()[..self.downloaded_bytes];
        bytes.as_chunks().0.iter().copied().map(f32::from_ne_bytes).collect()
    }
}
