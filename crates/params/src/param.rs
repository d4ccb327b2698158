//! One worker's tensors for each module that a `ModelSpec` declares.

use std::ops::Range;

use ferl_kernels::{add_matmul, matmul, project_scaled};
use ferl_protocol::{Factors, Lora, ModuleSpec, ParamKind, ParamSpec, Rank};
use tch::{Device, Kind, Tensor};

use crate::partition::Partition;
use crate::ranges::narrow;

/// Where a model computes, and in which dtype.
#[derive(Debug, Clone, Copy)]
pub struct TensorOptions {
    pub device: Device,
    pub kind: Kind,
}

/// This worker's partition of one parameter.
pub struct Param {
    pub(crate) partition: Partition,
    /// In the compute dtype, or in f32 for a buffer. Undefined until the model is loaded.
    /// If it is sharded, it is empty except while a pass is at its layer.
    pub value: Tensor,
    pub(crate) is_trained: bool,
    pub(crate) gradient: Option<Tensor>,
}

impl Param {
    fn new(spec: ParamSpec, rank: Rank) -> Self {
        let partition = Partition::new(spec, rank);
        Self { partition, value: Tensor::new(), is_trained: false, gradient: None }
    }

    /// An unset tensor for its value.
    pub(crate) fn allocate(&self, TensorOptions { kind, device }: TensorOptions) -> Tensor {
        let kind = if self.spec().kind == ParamKind::Buffer { Kind::Float } else { kind };
        ferl_tensor::empty(self.partition.shape(), (kind, device))
    }

    pub fn spec(&self) -> &ParamSpec {
        &self.partition.spec
    }

    pub fn is_trained(&self) -> bool {
        self.is_trained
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

/// A LoRA adapter, which adds `scale * x a' b'` to some of a linear layer's outputs. The adapter of
/// experts has an `a` [E, rank, inputs] and a `b` [E, outputs, rank], and covers all outputs.
pub struct LowRank {
    /// The layer's local outputs that the rows of `b` add to, in their order.
    pub outputs: Vec<Range<usize>>,
    pub scale: f64,
    pub a: Param,
    pub b: Param,
}

impl LowRank {
    fn new(Factors { weight, scale, a, b }: Factors, rank: Rank) -> Self {
        let (layer, mut outputs, mut end) = (&weight.module.weight, Vec::<Range<usize>>::new(), 0);
        for (part, rows) in layer.parts.iter().zip(layer.local_rows(rank)) {
            let start = end;
            end += rows.len();
            match outputs.last_mut() {
                _ if part.name() != weight.name => {}
                Some(last) if last.end == start => last.end = end,
                _ => outputs.push(start..end),
            }
        }
        Self { outputs, scale, a: Param::new(a, rank), b: Param::new(b, rank) }
    }

    /// Each range of outputs with its rows of the matrix `b`.
    fn blocks(&self, b: &Tensor) -> impl Iterator<Item = (&Range<usize>, Tensor)> + use<'_> {
        let lens = Vec::from_iter(self.outputs.iter().map(|outputs| outputs.len() as i64));
        self.outputs.iter().zip(b.split_with_sizes(lens, 0))
    }

    /// `scale * x a'`, [T, rank].
    fn low_rank(&self, x: &Tensor) -> Tensor {
        project_scaled(x, &self.a.value, self.scale)
    }

    /// Adds to the output `y` of a layer without experts.
    pub fn add_output(&self, y: &Tensor, x: &Tensor) {
        let low_rank = self.low_rank(x);
        for (outputs, b) in self.blocks(&self.b.value) {
            add_matmul(&mut narrow(y, 1, outputs), &low_rank, &b.tr());
        }
    }

    /// The backward pass of [`Self::add_output`], which adds to `d_x`.
    pub fn backward(&self, d_y: &Tensor, x: &Tensor, d_x: &mut Tensor) {
        let d_y = match &self.outputs[..] {
            [outputs] => narrow(d_y, 1, outputs),
            all => Tensor::cat(&Vec::from_iter(all.iter().map(|each| narrow(d_y, 1, each))), 1),
        };
        let d_low_rank = matmul(&d_y, &self.b.value) * self.scale;
        self.b.add_product_gradient(&d_y, &self.low_rank(x));
        self.a.add_product_gradient(&d_low_rank, x);
        add_matmul(d_x, &d_low_rank, &self.a.value);
    }

    /// The `weight` with this adapter in it, for a module that multiplies by its weight itself.
    /// The adapter covers all of that one matrix.
    pub fn added_to(&self, weight: &Tensor) -> Tensor {
        weight + self.b.value.matmul(&self.a.value) * self.scale
    }

    /// The backward pass of [`Self::added_to`].
    pub fn added_to_backward(&self, d_weight: &Tensor) {
        let d_product = d_weight.to_kind(Kind::Float) * self.scale;
        let [a, b] = [&self.a, &self.b].map(|factor| factor.value.to_kind(Kind::Float));
        if let Some((mut d_a, mut d_b)) = self.a.gradient().zip(self.b.gradient()) {
            d_a += b.tr().matmul(&d_product);
            d_b += d_product.matmul(&a.tr());
        }
    }

    fn merge_into(&self, weight: &Param) {
        let matrices = |param: &Param| match param.spec().experts {
            Some(_) => param.value.unbind(0),
            None => vec![param.value.shallow_clone()],
        };
        let factors = matrices(&self.a).into_iter().zip(matrices(&self.b));
        for (weight, (a, b)) in matrices(weight).into_iter().zip(factors) {
            for (outputs, b) in self.blocks(&b) {
                add_matmul(&mut narrow(&weight, 0, outputs), &(b * self.scale), &a);
            }
        }
    }
}

impl Module {
    pub(crate) fn new(spec: ModuleSpec, lora: Option<&Lora>, rank: Rank) -> Self {
        let adapters = spec.adapters(lora).map(|factors| LowRank::new(factors, rank)).collect();
        let bias = spec.bias.map(|bias| Param::new(bias, rank));
        Self { weight: Param::new(spec.weight, rank), bias, adapters }
    }

    pub(crate) fn params(&mut self) -> impl Iterator<Item = &mut Param> {
        let adapters =
            self.adapters.iter_mut().flat_map(|adapter| [&mut adapter.a, &mut adapter.b]);
        [&mut self.weight].into_iter().chain(&mut self.bias).chain(adapters)
    }

    pub(crate) fn iter(&self) -> impl Iterator<Item = &Param> {
        let adapters = self.adapters.iter().flat_map(|adapter| [&adapter.a, &adapter.b]);
        [&self.weight].into_iter().chain(&self.bias).chain(adapters)
    }

    pub(crate) fn merge_adapters(&mut self) {
        self.adapters.drain(..).for_each(|adapter| adapter.merge_into(&self.weight));
    }
}
