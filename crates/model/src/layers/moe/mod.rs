//! A mixture of experts: a router sends each token through k of E SwiGLU networks.
//!
//! The tensor-parallel workers divide the intermediate width of every expert, as they do an MLP's.
//! They all choose the same routes, so the layer needs one all-reduce in each direction. The
//! expert-parallel workers divide the experts, and [exchange](Exchange) their tokens.

mod exchange;
mod gate;
mod grouped_linear;
mod router;
mod shared_expert;

use ferl_base::Result;
use ferl_kernels::{swiglu, swiglu_backward};
use ferl_params::Params;
use ferl_params::json::Fields;
use ferl_protocol::{Axis, ModelSpec, ModuleSpec, ParamSpec, Part, RoutingSpec, Split, Width};
use tch::Tensor;

pub use self::exchange::Exchange;
pub use self::grouped_linear::GroupedLinear;
use self::router::{Router, Routes};
use self::shared_expert::{SharedActivations, SharedExpert};
use super::context::Context;

#[derive(Debug)]
pub struct Moe {
    router: Router,
    experts: usize,
    gate_up: GroupedLinear,
    down: GroupedLinear,
    shared: Option<SharedExpert>,
}

#[derive(Clone, Copy)]
pub struct MoeOptions {
    pub routing: RoutingSpec,
    /// The intermediate width of one expert.
    pub intermediate: usize,
    /// Whether the weights of a token's experts add up to 1.
    pub normalises: bool,
    /// The intermediate width of a shared expert.
    pub shared_intermediate: Option<usize>,
    /// The name of the router's module.
    pub router: &'static str,
    /// Tensors' names within the layer, each with another that checkpoints may have for it.
    pub aliases: &'static [(&'static str, &'static str)],
    pub stored: StoredExperts,
}

/// How checkpoints may hold the experts, if not fused as transformers has them in memory.
#[derive(Clone, Copy)]
pub enum StoredExperts {
    /// One by one, each with the three matrices of an MLP.
    Apart,
    /// Fused, as [E, inputs, outputs]. A square one is taken to be as in memory, as in transformers.
    Transposed,
}

impl MoeOptions {
    /// Reads the fields that hold the number of `experts` and their `intermediate` width.
    pub fn parse(config: Fields, experts: &str, intermediate: &str) -> Result<Self> {
        let (count, top_k) =
            (config.size(experts, None)?, config.size("num_experts_per_tok", None)?);
        if top_k > count {
            let cause =
                format!("`num_experts_per_tok` is {top_k}, but `{experts}` is only {count}");
            return Err(config.error(cause, "correct those fields"));
        }
        Ok(Self {
            routing: RoutingSpec { experts: count, top_k },
            intermediate: config.size(intermediate, None)?,
            normalises: true,
            shared_intermediate: None,
            router: "gate",
            aliases: &[],
            stored: StoredExperts::Apart,
        })
    }
}

/// All that the backward pass needs saved.
pub struct MoeActivations {
    routes: Routes,
    exchange: Exchange,
    /// The rows for this worker's experts [R, D], if they would have to be sent again.
    rows: Option<Tensor>,
    /// Their gate and up projections [R, 2 I].
    gate_up: Tensor,
    shared: Option<SharedActivations>,
}

impl Moe {
    pub fn new(spec: &mut ModelSpec, prefix: &str, options: MoeOptions) -> Self {
        let MoeOptions { routing, intermediate, normalises, .. } = options;
        let RoutingSpec { experts, top_k } = routing;
        let rows =
            [Width::Partitioned(top_k * intermediate), Width::Replicated(top_k * spec.hidden)];
        spec.bucket().saved.extend([rows[0]; 2]);
        spec.bucket().transient.extend(rows);
        let [router, gate_up, down] = weights(prefix, spec.hidden, options);
        let router = Router::new(spec, router, routing, normalises);
        let [gate_up, down] = [gate_up, down].map(|weight| {
            GroupedLinear(spec.declare(ModuleSpec { weight, bias: None, takes_lora: true }))
        });
        let shared =
            options.shared_intermediate.map(|width| SharedExpert::new(spec, prefix, width));
        Self { router, experts, gate_up, down, shared }
    }

    pub fn activate(&self, context: Context, x: &Tensor) -> MoeActivations {
        let (routes, groups) = (self.router.route(context, x), &context.params.process_groups);
        let exchange = Exchange::new(groups, &routes.experts, self.experts);
        let rows = exchange.permute(groups, x);
        let gate_up = self.gate_up.forward(context.params, &rows, exchange.dispatch());
        let rows = exchange.is_remote().then_some(rows);
        let shared = self.shared.as_ref().map(|shared| shared.activate(context.params, x));
        MoeActivations { routes, exchange, rows, gate_up, shared }
    }

