//! Puts stored tensors together from the parts of parameters.

use std::collections::HashMap;

use tch::{Device, Kind, Tensor};

use crate::placement::Placement;

/// A stored tensor is complete when its last part arrives, and is held only until then.
pub(crate) struct Assembler {
    kind: Kind,
    /// The number of parts that each tensor still lacks.
    missing: HashMap<String, usize>,
    begun: HashMap<String, Tensor>,
}

impl Assembler {
    /// For `parts`, which will arrive in this order. Also returns the name and the shape of each
    /// tensor, in the order in which they will be complete.
    pub fn new<'a>(
        parts: impl Iterator<Item = (String, Placement<'a>)>,
        kind: Kind,
    ) -> (Self, Vec<(String, Vec<usize>)>) {
        let (mut missing, mut order) = (HashMap::new(), Vec::new());
        for (name, place) in Vec::from_iter(parts).into_iter().rev() {
            let count = missing.entry(name.clone()).or_insert(0);
            order.extend((*count == 0).then_some((name, place.shape)));
            *count += 1;
        }
        order.reverse();
        (Self { kind, missing, begun: HashMap::new() }, order)
    }

    /// The values of the tensor `name`, row by row, if `part` [E, rows, C] completes it.
    pub fn add(&mut self, name: String, place: &Placement, part: Tensor) -> Option<Tensor> {
        let missing = self.missing.get_mut(&name).expect("an announced part");
        *missing -= 1;
        if place.is_whole_tensor() {
            return (*missing == 0).then_some(part);
        }
        let len = place.shape.iter().product::<usize>() as i64;
        let values = (self.begun.remove(&name))
            .unwrap_or_else(|| ferl_tensor::zeros([len], (self.kind, Device::Cpu)));
        place.scatter(&values, &part.to_device(Device::Cpu).to_kind(self.kind));
        if *missing == 0 {
            return Some(values);
        }
        self.begun.insert(name, values);
        None
    }
}
