//! Moves a model's tensors to other memory, without their users having to know.

use tch::Tensor;

use crate::decoder::Model;
use crate::shape::narrow;

/// A tensor with all the lasting views of its memory.
pub struct Storage {
    /// Each with the index of its first value. The first is the whole tensor.
    views: Vec<(usize, Tensor)>,
}

impl Storage {
    pub fn of(tensor: &Tensor) -> Self {
        Self { views: vec![(0, tensor.shallow_clone())] }
    }

    pub(crate) fn add_view(&mut self, start: usize, view: &Tensor) {
        self.views.push((start, view.shallow_clone()));
    }

    pub fn tensor(&self) -> &Tensor {
        &self.views[0].1
    }

    /// Points the tensor and its views at `vector`, on any device, which frees their old memory.
    /// Like an assignment to `tensor.data` in Python, it copies no value and changes every handle.
    pub fn replace(&mut self, vector: &Tensor) {
        for (start, view) in &mut self.views {
            let values = narrow(vector, 0, &(*start..*start + view.numel()));
            view.set_data(&values.view(&view.size()[..]));
        }
    }
}

/// Some of a model's weights, in the compute dtype.
pub struct Weights {
    pub storage: Storage,
    /// The block that reads them. The embedding counts as the first's, and the head as the last's.
    pub layer: usize,
    pub is_trained: bool,
}

impl Model {
    /// All weights of a loaded model, in the order in which a forward pass reads them.
    pub fn weights(&mut self) -> Vec<Weights> {
        let (mut all, last) = (Vec::new(), self.architecture().layers - 1);
        for (index, stage) in self.stages().enumerate() {
            let (layer, mut trained) = (index.saturating_sub(1).min(last), Vec::new());
            for param in self.stage(stage) {
                if param.is_trained {
                    trained.push(param.value.shallow_clone());
                } else {
                    let storage = Storage::of(&param.value);
                    all.push(Weights { storage, layer, is_trained: false });
                }
            }
            let bucket = self.buckets.get(&stage).map(|bucket| bucket.storage(&trained));
            all.extend(bucket.map(|storage| Weights { storage, layer, is_trained: true }));
        }
        all
    }
}
