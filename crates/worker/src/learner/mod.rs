//! Scoring and gradients over packed sequences.

mod budget;
mod head;
mod optimiser;
mod pack;
mod routers;
mod softmax;

use std::ops::Range;
use std::rc::Rc;

use ferl_algo::{empty_tally, evaluate};
use ferl_base::Result;
use ferl_kernels::{Qkv, Recurrence, TokenGradient};
use ferl_model::{DeviceInput, Mixer, Model, Packed, Routers};
use ferl_protocol::{
    Axis, BackboneKind, PassLimits, RouteTree, Score, Scores, Sequence, Tally, TokenData, Update,
};
use tch::Tensor;

use self::head::{HeadPass, rows_of};
pub use self::optimiser::Adamw;
use self::pack::{Pack, packs};
use self::routers::ExpertLoad;
use crate::logits::Logits;
use crate::offload::Offloaded;
use crate::oom::catch_oom;

/// Scores the request's sequences, a micro-batch at a time, and adds their routes to any `routes`.
pub fn score(
    model: &Model,
    offloaded: &mut Offloaded,
    logits: &mut Logits,
    limits: &mut PassLimits,
    request: &Score,
    mut routes: Option<&mut RouteTree>,
) -> Vec<Scores> {
    offloaded.allocate_weights();
    let trimmed = model.ignored_pad().map(|pad| {
        Vec::from_iter(request.sequences.iter().map(|text| without_trailing(pad, text)))
    });
    let sequences: Vec<_> = trimmed.as_ref().unwrap_or(&request.sequences).iter().collect();
    let mut scores = Vec::new();
    for_each_pack(model, limits, &sequences, |pack| {
        let routers = Rc::new(routers::replaying(model, pack));
        let hidden = forward(model, offloaded, pack, &routers);
        let all =
            HeadPass::forward(model, logits, hidden, &pack.targets, request.temperature).scores;
        if let Some(tree) = &mut routes {
            routers::record(pack, &routers, tree);
        }
        scores.extend(pack.responses.iter().map(|rows| all.slice(rows.clone())));
    });
    scores
}

