use std::rc::Rc;

use tch::{Device, Tensor};

use crate::routers::Routers;

/// The tokens of one pass, from any number of sequences.
#[derive(Debug, Default)]
pub struct Input {
    pub tokens: Vec<u32>,
    pub positions: Vec<u32>,
    /// The rows whose final hidden state is wanted. A row may be named more than once.
    pub outputs: Vec<u32>,
}

/// An [`Input`] on a model's device, as vectors of i64.
pub struct DeviceInput {
    pub tokens: Tensor,
    /// What RoPE turns by: [T], or under M-RoPE [3, T] for time, row and column.
    pub positions: Tensor,
    pub outputs: Tensor,
    pub routers: Rc<Routers>,
    pub visual: Option<Visual>,
}

/// The N visual tokens of a pass. In `tokens` they are the model's own placeholders.
pub struct Visual {
    /// i64 [N]: their rows.
    pub rows: Tensor,
    /// [N, L * D]: their rows of the [`Tower`](crate::Tower)'s output.
    pub features: Tensor,
    /// f32 [N, L * D], to which a backward pass adds the gradient of `features`. `None` if the tower
    /// is frozen.
    pub gradient: Option<Tensor>,
}

impl Input {
    pub fn upload(&self, device: Device) -> DeviceInput {
        let lists = [&self.tokens, &self.positions, &self.outputs];
        let values = Vec::from_iter(lists.into_iter().flatten().map(|&value| i64::from(value)));
        let lens = lists.map(|list| list.len() as i64);
        let parts = ferl_tensor::vector(&values, device).split_with_sizes(lens, 0);
        let [tokens, positions, outputs] = parts.try_into().expect("three parts");
        DeviceInput { tokens, positions, outputs, routers: Rc::default(), visual: None }
    }
}
