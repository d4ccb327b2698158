//! Scoring and gradients over packed sequences.

mod budget;
mod context;
mod head;
mod lock_step;
mod optimiser;
mod pack;
mod routers;
mod softmax;
mod tower;

use std::rc::Rc;

use ferl_algo::empty_tally;
use ferl_base::Result;
use ferl_kernels::{Qkv, Recurrence};
use ferl_model::{DeviceInput, Mixer, Model, Packed, Routers};
use ferl_params::Params;
use ferl_protocol::{BackboneKind, PassLimits, RouteTree, Score, Scores, Sequence, Tally, Update};
use tch::Tensor;

use self::budget::Taping;
use self::head::{learn_head, score_head};
use self::lock_step::{Next, agree, any_in_step, is_in_lock_step};
pub use self::optimiser::Adamw;
use self::pack::{Pack, packs};
use self::routers::ExpertLoad;
use self::tower::TowerGradients;
use crate::logits::Logits;
use crate::offload::Offloaded;
use crate::oom::catch_oom;
use crate::visual::Encoder;

/// A loaded model, with all else that its passes use.
pub struct Learner<'a> {
    pub model: &'a mut Model,
    pub offloaded: &'a mut Offloaded,
    pub encoder: &'a Encoder,
    pub logits: &'a mut Logits,
    /// A pass that runs out of memory lowers them for the rest of the run.
    pub limits: &'a mut PassLimits,
    /// Runs after each micro-batch, for a driver that shares this thread.
    pub meanwhile: &'a mut dyn FnMut(),
}

/// What one attempt at a mini-batch's gradient sums over its micro-batches.
struct Sums<'a> {
    tally: Tally,
    load: &'a mut ExpertLoad,
    /// `None` if the tower gets no gradient.
    tower: Option<TowerGradients<'a>>,
    /// The number of the update's rows that have had their pass.
    rows: usize,
}

