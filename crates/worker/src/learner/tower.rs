//! The vision tower's part in an update.
//!
//! An item's gradient is summed over every pack that shows it, and the tower runs backward once,
//! after the last of them. Its tape is from the pass that computed the features, in this update or
//! before it, if there was room to keep it. Otherwise the tower runs forward again, once the
//! backbone's activations are gone.
//!
//! A context worker does this for the items on its own rows. The backward pass is linear in the
//! gradient, so the peers' sum is right for an item whose rows several of them have.

use std::collections::HashMap;
use std::sync::Arc;

use ferl_base::Result;
use ferl_media::{Digest, Item};
use ferl_model::{DeviceInput, Tape};
use ferl_params::Params;
use ferl_protocol::Sequence;
use tch::{Kind, Tensor};

use super::budget::TowerBudget;
use crate::visual::{Encoder, VisualRows, calls, item_tokens};

/// The items of a trained tower whose gradients are still being summed.
pub struct TowerGradients<'a> {
    encoder: &'a Encoder,
    budget: TowerBudget,
    /// The last of the mini-batch's sequences that shows each item.
    last_shown: HashMap<Digest, usize>,
    /// In the order in which packs first showed them.
    calls: Vec<Call>,
    features: HashMap<Digest, Tensor>,
    /// Each item's view of its call's gradient.
    gradients: HashMap<Digest, Tensor>,
    /// The present pack's visual tokens, and the matrix to which the backbone adds their gradient.
    pack: Option<(VisualRows, Tensor)>,
    /// Whether the tower is in the middle of a pass whose tape has all activations.
    is_taping: bool,
}

/// Items that go through the tower together.
struct Call {
    items: Vec<Arc<Item>>,
    tokens: usize,
    /// f32 [N, W].
    gradient: Tensor,
    tape: Option<Tape<'static>>,
    last_shown: usize,
}

impl<'a> TowerGradients<'a> {
    /// `None` if no row shows an item.
    pub fn new(
        encoder: &'a Encoder,
        rows: &[&Sequence],
        budget: impl FnOnce() -> TowerBudget,
    ) -> Result<Option<Self>> {
        let mut last_shown = HashMap::new();
        for (index, sequence) in rows.iter().enumerate() {
            let digests = encoder.shown_in(sequence.token_lists())?;
            last_shown.extend(digests.into_iter().map(|digest| (digest, index)));
        }
        let (features, gradients) = Default::default();
        Ok((!last_shown.is_empty()).then(|| Self {
            encoder,
            budget: budget(),
            last_shown,
            calls: Vec::new(),
            features,
            gradients,
            pack: None,
            is_taping: false,
        }))
    }

    /// Whether recomputation in the tower would free memory that is in use now. Once the budget
    /// allows no tapes, it never is.
    pub fn holds_tapes(&self) -> bool {
        self.is_taping || self.calls.iter().any(|call| call.tape.is_some())
    }

    /// Completes a pack's `input`.
    pub fn apply(&mut self, params: &Params, rows: VisualRows, input: &mut DeviceInput) {
        let mut new = rows.items();
        new.retain(|item| !self.features.contains_key(&item.digest));
        calls(params, &new).for_each(|items| self.open(params, items));
        rows.apply(input, |item| &self.features[&item.digest]);
        let Some(visual) = &mut input.visual else { return };
        let gradient = f32_zeros(visual.features.size()[0], &visual.features);
        self.pack = Some((rows, visual.gradient.insert(gradient).shallow_clone()));
    }

    fn open(&mut self, params: &Params, items: &[Arc<Item>]) {
        let tokens = item_tokens(items);
        let taped = self.calls.iter().filter(|call| call.tape.is_some()).map(|call| call.tokens);
        self.is_taping = !self.encoder.keeps_tape(items)
            && !items.iter().all(|item| self.encoder.is_cached(item))
            && tokens + taped.sum::<usize>() <= self.budget.taped_tokens;
        let (features, tape) = if self.is_taping {
            let (output, tape) = self.encoder.features_with_tape(params, items, false);
            (Encoder::split(items, &output).collect(), Some(tape))
        } else {
            (self.encoder.features(params, items), None)
        };
        self.features.extend(features);
        let gradient = f32_zeros(tokens as i64, &self.features[&items[0].digest]);
        self.gradients.extend(Encoder::split(items, &gradient));
        let last_shown = items.iter().map(|item| self.last_shown[&item.digest]).fold(0, usize::max);
        self.calls.push(Call { items: items.to_vec(), tokens, gradient, tape, last_shown });
        self.is_taping = false;
    }

    /// Follows the backbone's backward pass. Runs the tower backward for the items that only the
    /// first `done` sequences show. If the rest are too many to carry, the oldest run now and again
    /// later, and the two gradients add up.
    pub fn backward(&mut self, params: &mut Params, done: usize) {
        if let Some((rows, gradient)) = self.pack.take() {
            rows.add_gradient(&gradient, |item| &self.gradients[&item.digest]);
        }
        let mut ending = Vec::from_iter(self.calls.extract_if(.., |call| call.last_shown < done));
        let mut carried: usize = self.calls.iter().map(|call| call.tokens).sum();
        ending.extend(self.calls.extract_if(.., |call| {
            let is_over = carried > self.budget.carried_tokens;
            carried -= call.tokens;
            is_over
        }));
        let must_recompute = |tokens| tokens > self.budget.unrecomputed_tokens;
        self.is_taping =
            ending.iter().any(|call| call.tape.is_some() || !must_recompute(call.tokens));
        for Call { items, tokens, gradient, tape, .. } in ending {
            for item in &items {
                self.features.remove(&item.digest);
                self.gradients.remove(&item.digest);
            }
            let recompute = must_recompute(tokens);
            let tape = (tape.or_else(|| self.encoder.take_tape(&items)))
                .unwrap_or_else(|| self.encoder.features_with_tape(params, &items, recompute).1);
            tape(params, &gradient);
        }
        self.is_taping = false;
    }
}

/// [rows, W], on the device of `features`.
fn f32_zeros(rows: i64, features: &Tensor) -> Tensor {
    ferl_tensor::zeros([rows, features.size()[1]], (Kind::Float, features.device()))
}
