//! What the routers of one pass are told, and what they report: router replay, and the load on the
//! experts with its auxiliary loss.
//!
//! A router is named by the index of its layer's bucket. It has E experts and chooses k.

use std::cell::RefCell;
use std::collections::BTreeMap;

use tch::{Kind, Tensor};

/// By default the routers choose freely, and only their choices are kept.
#[derive(Default)]
pub struct Routers {
    /// Each router's recorded experts, i64 [T, k], with -1 in a row that has no record.
    pub recorded: BTreeMap<usize, Tensor>,
    /// Whether the recorded experts are used. Otherwise they are only compared.
    pub is_replayed: bool,
    /// f32 [T]: the number of sequences that each row stands for. Set, it has the load measured.
    pub multiplicities: Option<Tensor>,
    /// For each router, f32 [E]: the auxiliary loss's slope in one token's probabilities.
    pub balance_slopes: BTreeMap<usize, Tensor>,
    choices: RefCell<BTreeMap<usize, Choice>>,
}

struct Choice {
    /// i64 [T, k].
    experts: Tensor,
    load: Option<Tensor>,
}

impl Routers {
    /// The experts [T, k] that a router uses, given its `logits` [T, E] and its `own` choice. A layer
    /// that is recomputed asks again, and gets the same.
    pub fn choose(&self, router: usize, logits: &Tensor, own: Tensor) -> Tensor {
        let recorded = self.recorded.get(&router);
        let experts = match recorded.filter(|_| self.is_replayed) {
            Some(recorded) => recorded.where_self(&recorded.ge(0), &own),
            None => own.shallow_clone(),
        };
        let load = self.multiplicities.as_ref().map(|weights| {
            let assigned = logits.zeros_like().scatter_value(1, &experts, 1.0);
            let compared = match recorded {
                Some(recorded) => compare(recorded, &own),
                None => logits.new_zeros([weights.size()[0], 2], (Kind::Float, logits.device())),
            };
            let columns = Tensor::cat(&[assigned, logits.softmax(1, Kind::Float), compared], 1);
            (columns * weights.unsqueeze(1)).sum_dim_intlist(0, false, Kind::Double)
        });
        self.choices.borrow_mut().insert(router, Choice { experts: experts.shallow_clone(), load });
        experts
    }

    /// The auxiliary loss's gradient with respect to a router's `logits` [T, E], if there is one.
    pub fn balance_gradient(&self, router: usize, logits: &Tensor) -> Option<Tensor> {
        let (slopes, weights) = (self.balance_slopes.get(&router)?, self.multiplicities.as_ref()?);
        let probabilities = logits.softmax(1, Kind::Float);
        let mean_slopes = (&probabilities * slopes).sum_dim_intlist(1, true, Kind::Float);
        Some(probabilities * (slopes - mean_slopes) * weights.unsqueeze(1))
    }

    /// The routes of each row, i64 [T, the sum of the routers' k]. `None` if no router has chosen.
    pub fn routes(&self) -> Option<Tensor> {
        let choices = self.choices.borrow();
        let experts = Vec::from_iter(choices.values().map(|choice| &choice.experts));
        (!experts.is_empty()).then(|| Tensor::cat(&experts, 1))
    }

    /// Sums over the tokens, as one f64 vector. For each router in turn: each expert's assignments,
    /// each expert's probability, the tokens with a record, and those whose own choice differs.
    pub fn load(&self) -> Option<Tensor> {
        let choices = self.choices.borrow();
        let loads = Vec::from_iter(choices.values().filter_map(|choice| choice.load.as_ref()));
        (!loads.is_empty()).then(|| Tensor::cat(&loads, 0))
    }
}

/// f32 [T, 2]: whether each row has a record, and whether that is another set than `own`.
fn compare(recorded: &Tensor, own: &Tensor) -> Tensor {
    let has_record = recorded.select(1, 0).ge(0);
    let differs = recorded.sort(1, false).0.ne_tensor(&own.sort(1, false).0).any_dim(1, false);
    Tensor::stack(&[&has_record, &differs.logical_and(&has_record)], 1).to_kind(Kind::Float)
}
