use tch::{Device, Tensor};

/// The tokens of one pass, from any number of sequences.
#[derive(Debug, Default)]
pub struct Input {
    pub tokens: Vec<u32>,
    pub positions: Vec<u32>,
    /// The rows whose final hidden state is wanted. A row may be named more than once.
    pub outputs: Vec<u32>,
}

/// An [`Input`] on a model's device: tokens, positions and outputs, as vectors of i64.
pub struct Uploaded([Tensor; 3]);

impl Uploaded {
    pub(crate) fn new(input: &Input, device: Device) -> Self {
        let lists = [&input.tokens, &input.positions, &input.outputs];
        let values = Vec::from_iter(lists.into_iter().flatten().map(|&value| i64::from(value)));
        let lens = lists.map(|list| list.len() as i64);
        let parts = ferl_tensor::vector(&values, device).split_with_sizes(lens, 0);
        Self(parts.try_into().expect("three parts"))
    }

    /// For a caller whose tokens are on the device already.
    pub fn of_parts(tokens: Tensor, positions: &Tensor, outputs: &Tensor) -> Self {
        Self([tokens, positions.shallow_clone(), outputs.shallow_clone()])
    }

    /// Tokens, positions and outputs.
    pub(crate) fn parts(&self) -> [Tensor; 3] {
        self.0.each_ref().map(Tensor::shallow_clone)
    }
}
