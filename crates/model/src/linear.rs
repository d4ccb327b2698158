//! The two kinds of layer that hold weights.

use ferl_kernels::{
    add_matmul, add_rms_norm, add_rms_norm_backward, matmul, project, project_scaled,
    project_with_bias, rms_norm, rms_norm_backward,
};
use tch::Tensor;

use crate::layout::Group;
use crate::lora::Lora;
use crate::param::{Param, Purpose};
use crate::peers::Peers;
use crate::shape::{Shape, Split};

/// One or more projections of the same input, side by side, each with an optional adapter.
pub(crate) struct Linear {
    weight: Param,
    bias: Option<Param>,
    adapters: Vec<LowRank>,
    divided: Divided,
    peers: Peers,
}

/// What the workers of a replica share out. A layer of the first kind feeds one of the second, so
/// the pair needs one sum over the workers in each direction.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Divided {
    Outputs,
    Inputs,
}

/// Adds `scale * x a' b'` to some columns of the output.
struct LowRank {
    first_column: i64,
    columns: i64,
    scale: f64,
    a: Param,
    b: Param,
}

impl Linear {
    /// `parts` are the names and widths of the projections under `prefix`.
    pub fn new(
        prefix: &str,
        parts: &[(&str, usize)],
        inputs: usize,
        bias: bool,
        divided: Divided,
        lora: Option<&Lora>,
        peers: &Peers,
    ) -> Self {
        let (weight_split, a_split, b_split, bias_split) = match divided {
            Divided::Outputs => (Split::Rows, Split::Summed, Split::Rows, Split::Rows),
            Divided::Inputs => (Split::Columns, Split::Columns, Split::Summed, Split::Copied),
        };
        let param =
            |shape: Shape, split, purpose| Param::new(shape.shared(split, peers.place), purpose);
        let named = |suffix: &str| {
            parts.iter().map(|(name, rows)| (format!("{prefix}.{name}.{suffix}"), *rows)).collect()
        };
        let mut adapters = Vec::new();
        let mut first_column = 0;
        for &(name, outputs) in parts {
            let columns = match divided {
                Divided::Outputs => peers.share(outputs).len() as i64,
                Divided::Inputs => outputs as i64,
            };
            if let Some(lora) = lora.filter(|lora| lora.adapts(name)) {
                let a = Shape::matrix(format!("{prefix}.{name}.lora_A.weight"), lora.rank, inputs);
                let b = Shape::matrix(format!("{prefix}.{name}.lora_B.weight"), outputs, lora.rank);
                adapters.push(LowRank {
                    first_column,
                    columns,
                    scale: lora.scale(),
                    a: param(a, a_split, Purpose::AdapterIn),
                    b: param(b, b_split, Purpose::AdapterOut),
                });
            }
            first_column += columns;
        }
        Self {
            weight: param(
                Shape::stacked(named("weight"), Some(inputs)),
                weight_split,
                Purpose::Base,
            ),
            bias: bias
                .then(|| param(Shape::stacked(named("bias"), None), bias_split, Purpose::Base)),
            adapters,
            divided,
            peers: peers.clone(),
        }
    }

    pub fn params(&mut self) -> impl Iterator<Item = &mut Param> {
        let adapters =
            self.adapters.iter_mut().flat_map(|adapter| [&mut adapter.a, &mut adapter.b]);
        [&mut self.weight].into_iter().chain(&mut self.bias).chain(adapters)
    }

    pub fn forward(&self, x: &Tensor) -> Tensor {
        // A sum over the workers must count the bias once.
        let adds_bias = self.divided == Divided::Outputs || self.peers.is_first(Group::Tensor);
        let y = match self.bias.as_ref().filter(|_| adds_bias) {
            Some(bias) => project_with_bias(x, &self.weight.value, &bias.value),
            None => project(x, &self.weight.value),
        };
        for adapter in &self.adapters {
            add_matmul(&mut adapter.columns_of(&y), &adapter.narrowed(x), &adapter.b.value.tr());
        }
        if self.divided == Divided::Inputs {
            self.peers.sum(Group::Tensor, &y);
        }
        y
    }

