use ferl_kernels::{swiglu, swiglu_backward};
use ferl_params::Params;
use ferl_protocol::{ModelSpec, ParamSpec, Split};
use tch::{Kind, Tensor};

use super::gate::Gate;
use crate::layers::Mlp;

/// An MLP that every token goes through, weighted by a sigmoid gate. Its results are this worker's
/// parts, which join those of the routed experts before the all-reduce.
#[derive(Debug)]
pub struct SharedExpert {
    mlp: Mlp,
    gate: Gate,
}

pub struct SharedActivations {
    /// [T, 2 I].
    gate_up: Tensor,
    /// f32 [T, 1].
    weights: Tensor,
}

impl SharedExpert {
    pub fn new(spec: &mut ModelSpec, prefix: &str, intermediate: usize) -> Self {
        let mlp = Mlp::new(spec, &format!("{prefix}.shared_expert"), intermediate, false);
        let name = format!("{prefix}.shared_expert_gate.weight");
        let gate = Gate::new(spec, ParamSpec::matrix(name, [1, spec.hidden], Split::Summed));
        Self { mlp, gate }
    }

    pub fn activate(&self, params: &Params, x: &Tensor) -> SharedActivations {
        // The sigmoid, as a softmax beside 0: torch's own rounds a value by its place in the batch.
        let pairs = self.gate.logits(params, x).constant_pad_nd([0, 1]);
        let weights = pairs.softmax(1, Kind::Float).narrow(1, 0, 1);
        SharedActivations { gate_up: self.mlp.activate(params, x), weights }
    }

    pub fn output(&self, params: &Params, activations: &SharedActivations) -> Tensor {
        self.mlp.down.forward_local(params, &activations.weighted())
    }

    /// Adds to `d_x`.
    pub fn backward(
        &self,
        params: &Params,
        d_y: &Tensor,
        activations: SharedActivations,
        x: &Tensor,
        d_x: &mut Tensor,
    ) {
        let mut d_hidden = self.mlp.down.backward_local(params, d_y, &activations.weighted());
        let SharedActivations { gate_up, weights } = activations;
        let terms = d_hidden.to_kind(Kind::Float) * swiglu(&gate_up);
        let d_weights = terms.sum_dim_intlist(1, true, Kind::Float);
        self.gate.backward(params, &Tensor::sigmoid_backward(&d_weights, &weights), x, d_x);
        d_hidden *= weights;
        *d_x += self.mlp.gate_up.backward_local(params, &swiglu_backward(&d_hidden, &gate_up), x);
    }
}

impl SharedActivations {
    /// The input of the down projection [T, I].
    fn weighted(&self) -> Tensor {
        let mut hidden = swiglu(&self.gate_up);
        hidden *= &self.weights;
        hidden
    }
}