/// Runs a `pass` without gradients on each micro-batch. If one runs out of memory, `limits` are
/// lowered for the rest of the run, and its sequences are packed anew.
fn for_each_pack(
    model: &Model,
    limits: &mut PassLimits,
    mut sequences: &[&Sequence],
    mut pass: impl FnMut(&Pack),
) {
    while !sequences.is_empty() {
        for pack in packs(sequences, budget::for_scoring(model, *limits)) {
            if let Err(oom) = catch_oom(|| pass(&pack)) {
                oom.lower_limits(model, &pack, limits, false);
                break;
            }
            sequences = &sequences[pack.responses.len()..];
        }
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
    DeviceInput { routers: routers.clone(), ..pack.input.upload(model.options().1) }
}

/// The final hidden states [outputs, D], without a tape.
fn forward(model: &Model, offloaded: &mut Offloaded, pack: &Pack, routers: &Rc<Routers>) -> Tensor {
    let (mixer, input) =
        (Packed::new(&model.params, &pack.segments), input_of(model, pack, routers));
    // Only a native backbone is sure to call its mixer once in each layer.
    let is_native = model.spec().backbone == BackboneKind::Native;
    offloaded.before_layer(if is_native { 0 } else { model.spec().layers() });
    model.forward(&input, &mut Prefetching { mixer, offloaded })
}

/// Gives the model the gradient of the loss on every replica's rows. Returns the tally of this
/// replica's rows, and the gradient's norm.
///
/// A replica that runs out of memory lowers its `limits` for good, and then all start again.
pub fn accumulate(
    model: &mut Model,
    offloaded: &mut Offloaded,
    logits: &mut Logits,
    limits: &mut PassLimits,
    update: &Update,
) -> Result<(Tally, f64)> {
    offloaded.before_update();
    let mut load = ExpertLoad::new(model);
    if update.balance_coefficient != 0.0 {
        // The loss reads each expert's share of the whole mini-batch, so a pass must count it first.
        let sequences = Vec::from_iter(update.rows.iter().map(|(sequence, _)| sequence));
        for_each_pack(model, limits, &sequences, |pack| {
            let routers = load.routers(model, pack);
            drop(forward(model, offloaded, pack, &routers));
            load.add(&routers);
        });
        load.balance(model, update.balance_coefficient);
    }
    model.params.begin_gradients();
    loop {
        load.reset();
        match try_to_accumulate(model, offloaded, logits, limits, update, &mut load)? {
            Some(mut tally) => {
                let norm = model.params.finish_gradients();
                load.report(model, update.role.name(), &mut tally);
                return Ok((tally, norm));
            }
            None => model.params.discard_gradients(),
        }
    }
}

/// Accumulates the gradient over this replica's micro-batches. `None` if any replica ran out of
/// memory.
fn try_to_accumulate(
    model: &mut Model,
    offloaded: &mut Offloaded,
    logits: &mut Logits,
    limits: &mut PassLimits,
    update: &Update,
    load: &mut ExpertLoad,
) -> Result<Option<Tally>> {
    let (sequences, targets): (Vec<_>, Vec<_>) =
        update.rows.iter().map(|(sequence, tokens)| (sequence, tokens)).unzip();
    let (mut targets, mut tally) = (&targets[..], empty_tally(&update.objective));
    let (fitting, recompute) = budget::for_training(model, *limits, &sequences);
    for pack in packs(&sequences, fitting) {
        if agree(model, Next::Pass) == Next::Restart {
            return Ok(None);
        }
        let targets =
            targets.split_off(..pack.responses.len()).expect("a target for each response");
        let learn = || -> Result<()> {
            let routers = load.routers(model, &pack);
            let input = input_of(model, &pack, &routers);
            let (hidden, tape) = model.forward_with_tape(input, &pack.segments, recompute);
            load.add(&routers);
            let d_hidden = learn_head(model, logits, &pack, &hidden, targets, update, &mut tally)?;
            offloaded.start_optimiser_upload();
            model.backward(tape, &d_hidden);
            Ok(())
        };
        match catch_oom(learn) {
            Ok(learned) => learned?,
            Err(oom) => {
                oom.lower_limits(model, &pack, limits, !recompute);
                model.params.skip_backward();
                agree(model, Next::Restart);
                return Ok(None);
            }
        }
    }
    loop {
        match agree(model, Next::Finish) {
            Next::Finish => return Ok(Some(tally)),
            Next::Pass => model.params.skip_backward(),
            Next::Restart => return Ok(None),
        }
    }
}

/// What a replica needs to do next. Where replicas differ, the later variant wins.
#[derive(Clone, Copy, PartialEq)]
enum Next {
    Finish,
    Pass,
    Restart,
}

/// The next move of all replicas. They have different numbers of micro-batches, so they agree
/// before each.
fn agree(model: &Model, own: Next) -> Next {
    let needs = model.process_groups().all_gather_scalars(Axis::Data, &[f64::from(own as u8)]);
    [Next::Finish, Next::Pass, Next::Restart][needs.into_iter().fold(0.0, f64::max) as usize]
}

/// Evaluates the loss on the final `hidden` states [outputs, D], and returns their gradient.
fn learn_head(
    model: &mut Model,
    logits: &mut Logits,
    pack: &Pack,
    hidden: &Tensor,
    mut targets: &[&TokenData],
    Update { objective, temperature, .. }: &Update,
    tally: &mut Tally,
) -> Result<Tensor> {
    let d_hidden = hidden.empty_like();
    for responses in runs(&pack.responses, Logits::rows_at_once(model)) {
        let rows = responses[0].start..responses[responses.len() - 1].end;
        let head = HeadPass::forward(
            model,
            logits,
            rows_of(hidden, &rows),
            &pack.targets[rows.clone()],
            *temperature,
        );
        let targets = targets.split_off(..responses.len()).expect("a target for each response");
        let outputs = responses
            .iter()
            .map(|own| head.scores.slice(own.start - rows.start..own.end - rows.start));
        let evaluation = evaluate(objective, targets, &Vec::from_iter(outputs))?;
        tally.merge(evaluation.tally);
        let gradients = by_token(&evaluation.gradients);
        head.backward(model, logits, &gradients, &rows_of(&d_hidden, &rows));
    }
    Ok(d_hidden)
}

/// Whole responses, since a loss may look at all of one, in runs that fit one chunk of logits.
fn runs(mut responses: &[Range<usize>], most_rows: usize) -> impl Iterator<Item = &[Range<usize>]> {
    std::iter::from_fn(move || {
        let start = responses.first()?.start;
        let count = responses.partition_point(|rows| rows.end - start <= most_rows);
        responses.split_off(..count.max(1))
    })
}

fn by_token(gradients: &[Scores]) -> Vec<TokenGradient> {
    let tokens = gradients.iter().flat_map(|gradient| {
        gradient.values.iter().enumerate().map(|(token, &log_prob)| TokenGradient {
            log_prob,
            entropy: gradient.entropy.get(token).copied().unwrap_or(0.0),
        })
    });
    tokens.collect()
}