    /// Adds to the parameters' gradients, and returns that of `x`.
    pub fn backward(&mut self, d_y: &Tensor, x: &Tensor) -> Tensor {
        let mut d_x = matmul(d_y, &self.weight.value);
        self.weight.add_product_gradient(d_y, x);
        if let Some(bias) = &mut self.bias {
            bias.add_bias_gradient(d_y);
        }
        for adapter in &mut self.adapters {
            let d_y = adapter.columns_of(d_y);
            let d_narrowed = matmul(&d_y, &adapter.b.value) * adapter.scale;
            let narrowed = adapter.narrowed(x);
            adapter.b.add_product_gradient(&d_y, &narrowed);
            adapter.a.add_product_gradient(&d_narrowed, x);
            add_matmul(&mut d_x, &d_narrowed, &adapter.a.value);
        }
        if self.divided == Divided::Outputs {
            self.peers.sum(Group::Tensor, &d_x);
        }
        d_x
    }

    /// Folds the adapters into the weight.
    pub fn merge_adapters(&mut self) {
        for adapter in self.adapters.drain(..) {
            let mut rows = self.weight.value.narrow(0, adapter.first_column, adapter.columns);
            add_matmul(&mut rows, &(&adapter.b.value * adapter.scale), &adapter.a.value);
        }
    }
}

impl LowRank {
    fn columns_of(&self, y: &Tensor) -> Tensor {
        y.narrow(1, self.first_column, self.columns)
    }

    /// [T, rank].
    fn narrowed(&self, x: &Tensor) -> Tensor {
        project_scaled(x, &self.a.value, self.scale)
    }
}

/// The residual stream [T, D], as a sum that the next norm works out in its own launch.
pub(crate) struct Residual {
    /// The sum is written here.
    pub branch: Tensor,
    pub skip: Option<Tensor>,
}

impl From<Tensor> for Residual {
    fn from(sum: Tensor) -> Self {
        Self { branch: sum, skip: None }
    }
}

/// RMS norm.
pub(crate) struct Norm {
    pub weight: Param,
    pub eps: f64,
}

impl Norm {
    pub fn new(name: &str, width: usize, eps: f64) -> Self {
        let weight = Param::new(Shape::vector(format!("{name}.weight"), width), Purpose::Base);
        Self { weight, eps }
    }

    /// For a norm of each head, since a worker has only some of them.
    pub fn on_own_heads(mut self) -> Self {
        self.weight.shape.split = Split::Summed;
        self
    }

    pub fn forward(&self, x: &Tensor) -> Tensor {
        rms_norm(x, &self.weight.value, self.eps)
    }

    /// The stream's sum, and the norm of that.
    pub fn add_and_forward(
        &self,
        Residual { branch: mut sum, skip }: Residual,
    ) -> (Tensor, Tensor) {
        let normed = match skip {
            Some(skip) => add_rms_norm(&mut sum, &skip, &self.weight.value, self.eps),
            None => self.forward(&sum),
        };
        (sum, normed)
    }

    /// Adds to the weight's gradient, and returns that of `x`. `d_skip` is the gradient that
    /// reaches `x` around the norm.
    pub fn backward(&mut self, d_y: &Tensor, d_skip: Option<&Tensor>, x: &Tensor) -> Tensor {
        let (d_x, d_weight) = match d_skip {
            Some(d_skip) => add_rms_norm_backward(d_y, d_skip, x, &self.weight.value, self.eps),
            None => rms_norm_backward(d_y, x, &self.weight.value, self.eps),
        };
        self.add_gradient(d_weight);
        d_x
    }

    pub fn add_gradient(&mut self, d_weight: Tensor) {
        if let Some(gradient) = &mut self.weight.gradient {
            *gradient += d_weight;
        }
    }
}
