use ferl_protocol::{Axis, ModelSpec, ParamKind, ParamSpec, RoutingSpec, Width};
use tch::{Kind, Tensor};

use super::gate::Gate;
use crate::layers::Context;

/// Chooses each token's k experts, and weighs them.
#[derive(Debug)]
pub struct Router {
    gate: Gate,
    /// The index of the layer's bucket, by which `Routers` names it.
    bucket: usize,
    top_k: usize,
    normalises: bool,
}

/// A router's choice for T tokens.
pub struct Routes {
    /// f32 [T, E].
    logits: Tensor,
    /// i64 [T, k].
    pub experts: Tensor,
    /// f32 [T, k].
    pub weights: Tensor,
}

impl Router {
    /// If it `normalises`, the softmax is over the chosen experts alone, and otherwise over all.
    pub fn new(
        spec: &mut ModelSpec,
        weight: ParamSpec,
        routing: RoutingSpec,
        normalises: bool,
    ) -> Self {
        let RoutingSpec { experts, top_k } = routing;
        spec.bucket().routing = Some(routing);
        // The f32 logits and weights, and four i64 indices of each slot, counted as values of bf16.
        spec.bucket().saved.push(Width::Replicated(2 * (experts + top_k) + 16 * top_k));
        let gate = Gate::new(spec, weight.of_kind(ParamKind::Router));
        Self { gate, bucket: spec.buckets.len() - 1, top_k, normalises }
    }

    /// The weights come from the present logits, even where the experts are replayed.
    pub fn route(&self, context: Context, x: &Tensor) -> Routes {
        let logits = self.gate.logits(context.params, x);
        let (_, best) = logits.topk(self.top_k as i64, 1, true, true);
        let experts = context.routers.choose(self.bucket, &logits, best);
        let weights = match self.normalises {
            true => logits.gather(1, &experts, false).softmax(1, Kind::Float),
            false => logits.softmax(1, Kind::Float).gather(1, &experts, false),
        };
        Routes { logits, experts, weights }
    }

    /// Adds this worker's part of the input's gradient to `d_x`.
    pub fn backward(
        &self,
        Context { params, routers, .. }: Context,
        d_weights: &Tensor,
        Routes { logits, experts, weights }: &Routes,
        x: &Tensor,
        d_x: &mut Tensor,
    ) {
        let scatter = |chosen: &Tensor| logits.zeros_like().scatter(1, experts, chosen);
        let mut d_logits = match self.normalises {
            true => scatter(&softmax_backward(d_weights, weights)),
            false => softmax_backward(&scatter(d_weights), &logits.softmax(1, Kind::Float)),
        };
        // The workers' parts add up, so only one of them may add the auxiliary loss's gradient.
        if params.process_groups.is_first(Axis::Tensor)
            && let Some(d_balance) = routers.balance_gradient(self.bucket, logits)
        {
            d_logits += d_balance;
        }
        self.gate.backward(params, &d_logits, x, d_x);
    }
}

fn softmax_backward(d_y: &Tensor, y: &Tensor) -> Tensor {
    Tensor::internal_softmax_backward_data(d_y, y, 1, Kind::Float)
}
