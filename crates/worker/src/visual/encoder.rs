//! Runs a model's vision tower on the items whose features are not cached.

use std::cell::RefCell;
use std::collections::HashMap;
use std::rc::Rc;
use std::sync::Arc;

use ferl_base::{Error, Result, trace};
use ferl_kernels::cuda::Gpu;
use ferl_media::{Digest, Item, is_visual};
use ferl_model::{DeviceInput, Model, Tape, Tower};
use ferl_params::Params;
use ferl_protocol::{ItemTable, MropeSpec, Role, TowerCaches, TowerPasses};
use tch::Tensor;

use super::cache::FeatureCache;
use super::placement::Placement;
use super::rows::VisualRows;
use super::tapes::TapeCache;
use crate::memory::{CALL_TOKENS, Footprint};

/// One model's view of a worker's items and cached features. Clones share them.
#[derive(Clone)]
pub struct Encoder {
    shared: Rc<RefCell<Shared>>,
    role: Role,
    /// The model under whose name the features are cached: this one, or one with the same tower.
    owner: Role,
    tower: Option<Rc<dyn Tower>>,
    mrope: Option<MropeSpec>,
    /// The bytes of a tape for each visual token. `None` if the tower is frozen.
    tape_bytes: Option<u64>,
}

#[derive(Default)]
struct Shared {
    items: ItemTable,
    cache: FeatureCache,
    tapes: TapeCache,
    passes: TowerPasses,
}

impl Shared {
    fn forget(&mut self, tower: Role) {
        self.cache.forget(tower);
        self.tapes.forget(|_, role| role == tower);
    }
}

impl Encoder {
    /// For a worker that has no model yet.
    pub fn new(bytes: TowerCaches) -> Self {
        let (cache, tapes) = (FeatureCache::new(bytes.features), TapeCache::new(bytes.tapes));
        let shared = Rc::new(Shared { cache, tapes, ..Shared::default() }.into());
        let role = Role::Actor;
        Self { shared, role, owner: role, tower: None, mrope: None, tape_bytes: None }
    }

    /// For a model that was just loaded, and that uses the cached features of any `twin`.
    pub fn for_model(&self, model: &Model, role: Role, twin: Option<&Self>) -> Self {
        self.shared.borrow_mut().forget(role);
        let tape_bytes = Footprint::of(model).tower(model.spec()).tape;
        Self {
            shared: self.shared.clone(),
            role,
            owner: twin.map_or(role, |twin| twin.owner),
            tower: model.tower.clone(),
            mrope: model.spec().visual.as_ref().and_then(|visual| visual.mrope.clone()),
            tape_bytes: model.params.trains_tower().then_some(tape_bytes),
        }
    }

    /// This model's view of the items and the caches of `other`. It keeps no tapes.
    pub fn with_caches_of(&self, other: &Self) -> Self {
        Self { shared: other.shared.clone(), tape_bytes: None, ..self.clone() }
    }

    pub fn add_item(&self, item: Arc<Item>) {
        self.shared.borrow_mut().items.insert(item);
    }

    /// A running sequence keeps its own hold on its items.
    pub fn drop_items(&self, first_ids: &[u32]) {
        let Shared { items, cache, tapes, .. } = &mut *self.shared.borrow_mut();
        for item in first_ids.iter().filter_map(|&id| items.remove(id)) {
            cache.release(item.digest);
            tapes.forget(|digest, _| digest == item.digest);
        }
    }

    pub fn take_passes(&self) -> TowerPasses {
        std::mem::take(&mut self.shared.borrow_mut().passes)
    }

    /// Forgets all that this model's tower has computed, since its weights have changed.
    pub fn invalidate(&self) {
        self.shared.borrow_mut().forget(self.owner);
    }

    /// The bytes by which the cache may still grow.
    pub fn cache_room(&self) -> u64 {
        self.shared.borrow().cache.room()
    }

    /// Whether a call's tape is kept already, or will be if [`Self::features`] computes it.
    pub fn keeps_tape(&self, call: &[Arc<Item>]) -> bool {
        self.shared.borrow().tapes.contains((call[0].digest, self.owner))
            || self.accepted_tape(call).is_some()
    }

    /// The bytes of a lone item's tape, if the tower is trained and there is room for it.
    fn accepted_tape(&self, call: &[Arc<Item>]) -> Option<u64> {
        let [item] = call else { return None };
        let bytes = self.tape_bytes? * item.ids.len() as u64;
        self.shared.borrow().tapes.accepts((item.digest, self.owner), bytes).then_some(bytes)
    }

    /// Gives up the tapes and some of the features, after memory has run out.
    pub fn shrink_cache(&self) {
        let Shared { cache, tapes, .. } = &mut *self.shared.borrow_mut();
        cache.shrink();
        *tapes = TapeCache::default();
    }