    pub fn output(&self, params: &Params, activations: &MoeActivations) -> Tensor {
        let MoeActivations { routes, exchange, gate_up, shared, .. } = activations;
        let rows = self.down.forward(params, &swiglu(gate_up), exchange.dispatch());
        let mut y = exchange.combine(&params.process_groups, rows, Some(&routes.weights));
        if let Some((expert, activations)) = self.shared.as_ref().zip(shared.as_ref()) {
            y += expert.output(params, activations);
        }
        params.process_groups.all_reduce(Axis::Tensor, &y);
        y
    }

    /// `x` recomputes the input, as late as possible.
    pub fn backward(
        &self,
        context: Context,
        d_y: &Tensor,
        activations: MoeActivations,
        x: impl FnOnce() -> Tensor,
    ) -> Tensor {
        let params = context.params;
        let (d_gate_up, d_weights) = self.output_backward(params, d_y, &activations);
        let (MoeActivations { routes, exchange, rows, shared, .. }, x) = (activations, x());
        let rows = rows.unwrap_or_else(|| exchange.permute(&params.process_groups, &x));
        let d_rows = self.gate_up.backward(params, &d_gate_up, &rows, exchange.dispatch());
        drop(rows);
        let mut d_x = exchange.combine(&params.process_groups, d_rows, None);
        self.router.backward(context, &d_weights, &routes, &x, &mut d_x);
        if let Some((expert, activations)) = self.shared.as_ref().zip(shared) {
            expert.backward(params, d_y, activations, &x, &mut d_x);
        }
        params.process_groups.all_reduce(Axis::Tensor, &d_x);
        d_x
    }

    /// The gradients of the gate and up projections, and this worker's part of the routes' weights'.
    ///
    /// The down projection is linear, so the weights might as well have scaled its input. Taking
    /// them so spares saving or recomputing its output [R, D].
    fn output_backward(
        &self,
        params: &Params,
        d_y: &Tensor,
        MoeActivations { routes, exchange, gate_up, .. }: &MoeActivations,
    ) -> (Tensor, Tensor) {
        let (groups, dispatch) = (&params.process_groups, exchange.dispatch());
        let weights = exchange.send_weights(groups, &routes.weights);
        let hidden = swiglu(gate_up);
        let mut weighted = hidden.copy();
        dispatch.weigh(&mut weighted, &weights);
        let mut d_hidden =
            self.down.backward(params, &exchange.permute(groups, d_y), &weighted, dispatch);
        let d_weights = exchange.send_weights_backward(groups, dispatch.dots(&d_hidden, &hidden));
        dispatch.weigh(&mut d_hidden, &weights);
        (swiglu_backward(&d_hidden, gate_up), d_weights)
    }
}

/// The router's, the gate and up projections', and the down projection's.
fn weights(prefix: &str, hidden: usize, options: MoeOptions) -> [ParamSpec; 3] {
    let MoeOptions { routing: RoutingSpec { experts, .. }, intermediate, .. } = options;
    let full = |name: &str| format!("{prefix}.{name}");
    let of_each = |name| full(&format!("experts.*.{name}_proj.weight"));
    let router_name = full(&format!("{}.weight", options.router));
    let router = ParamSpec::matrix(router_name, [experts, hidden], Split::Summed);
    let fused = Part::fused(full("experts.gate_up_proj"), 1, [intermediate; 2]);
    let apart = ["gate", "up"].map(|name| Part::whole(of_each(name), intermediate));
    let [fused, apart] =
        [fused, apart].map(|parts| ParamSpec::stacked(parts, &[hidden], Split::Rows));
    let down = ParamSpec::matrix(full("experts.down_proj"), [hidden, intermediate], Split::Columns);
    let [gate_up, down] = match options.stored {
        StoredExperts::Apart => [fused.or(apart), down.or_named(of_each("down"))],
        StoredExperts::Transposed => [fused, down].map(|it| it.clone().or(it.transposed())),
    };
    [router, gate_up.of_experts(experts), down.of_experts(experts)].map(|weight| {
        match options.aliases.iter().find(|(name, _)| full(name) == weight.name()) {
            Some((_, alias)) => weight.or_named(full(alias)),
            None => weight,
        }
    })
}
