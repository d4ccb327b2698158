//! The learner's side of a mixture of experts: a pack's recorded routes, and the load of a whole
//! mini-batch on the experts.

use std::collections::BTreeMap;
use std::rc::Rc;

use ferl_model::{Model, Routers};
use ferl_protocol::{Axis, RouteNode, RouteTree, Tally, UNROUTED};
use tch::{Kind, Tensor};

use super::context::routes_on_first;
use super::pack::Pack;

/// The routers of a pass that only scores.
pub fn replaying(model: &Model, pack: &Pack) -> Routers {
    let mut routers = Routers::default();
    let all_routes = pack.sources.iter().map(|sequence| &sequence.routes);
    if all_routes.clone().all(|routes| routes.experts.is_empty()) {
        return routers;
    }
    let (names, widths): (Vec<_>, Vec<_>) =
        model.spec().routers().map(|(router, spec)| (router, spec.top_k as i64)).unzip();
    let width = widths.iter().sum::<i64>() as usize;
    let mut experts = Vec::with_capacity(pack.input.tokens.len() * width);
    for (segment, routes) in pack.segments.iter().zip(all_routes.clone()) {
        let position = pack.input.positions[segment.rows.start] as usize;
        experts.extend(routes.experts.get(position * width..).unwrap_or_default());
        experts.resize(segment.rows.end * width, UNROUTED);
    }
    let rows = pack.row_share(model).computed();
    let experts = &experts[rows.start * width..rows.end * width];
    let experts = ferl_tensor::vector(experts, model.options().1).to_kind(Kind::Int64);
    let columns = experts.view([-1, width as i64]).split_with_sizes(widths, 1);
    routers.recorded = names.into_iter().zip(columns).collect();
    routers.is_replayed = all_routes.clone().any(|routes| routes.is_replayed);
    routers
}

/// Adds the routes that a pass over `pack` took. Every context worker calls this.
pub fn record(model: &Model, pack: &Pack, routers: &Routers, tree: &mut RouteTree) {
    let gathered = |own| routes_on_first(model.process_groups(), pack.row_share(model), own);
    let Some(routes) = routers.routes().and_then(gathered) else { return };
    let width = routes.size()[1] as usize;
    let routes = Vec::<i16>::try_from(routes.view(-1)).expect("expert ids");
    let mut nodes: Vec<RouteNode> = Vec::new();
    for segment in &pack.segments {
        let mut parent = segment.prefix.last().and_then(|rows| nodes[rows.end - 1]);
        for row in segment.rows.clone() {
            parent = tree.add(parent, pack.input.tokens[row], &routes[row * width..][..width]);
            nodes.push(parent);
        }
    }
}

/// Sums [`Routers::load`] over the passes of a mini-batch. A shared prefix counts once for each of
/// its sequences, so the sums do not depend on the packing.
pub struct ExpertLoad {
    sums: Tensor,
    balance_slopes: BTreeMap<usize, Tensor>,
}

/// One router's sums over all replicas.
struct RouterLoad {
    router: usize,
    tokens: f64,
    /// f: each expert's share of the assignments.
    shares: Vec<f64>,
    /// P: each expert's mean probability.
    probabilities: Vec<f64>,
    recorded: f64,
    differing: f64,
}

impl ExpertLoad {
    pub fn new(model: &Model) -> Self {
        let len: usize = model.spec().routers().map(|(_, spec)| 2 * spec.experts + 2).sum();
        let sums = ferl_tensor::zeros([len as i64], (Kind::Double, model.options().1));
        Self { sums, balance_slopes: BTreeMap::new() }
    }

    /// The routers of a pass whose load is to be [added](Self::add).
    pub fn routers(&self, model: &Model, pack: &Pack) -> Rc<Routers> {
        let mut routers = replaying(model, pack);
        if self.sums.numel() > 0 {
            let share = pack.row_share(model);
            let mut own = pack.multiplicities[share.owned()].to_vec();
            own.resize(share.computed().len(), 0.0);
            routers.multiplicities = Some(ferl_tensor::vector(&own, model.options().1));
            let slopes = self.balance_slopes.iter();
            routers.balance_slopes = slopes.map(|(&at, it)| (at, it.shallow_clone())).collect();
        }
        Rc::new(routers)
    }

    pub fn add(&mut self, routers: &Routers) {
        if let Some(load) = routers.load() {
            self.sums += load;
        }
    }

    /// Forgets the passes so far.
    pub fn reset(&mut self) {
        let _ = self.sums.zero_();
    }

    /// Makes later passes add the gradient of `coefficient * E * sum(f P)` for each router, with the
    /// shares f of the passes so far. Every replica calls this.
    pub fn balance(&mut self, model: &Model, coefficient: f64) {
        let slopes = self.totals(model).into_iter().map(|load| {
            let scale = coefficient * load.shares.len() as f64 / load.tokens;
            let slopes = Vec::from_iter(load.shares.iter().map(|share| (scale * share) as f32));
            (load.router, ferl_tensor::vector(&slopes, model.options().1))
        });
        self.balance_slopes = slopes.collect();
    }

    /// Records each metric's mean over the routers. Every replica calls this.
    pub fn report(&self, model: &Model, prefix: &str, tally: &mut Tally) {
        let loads = self.totals(model);
        if loads.is_empty() {
            return;
        }
        let mut set = |name: &str, of: &dyn Fn(&RouterLoad) -> f64| {
            let mean = loads.iter().map(of).sum::<f64>() / loads.len() as f64;
            tally.set(format!("{prefix}/moe/{name}"), mean);
        };
        let experts = |load: &RouterLoad| load.shares.len() as f64;
        set("max_load", &|load| experts(load) * load.shares.iter().copied().fold(0.0, f64::max));
        set("idle_experts", &|load| {
            load.shares.iter().filter(|&&share| share == 0.0).count() as f64 / experts(load)
        });
        set("balance_loss", &|load| {
            let products = load.shares.iter().zip(&load.probabilities).map(|(f, p)| f * p);
            experts(load) * products.sum::<f64>()
        });
        if loads[0].recorded > 0.0 {
            set("route_mismatch", &|load| load.differing / load.recorded);
        }
    }

    /// Empty if no replica had a pass.
    fn totals(&self, model: &Model) -> Vec<RouterLoad> {
        if self.sums.numel() == 0 {
            return Vec::new();
        }
        let sums = self.sums.copy();
        model.process_groups().all_reduce(Axis::Peer, &sums);
        let sums = Vec::<f64>::try_from(sums).expect("f64 sums");
        let mut rest = &sums[..];
        let loads = model.spec().routers().filter_map(|(router, spec)| {
            let [assignments, probabilities, compared] =
                [spec.experts, spec.experts, 2].map(|len| rest.split_off(..len).expect("its sums"));
            let assigned: f64 = assignments.iter().sum();
            let tokens = assigned / spec.top_k as f64;
            (assigned > 0.0).then(|| RouterLoad {
                router,
                tokens,
                shares: assignments.iter().map(|count| count / assigned).collect(),
                probabilities: probabilities.iter().map(|sum| sum / tokens).collect(),
                recorded: compared[0],
                differing: compared[1],
            })
        });
        loads.collect()
    }
}