    /// The digests of the items that these tokens show.
    pub fn shown_in<'a>(&self, lists: impl Iterator<Item = &'a [u32]>) -> Result<Vec<Digest>> {
        Ok(self.shared.borrow().items.shown_in(lists)?.iter().map(|item| item.digest).collect())
    }

    pub fn place(&self, mut tokens: impl Iterator<Item = u32>) -> Result<Placement> {
        if self.tower.is_none() && tokens.any(is_visual) {
            return Err(Error::new(
                self.role.name(),
                "a sequence has an image or a video, and this model has no vision tower loaded",
                "give it a model of the actor's family, without language_model_only",
            ));
        }
        Placement::new(tokens, &self.shared.borrow().items, self.mrope.as_ref())
    }

    pub fn is_cached(&self, item: &Item) -> bool {
        self.shared.borrow().cache.get((item.digest, self.owner)).is_some()
    }

    /// Completes the `input` of a pass that gives the tower no gradient.
    pub fn apply(&self, params: &Params, rows: &VisualRows, input: &mut DeviceInput) {
        let features = self.features(params, &rows.items());
        self.shared.borrow_mut().cache.keep(self.owner, &features);
        rows.apply(input, |item| &features[&item.digest]);
    }

    /// The features of distinct items, from the cache where it has them.
    pub fn features(&self, params: &Params, items: &[Arc<Item>]) -> HashMap<Digest, Tensor> {
        let (mut features, mut missing) = (HashMap::new(), Vec::new());
        for item in items {
            match self.shared.borrow().cache.get((item.digest, self.owner)) {
                Some(cached) => drop(features.insert(item.digest, cached.shallow_clone())),
                None => missing.push(item.clone()),
            }
        }
        for call in calls(params, &missing) {
            let output = self.forward(params, call);
            // A view would keep the whole output alive.
            features.extend(Self::split(call, &output).map(|(digest, it)| (digest, it.copy())));
        }
        features
    }

    /// Runs the tower, and keeps the tape if the cache accepts it.
    fn forward(&self, params: &Params, call: &[Arc<Item>]) -> Tensor {
        let _phase = trace::phase("tower");
        let (tower, key) = (self.count_forward(call), (call[0].digest, self.owner));
        match self.accepted_tape(call) {
            None => tower.forward(params, &borrowed(call)),
            Some(bytes) => {
                let (output, tape) = tower.forward_with_tape(params, &borrowed(call), false);
                self.shared.borrow_mut().tapes.insert(key, tape, bytes);
                output
            }
        }
    }

    /// The backward pass of a call, if an earlier pass on the present weights has left its tape.
    pub fn take_tape(&self, call: &[Arc<Item>]) -> Option<Tape<'static>> {
        let [item] = call else { return None };
        let tape = self.shared.borrow_mut().tapes.take((item.digest, self.owner))?;
        Some(self.count_backward(call, tape))
    }

    /// The features of the items of one call, one after another, and their backward pass.
    pub fn features_with_tape(
        &self,
        params: &Params,
        call: &[Arc<Item>],
        recompute: bool,
    ) -> (Tensor, Tape<'static>) {
        let _phase = trace::phase("tower");
        let (output, tape) =
            self.count_forward(call).forward_with_tape(params, &borrowed(call), recompute);
        (output, self.count_backward(call, tape))
    }

    /// Each item's view of a matrix that has a row for each visual token of a call.
    pub fn split(call: &[Arc<Item>], rows: &Tensor) -> impl Iterator<Item = (Digest, Tensor)> {
        let lens = Vec::from_iter(call.iter().map(|item| item.ids.len() as i64));
        call.iter().map(|item| item.digest).zip(rows.split_with_sizes(lens, 0))
    }

    fn count_forward(&self, call: &[Arc<Item>]) -> Rc<dyn Tower> {
        self.shared.borrow_mut().passes.forward += call.len() as u64;
        self.tower.clone().expect("only a model with a tower places items")
    }

    fn count_backward(&self, call: &[Arc<Item>], tape: Tape<'static>) -> Tape<'static> {
        let (shared, count) = (self.shared.clone(), call.len() as u64);
        Box::new(move |params: &mut Params, gradient: &Tensor| {
            let _phase = trace::phase("tower");
            shared.borrow_mut().passes.backward += count;
            tape(params, gradient);
        })
    }
}

fn borrowed(items: &[Arc<Item>]) -> Vec<&Item> {
    items.iter().map(Arc::as_ref).collect()
}

pub fn item_tokens(items: &[Arc<Item>]) -> usize {
    items.iter().map(|item| item.ids.len()).sum()
}

/// Cuts items into calls of the tower. On a CPU each is alone, so that not one bit of its features
/// depends on what else a pass shows or the cache lacks.
pub fn calls<'a>(
    params: &Params,
    mut items: &'a [Arc<Item>],
) -> impl Iterator<Item = &'a [Arc<Item>]> + use<'a> {
    let most = if Gpu::current(params.options().1).is_some() { CALL_TOKENS } else { 0 };
    std::iter::from_fn(move || {
        let mut tokens = 0;
        let fitting = items.iter().take_while(|item| {
            tokens += item.ids.len();
            tokens <= most
        });
        items.split_off(..fitting.count().max(1))
    })
}
