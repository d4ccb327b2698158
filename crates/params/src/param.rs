//! One worker's tensors for each module that a `ModelSpec` declares.

use ferl_kernels::add_matmul;
use ferl_protocol::{Lora, ModuleSpec, ParamSpec, Rank};
use tch::{Device, Kind, Tensor};

use crate::partition::{Partition, narrow};

/// Where a model computes, and in which dtype.
#[derive(Debug, Clone, Copy)]
pub struct TensorOptions {
    pub device: Device,
    pub kind: Kind,
}

/// This worker's partition of one parameter.
pub struct Param {
    pub(crate) partition: Partition,
    /// In the compute dtype. Undefined until the model is loaded.
    pub value: Tensor,
    pub(crate) is_trained: bool,
    pub(crate) gradient: Option<Tensor>,
}

impl Param {
    fn new(spec: ParamSpec, rank: Rank) -> Self {
        let partition = Partition { spec, rank };
        Self { partition, value: Tensor::new(), is_trained: false, gradient: None }
    }

    pub fn spec(&self) -> &ParamSpec {
        &self.partition.spec
    }

    /// The f32 tensor that a backward pass adds to. `None` for a frozen parameter.
    pub fn gradient(&self) -> Option<Tensor> {
        self.gradient.as_ref().map(Tensor::shallow_clone)
    }

    /// For a weight that was used as `y = x w'`.
    pub fn add_product_gradient(&self, d_y: &Tensor, x: &Tensor) {
        if let Some(mut gradient) = self.gradient() {
            add_matmul(&mut gradient, &d_y.tr(), x);
        }
    }

    /// For a bias that was added to every row of `y`.
    pub fn add_bias_gradient(&self, d_y: &Tensor) {
        if let Some(mut gradient) = self.gradient() {
            gradient += d_y.sum_dim_intlist(0, false, Kind::Float);
        }
    }
}

pub struct Module {
    pub weight: Param,
    pub bias: Option<Param>,
    pub adapters: Vec<LowRank>,
}

/// A LoRA adapter, which adds `scale * x a' b'` to some of a linear layer's `outputs`.
pub struct LowRank {
    pub outputs: std::ops::Range<usize>,
    pub scale: f64,
    pub a: Param,
    pub b: Param,
}

impl Module {
    pub(crate) fn new(spec: ModuleSpec, lora: Option<&Lora>, rank: Rank) -> Self {
        let (mut adapters, mut outputs) = (Vec::new(), 0..0);
        for (rows, factors) in spec.weight.local_rows(rank).zip(spec.adapters(lora)) {
            outputs = outputs.end..outputs.end + rows.len();
            if let Some((factors, lora)) = factors.zip(lora) {
                let [a, b] = factors.map(|factor| Param::new(factor, rank));
                let scale = lora.alpha / lora.rank as f64;
                adapters.push(LowRank { outputs: outputs.clone(), scale, a, b });
            }
        }
        let bias = spec.bias.map(|bias| Param::new(bias, rank));
        Self { weight: Param::new(spec.weight, rank), bias, adapters }
    }

    pub(crate) fn params(&mut self) -> impl Iterator<Item = &mut Param> {
        let adapters =
            self.adapters.iter_mut().flat_map(|adapter| [&mut adapter.a, &mut adapter.b]);
        [&mut self.weight].into_iter().chain(&mut self.bias).chain(adapters)
    }

    pub(crate) fn merge_adapters(&mut self) {
        for LowRank { outputs, scale, a, b } in self.adapters.drain(..) {
            add_matmul(&mut narrow(&self.weight.value, 0, &outputs), &(&b.value * scale), &a.value);
        }
    }
}
