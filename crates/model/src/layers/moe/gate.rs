use ferl_kernels::{add_matmul, matmul_into};
use ferl_params::{Module, Params};
use ferl_protocol::{ModelSpec, ModuleId, ModuleSpec, ParamSpec};
use tch::{Kind, Tensor};

/// A small projection whose logits weigh experts. They are f32 in any precision, since in bf16 many
/// would tie.
///
/// Every tensor-parallel worker has all of it, and gets the part of its gradient that comes through
/// that worker's share of the experts. So its weight must be `Split::Summed`.
#[derive(Debug)]
pub struct Gate(ModuleId);

impl Gate {
    pub fn new(spec: &mut ModelSpec, weight: ParamSpec) -> Self {
        Self(spec.declare(ModuleSpec { weight, bias: None, takes_lora: true }))
    }

    pub fn logits(&self, params: &Params, x: &Tensor) -> Tensor {
        let Module { weight, adapters, .. } = &params[self.0];
        let size = [x.size()[0], weight.value.size()[0]];
        let mut logits = ferl_tensor::empty(size, (Kind::Float, x.device()));
        matmul_into(&mut logits, x, &weight.value.tr());
        adapters.iter().for_each(|adapter| adapter.add_output(&logits, x));
        logits
    }

    /// Adds this worker's part of the input's gradient to `d_x`.
    pub fn backward(&self, params: &Params, d_logits: &Tensor, x: &Tensor, d_x: &mut Tensor) {
        let Module { weight, adapters, .. } = &params[self.0];
        let d_logits = d_logits.to_kind(x.kind());
        add_matmul(d_x, &d_logits, &weight.value);
        weight.add_product_gradient(&d_logits, x);
        adapters.iter().for_each(|adapter| adapter.backward(&d_logits, x, d_x));
    }
}
