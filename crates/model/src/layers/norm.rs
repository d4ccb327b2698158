use ferl_kernels::{Norm, add_rms_norm, add_rms_norm_backward, rms_norm, rms_norm_backward};
use ferl_params::Params;
use ferl_protocol::{ModelSpec, ModuleId, ParamSpec, Split};
use tch::Tensor;

/// The residual stream [T, D], as a sum that the next norm works out in its own launch.
pub struct Residual {
    /// The sum is written here.
    pub branch: Tensor,
    pub skip: Option<Tensor>,
}

impl From<Tensor> for Residual {
    fn from(sum: Tensor) -> Self {
        Self { branch: sum, skip: None }
    }
}

#[derive(Debug)]
pub struct RmsNorm {
    id: ModuleId,
    pub norm: Norm,
}

impl RmsNorm {
    pub fn new(spec: &mut ModelSpec, name: &str, width: usize, norm: Norm, split: Split) -> Self {
        Self { id: spec.declare(ParamSpec::vector(format!("{name}.weight"), width, split)), norm }
    }

    /// The norm of a module that is declared already.
    pub(crate) fn of(id: ModuleId, norm: Norm) -> Self {
        Self { id, norm }
    }

    pub fn weight<'a>(&self, params: &'a Params) -> &'a Tensor {
        &params[self.id].weight.value
    }

    pub fn forward(&self, params: &Params, x: &Tensor) -> Tensor {
        rms_norm(x, self.weight(params), self.norm)
    }

    /// The stream's sum, and the norm of that sum.
    pub fn add_and_forward(&self, params: &Params, mut x: Residual) -> (Tensor, Tensor) {
        let normed = match &x.skip {
            Some(skip) => add_rms_norm(&mut x.branch, skip, self.weight(params), self.norm),
            None => self.forward(params, &x.branch),
        };
        (x.branch, normed)
    }

    /// `d_skip` is the gradient that reaches `x` around the norm.
    pub fn backward(
        &self,
        params: &Params,
        d_y: &Tensor,
        d_skip: Option<&Tensor>,
        x: &Tensor,
    ) -> Tensor {
        let (d_x, d_weight) = match d_skip {
            Some(d_skip) => add_rms_norm_backward(d_y, d_skip, x, self.weight(params), self.norm),
            None => rms_norm_backward(d_y, x, self.weight(params), self.norm),
        };
        self.add_gradient(params, d_weight);
        d_x
    }

    pub fn add_gradient(&self, params: &Params, d_weight: Tensor) {
        if let Some(mut gradient) = params[self.id].weight.gradient() {
            gradient += d_weight;
        }
    }
}