impl Learner<'_> {
    /// Scores the request's sequences, a micro-batch at a time, and adds their routes to any `routes`.
    pub fn score(
        &mut self,
        request: &Score,
        mut routes: Option<&mut RouteTree>,
    ) -> Result<Vec<Scores>> {
        self.offloaded.allocate_weights();
        let trimmed = self.model.ignored_pad().map(|pad| {
            Vec::from_iter(request.sequences.iter().map(|text| without_trailing(pad, text)))
        });
        let sequences: Vec<_> = trimmed.as_ref().unwrap_or(&request.sequences).iter().collect();
        let mut scores = Vec::new();
        self.for_each_pack(&sequences, |learner, pack| {
            let routers = Rc::new(routers::replaying(learner.model, pack));
            let hidden = learner.forward(pack, &routers)?;
            let Self { model, logits, .. } = learner;
            let all = score_head(model, logits, pack, &hidden, request.temperature);
            if let Some(tree) = routes.as_mut().filter(|_| !pack.is_idle()) {
                routers::record(model, pack, &routers, tree);
            }
            scores.extend(pack.responses.iter().map(|rows| all.slice(rows.clone())));
            Ok(())
        })?;
        Ok(scores)
    }

    /// Runs a `pass` without gradients on each micro-batch. If one runs out of memory, its sequences
    /// are packed anew. In lock-step, idle passes follow until every replica is done.
    fn for_each_pack(
        &mut self,
        mut sequences: &[&Sequence],
        mut pass: impl FnMut(&mut Self, &Pack) -> Result<()>,
    ) -> Result<()> {
        while !sequences.is_empty() {
            for pack in packs(sequences, budget::for_scoring(self.model, *self.limits)) {
                any_in_step(self.model, true);
                match catch_oom(|| pass(self, &pack)) {
                    Ok(passed) => passed?,
                    Err(oom) => {
                        self.encoder.shrink_cache();
                        oom.lower_limits(self.model, &pack, self.limits, None);
                        break;
                    }
                }
                sequences = &sequences[pack.responses.len()..];
                (self.meanwhile)();
            }
        }
        while any_in_step(self.model, false) {
            pass(self, &Pack::idle())?;
        }
        Ok(())
    }

    /// The final hidden states [outputs, D], without a tape.
    fn forward(&mut self, pack: &Pack, routers: &Rc<Routers>) -> Result<Tensor> {
        let Self { model, offloaded, encoder, .. } = self;
        let (mixer, mut input) =
            (Packed::new(&model.params, &pack.segments), input_of(model, pack, routers));
        // Only a native backbone is sure to call its mixer once in each layer.
        let is_native = model.spec().backbone == BackboneKind::Native;
        offloaded.before_layer(if is_native { 0 } else { model.spec().layers() });
        if let Some(rows) = pack.visual_rows(model, encoder)? {
            encoder.apply(&model.params, &rows, &mut input);
        }
        Ok(model.forward(&input, &mut Prefetching { mixer, offloaded }))
    }

    /// Gives the model the gradient of the loss on every replica's rows. Returns the tally of this
    /// replica's rows, and the gradient's norm.
    ///
    /// If any replica runs out of memory, all start again.
    pub fn accumulate(&mut self, update: &Update) -> Result<(Tally, f64)> {
        self.offloaded.before_update();
        let mut load = ExpertLoad::new(self.model);
        let sequences = Vec::from_iter(update.rows.iter().map(|(sequence, _)| sequence));
        if update.balance_coefficient != 0.0 {
            // The loss reads each expert's share of the whole mini-batch, so a pass must count it first.
            self.for_each_pack(&sequences, |learner, pack| {
                let routers = load.routers(learner.model, pack);
                drop(learner.forward(pack, &routers)?);
                load.add(&routers);
                Ok(())
            })?;
            load.balance(self.model, update.balance_coefficient);
        }
        self.model.params.begin_gradients();
        loop {
            load.reset();
            match self.try_to_accumulate(update, &sequences, &mut load)? {
                Some(mut tally) => {
                    let norm = self.model.params.finish_gradients();
                    load.report(self.model, update.role.name(), &mut tally);
                    return Ok((tally, norm));
                }
                None => self.model.params.discard_gradients(),
            }
        }
    }

    /// Accumulates the gradient over this replica's micro-batches. `None` if any replica ran out of
    /// memory.
    fn try_to_accumulate(
        &mut self,
        update: &Update,
        sequences: &[&Sequence],
        load: &mut ExpertLoad,
    ) -> Result<Option<Tally>> {
        let (fitting, recompute) = budget::for_training(self.model, *self.limits, sequences);
        let budget = || budget::for_tower(self.model, (fitting, recompute), sequences);
        let tower = match self.model.params.trains_tower() {
            true => TowerGradients::new(self.encoder, sequences, budget)?,
            false => None,
        };
        let tally = empty_tally(&update.objective);
        let mut sums = Sums { tally, load, tower, rows: 0 };
        for pack in packs(sequences, fitting) {
            if agree(self.model, Next::Pass) == Next::Restart {
                return Ok(None);
            }
            match catch_oom(|| self.learn(update, &pack, recompute, &mut sums)) {
                Ok(learned) => learned?,
                Err(oom) => {
                    let taping = match &sums.tower {
                        Some(tower) if tower.holds_tapes() => Taping::Tower,
                        _ if recompute => Taping::LayerInputs,
                        _ => Taping::All,
                    };
                    drop(sums);
                    self.encoder.shrink_cache();
                    oom.lower_limits(self.model, &pack, self.limits, Some(taping));
                    self.model.params.skip_backward();
                    agree(self.model, Next::Restart);
                    return Ok(None);
                }
            }
            (self.meanwhile)();
        }
        loop {
            match agree(self.model, Next::Finish) {
                Next::Finish => return Ok(Some(sums.tally)),
                Next::Pass if is_in_lock_step(self.model) => {
                    self.learn(update, &Pack::idle(), recompute, &mut sums)?;
                }
                Next::Pass => self.model.params.skip_backward(),
                Next::Restart => return Ok(None),
            }
        }
    }

    /// The forward and the backward pass of the update's next micro-batch.
    fn learn(
        &mut self,
        update: &Update,
        pack: &Pack,
        recompute: bool,
        sums: &mut Sums,
    ) -> Result<()> {
        let Self { model, offloaded, encoder, logits, .. } = self;
        let Sums { tally, load, tower, rows } = sums;
        let targets = update.rows[*rows..][..pack.responses.len()].iter();
        let targets = Vec::from_iter(targets.map(|(_, tokens)| tokens));
        *rows += targets.len();

        let routers = load.routers(model, pack);
        let mut input = input_of(model, pack, &routers);
        match (pack.visual_rows(model, encoder)?, tower.as_mut()) {
            (Some(visual), Some(tower)) => tower.apply(&model.params, visual, &mut input),
            (Some(visual), None) => encoder.apply(&model.params, &visual, &mut input),
            (None, _) => {}
        }
        let (hidden, backbone) = model.forward_with_tape(input, &pack.segments, recompute);
        load.add(&routers);
        let d_hidden = match pack.is_idle() {
            true => hidden.zeros_like(),
            false => learn_head(model, logits, pack, &hidden, &targets, update, tally)?,
        };
        offloaded.start_optimiser_upload();
        // The tower's turn is within the pass, so that all replicas count the same passes if it
        // runs out of memory.
        let tape = |params: &mut Params, d_hidden: &Tensor| {
            backbone(params, d_hidden);
            tower.iter_mut().for_each(|tower| tower.backward(params, *rows));
        };
        model.backward(Box::new(tape), &d_hidden);
        Ok(())
    }
}

/// transformers reads a classifier at the last token that is not the pad, or else at the first.
fn without_trailing(pad: u32, text: &Sequence) -> Sequence {
    let last = text.prompt.iter().rposition(|&id| id != pad).unwrap_or(0);
    Sequence { prompt: text.prompt[..=last].into(), ..text.clone() }
}

/// Has each layer's parked weights arrive while the layer before it computes.
struct Prefetching<'a> {
    mixer: Packed<'a>,
    offloaded: &'a mut Offloaded,
}

impl Mixer for Prefetching<'_> {
    fn attend(&mut self, layer: usize, qkv: Qkv) -> Tensor {
        self.offloaded.before_layer(layer + 1);
        self.mixer.attend(layer, qkv)
    }

    fn scan(&mut self, layer: usize, recurrence: Recurrence) -> Tensor {
        self.offloaded.before_layer(layer + 1);
        self.mixer.scan(layer, recurrence)
    }
}

fn input_of(model: &Model, pack: &Pack, routers: &Rc<Routers>) -> DeviceInput {
    DeviceInput { routers: routers.clone(), ..pack.own_input(model).upload(model.options().1) }
}
