//! Moves a model's tensors to other memory, without their users having to know.

use tch::Tensor;

use crate::ranges::narrow;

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
