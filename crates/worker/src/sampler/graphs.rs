//! Decoding as CUDA graphs, from the last pass's tokens through the head to the next tokens.

use std::collections::BTreeMap;
use std::rc::Rc;

use ferl_kernels::cuda::{Gpu, Graph, Kernel};
use ferl_model::{Cache, Model};
use ferl_protocol::Axis;
use tch::Tensor;

use super::draw::{Padding, draw};
use super::inputs::HostInputs;
use super::routes::routed_tokens;
use super::staging::Staging;
use crate::logits::Logits;

/// Larger passes are padded to a multiple of this many rows.
const ROW_STEP: usize = 128;

/// The rows of the graph that runs a pass of `rows`. There are few sizes, since each is captured
/// anew for every KV pool. Small passes take as long as reading the weights does, so their padding
/// is free.
pub fn padded_rows(rows: usize) -> usize {
    if rows <= ROW_STEP { rows.next_power_of_two().max(8) } else { rows.next_multiple_of(ROW_STEP) }
}

/// What every pass reads and writes. Its addresses are in the graphs, so it outlives them.
pub struct State {
    pub cache: Cache,
    /// f32 [rows, 3]: what the last pass drew, from row 0 on.
    pub sampled: Tensor,
    pub padding: Padding,
}

pub struct Graphs {
    gpu: Rc<Gpu>,
    /// The most rows of a graph, whose logits are one chunk.
    pub max_rows: usize,
    /// The graphs, by their number of rows. None is dropped before the others: torch may free
    /// cuBLAS's workspace, which they all use, with any one of them.
    captured: BTreeMap<usize, Captured>,
}

pub struct Captured {
    graph: Graph,
    /// The graph's inputs on the GPU, which each replay overwrites first.
    input_buffer: Tensor,
    /// A view of the worker's logits buffer, which keeps that buffer alive.
    pub logits: Tensor,
    pub routes: Option<Tensor>,
}

impl Graphs {
    /// `None` if a pass cannot be captured: a plain twin or the backbone waits for the host, or tensor
    /// parallelism's collectives are not recorded.
    pub fn new(gpu: &Rc<Gpu>, model: &Model, max_sequences: usize) -> Option<Self> {
        let max_rows = Logits::rows_at_once(model) / ROW_STEP * ROW_STEP;
        let is_alone = model.process_groups().size(Axis::Tensor) == 1;
        let is_trusted = gpu.trusts(Kernel::Graph) && gpu.trusts(Kernel::Sample);
        (is_trusted && is_alone && model.backbone.can_be_captured(&model.params)).then(|| Self {
            gpu: gpu.clone(),
            max_rows: max_rows.min(padded_rows(max_sequences)),
            captured: BTreeMap::new(),
        })
    }

    /// Uploads a pass of `rows`, and launches it. Its draws replace the first of `state.sampled`.
    /// Returns its logits [rows, V] and its routes, valid until the next pass.
    pub fn replay(
        &mut self,
        (model, logits): (&Model, &mut Logits),
        state: &mut State,
        (inputs, rows): (&HostInputs, usize),
        staging: &mut Staging,
    ) -> &Captured {
        let words = inputs.words();
        let captured = self.captured.entry(rows).or_insert_with(|| {
            // The logits buffer is allocated once, and on this stream rather than the capture's.
            let _ = logits.reserve(model, self.max_rows);
            Captured::new(&self.gpu, model, logits, state, rows)
        });
        staging.upload(&captured.input_buffer, &words);
        captured.graph.replay();
        captured
    }
}

impl Captured {
    fn new(gpu: &Gpu, model: &Model, logits: &mut Logits, state: &mut State, rows: usize) -> Self {
        let State { cache, sampled, padding } = state;
        // A capture begins with a real run. That is of padding, since a recurrent state must not
        // take a token twice, and it draws over the tokens that the replay must be fed.
        let first = HostInputs::new(&[], &[], rows, cache.describe_padding(rows));
        let input_buffer = ferl_tensor::vector(&first.words(), sampled.device());
        let inputs = first.views(&input_buffer);
        let mut pass = cache.decode_pass(&inputs.groups).expect("the runner has found the kernels");
        let fed = sampled.copy();
        let (mut own_logits, mut routes) = (Tensor::new(), None);
        // While it captures, torch cannot free the memory that it has cached.
        gpu.empty_cache();
        let graph = gpu.capture(|| {
            let input = inputs.for_model(sampled);
            let hidden = model.forward(&input, &mut pass);
            routes = routed_tokens(&input);
            own_logits = logits.of(model, &hidden);
            let drawn = draw(model.process_groups(), &own_logits, &inputs.draws, padding);
            sampled.narrow(0, 0, drawn.size()[0]).copy_(&drawn);
        });
        sampled.copy_(&fed);
        Self { graph, input_buffer, logits: own_logits, routes }
    }
}
