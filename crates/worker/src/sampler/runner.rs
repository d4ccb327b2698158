//! The model runner: it holds the KV pool, and launches each scheduled batch without waiting for it.

use std::rc::Rc;

use ferl_kernels::cuda::Gpu;
use ferl_kernels::{Sampled, Span};
use ferl_model::{Cache, Model};
use ferl_protocol::{Alternatives, SamplerLimits};
use tch::{Kind, Tensor};

use super::cache_manager::BlockCopy;
use super::draw::{Padding, alternatives, draw};
use super::graphs::{Captured, Graphs, State, padded_rows};
use super::inputs::HostInputs;
use super::output::{Output, Row, Values};
use super::routes::{RouteRecorder, Run, routed_tokens};
use super::scheduler::{Batch, Sequence};
use super::staging::Staging;
use crate::logits::Logits;
use crate::machine;
use crate::memory::{Footprint, pool_blocks};
use crate::visual::{Encoder, VisualRows};

/// Before a larger KV pool is made, the heap is trimmed, so that the pool takes the place of the
/// last update's activations. A step that fills such a pool is long, so paging those in again costs
/// it little.
const LARGE_POOL_BYTES: u64 = 1 << 30;

pub struct ModelRunner {
    pub block_count: usize,
    /// The number of prompt tokens whose layers are being launched, which an out-of-memory error is
    /// blamed on.
    pub prefilling: usize,
    graphs: Option<Graphs>,
    state: State,
    encoder: Encoder,
    /// The row of `state.sampled` that holds each draw of the last pass.
    rows_of_draws: Vec<usize>,
    /// Whether the GPU has the kernels that decode from tables which stay on the device.
    can_decode: bool,
    gpu: Option<Rc<Gpu>>,
    /// Pinned buffers for reuse, from passes whose tokens have been read.
    spare_staging: Vec<Staging>,
}

/// Some of a batch's sequences, which go through the model together.
#[derive(Default)]
struct Part<'a> {
    sequences: Vec<&'a Sequence>,
    rows: Vec<Row>,
    /// Its [`routed_tokens`], once it is launched.
    routes: Option<Tensor>,
}

impl<'a> Part<'a> {
    /// The sequences' spans in each cache group.
    fn spans(&self, cache: &Cache) -> Vec<Vec<Span<'a>>> {
        let of_group = |group| self.sequences.iter().map(|sequence| sequence.span(group)).collect();
        (0..cache.group_count()).map(of_group).collect()
    }

    fn alternatives(&self) -> Vec<usize> {
        self.rows.iter().map(|row| row.alternatives).collect()
    }

    fn describe(&self, cache: &mut Cache, rows: usize) -> Vec<Vec<i64>> {
        let ids = Vec::from_iter(self.sequences.iter().map(|sequence| sequence.id));
        cache.describe(&self.spans(cache), &ids, rows)
    }
}

impl ModelRunner {
    pub fn new(
        model: &Model,
        limits: SamplerLimits,
        allows_graphs: bool,
        padding: &Padding,
        encoder: &Encoder,
    ) -> Self {
        let device = model.options().1;
        if Footprint::of(model).cache(model.spec()).bytes(limits) > LARGE_POOL_BYTES {
            machine::return_freed_memory();
        }
        let mut cache = Cache::new(&model.params, |reach| pool_blocks(reach, limits));
        let can_decode = cache.can_decode(device);
        let gpu = Gpu::current(device);
        let graphs = (gpu.as_ref().filter(|_| can_decode && allows_graphs))
            .and_then(|gpu| Graphs::new(gpu, model, limits.max_sequences));
        let rows = padded_rows(limits.max_sequences) as i64;
        let sampled = ferl_tensor::zeros([rows, 3], (Kind::Float, device));
        Self {
            block_count: limits.kv_blocks,
            prefilling: 0,
            graphs,
            state: State { cache, sampled, padding: padding.clone() },
            encoder: encoder.clone(),
            rows_of_draws: Vec::new(),
            can_decode,
            gpu,
            spare_staging: Vec::new(),
        }
    }

    pub fn release(mut self) {
        let Some(gpu) = self.gpu.take() else { return };
        // Reading a value waits for the stream. torch does not know that a replay uses the graphs'
        // memory there, since it was allocated on the stream of the capture.
        let _ = self.state.sampled.double_value(&[0, 0]);
        drop(self);
        gpu.empty_cache();
    }

    pub fn randomise_pool(&mut self) {
        self.state.cache.randomise();
    }

    /// Whether a pass may still be running when [`Self::execute`] returns.
    pub fn is_asynchronous(&self) -> bool {
        self.gpu.is_some()
    }

    /// Launches a batch, unless it is empty. Its tokens in flight are those of the last call.
    pub fn execute(
        &mut self,
        model: &Model,
        logits: &mut Logits,
        batch: &Batch,
        recorder: &mut RouteRecorder,
    ) -> Option<Output> {
        if batch.sequences.is_empty() {
            return None;
        }
        for &BlockCopy { group, from, to } in &batch.copies {
            self.state.cache.copy_block(group, from, to);
        }
        let (mut replayed, mut eager) = self.divide(model, batch);
        let mut staging = (self.gpu.as_ref())
            .map(|gpu| self.spare_staging.pop().unwrap_or_else(|| Staging::new(gpu)));

        // Prompts go first: a replayed row may share a block that one of them fills.
        let (chunks, later_alternatives) = self.run_eagerly(model, logits, &mut eager);
        let mut vectors = (staging.as_mut())
            .map_or_else(Vec::new, |staging| self.replay(model, logits, &mut replayed, staging));
        // Both parts took their input tokens from these rows, so they are overwritten only now.
        let mut filled = replayed.rows.len() as i64;
        for chunk in chunks {
            self.state.sampled.narrow(0, filled, chunk.size()[0]).copy_(&chunk);
            filled += chunk.size()[0];
        }
        vectors.insert(0, self.state.sampled.narrow(0, 0, filled).view(-1));
        vectors.extend(later_alternatives);
        let runs = recorder.runs(replayed.sequences.into_iter().chain(eager.sequences));
        if !runs.is_empty() {
            vectors.extend(replayed.routes.iter().chain(&eager.routes).map(|it| it.view(-1)));
        }
        Some(self.output(
            replayed.rows.into_iter().chain(eager.rows).collect(),
            runs,
            vectors,
            staging,
        ))
    }

    /// Waits for a pass, and gives its draws in the order of its batch.
    pub fn wait_for(
        &mut self,
        mut output: Output,
        recorder: &mut RouteRecorder,
    ) -> Vec<(Sampled, Alternatives)> {
        let drawn = output.read(recorder);
        if let Values::Downloading(staging) = output.values {
            self.spare_staging.push(staging);
        }
        drawn
    }

    /// Splits a batch into the sequences that a CUDA graph replays, and those that run eagerly.
    fn divide<'a>(&self, model: &Model, batch: &Batch<'a>) -> (Part<'a>, Part<'a>) {
        let max_rows = self.graphs.as_ref().map_or(0, |graphs| graphs.max_rows);
        let drawable = model.output_width() - self.state.padding.count();
        let (mut replayed, mut eager, mut draws) = (Part::default(), Part::default(), 0..);
        for &sequence in &batch.sequences {
            let is_replayed = sequence.is_decoding() && replayed.rows.len() < max_rows;
            let part = if is_replayed { &mut replayed } else { &mut eager };
            part.sequences.push(sequence);
            part.rows.extend(sequence.draws().zip(&mut draws).map(|(settings, draw)| Row {
                draw,
                alternatives: sequence.alternatives().min(drawable),
                temperature: settings.reported_temperature(),
            }));
        }
        (replayed, eager)
    }

    /// Leaves the part's draws in the first rows of `state.sampled`, and returns its alternatives.
    fn replay(
        &mut self,
        model: &Model,
        logits: &mut Logits,
        part: &mut Part,
        staging: &mut Staging,
    ) -> Vec<Tensor> {
        let (Some(graphs), count @ 1..) = (&mut self.graphs, part.rows.len()) else {
            return Vec::new();
        };
        let rows = padded_rows(count);
        let groups = part.describe(&mut self.state.cache, rows);
        let inputs = HostInputs::new(&part.sequences, &self.rows_of_draws, rows - count, groups);
        let Captured { logits, routes, .. } =
            graphs.replay((model, logits), &mut self.state, (&inputs, rows), staging);
        part.routes = routes.as_ref().map(|routes| routes.narrow(0, 0, count as i64));
        alternatives(logits, &self.state.sampled, &part.alternatives(), &self.state.padding)
    }

    /// Launches the part operator by operator. Returns its sampled rows, a chunk of logits at a
    /// time, and its alternatives.
    fn run_eagerly(
        &mut self,
        model: &Model,
        logits: &mut Logits,
        part: &mut Part,
    ) -> (Vec<Tensor>, Vec<Tensor>) {
        let (mut sampled, mut vectors) = (Vec::new(), Vec::new());
        if part.sequences.is_empty() {
            return (sampled, vectors);
        }
        let (hidden, draws) = self.forward(model, part);
        let (rows, padding) = (Logits::rows_at_once(model), &self.state.padding);
        let chunks = hidden.split(rows as i64, 0).into_iter().zip(draws.split(rows as i64, 0));
        for ((hidden, draws), counts) in chunks.zip(part.alternatives().chunks(rows)) {
            let logits = logits.whole(model, &hidden);
            let drawn = draw(model.process_groups(), &logits, &draws, padding);
            vectors.extend(alternatives(&logits, &drawn, counts, padding));
            sampled.push(drawn);
        }
        (sampled, vectors)
    }

    /// The final hidden state [N, D] and the settings [N, 4] of each of the part's draws.
    fn forward(&mut self, model: &Model, part: &mut Part) -> (Tensor, Tensor) {
        let prompts = part.sequences.iter().filter(|sequence| sequence.is_prefilling());
        self.prefilling = prompts.map(|sequence| sequence.planned.len()).sum();
        let State { cache, sampled, .. } = &mut self.state;
        // The tables on the device serve the graphs if there are any, and else a pass of no prompt.
        let is_described = self.can_decode && self.graphs.is_none() && self.prefilling == 0;
        let groups = if is_described { part.describe(cache, part.sequences.len()) } else { vec![] };
        let inputs = HostInputs::new(&part.sequences, &self.rows_of_draws, 0, groups)
            .upload(sampled.device());
        let mut input = inputs.for_model(&sampled.narrow(0, 0, self.rows_of_draws.len() as i64));
        let planned = part.sequences.iter().map(|it| (&it.placement, it.planned.clone()));
        if let Some(rows) = VisualRows::new(planned) {
            self.encoder.apply(&model.params, &rows, &mut input);
        }
        let spans = part.spans(cache);
        let mut pass = match is_described {
            true => cache.decode_pass(&inputs.groups).expect("the runner has found the kernels"),
            false => cache.pass(&spans),
        };
        let _decoding =
            self.gpu.as_deref().filter(|_| self.prefilling == 0).map(Gpu::begin_decoding);
        let hidden = model.forward(&input, &mut pass);
        self.prefilling = 0;
        part.routes = routed_tokens(&input);
        (hidden, inputs.draws)
    }

    /// Starts the one download of the `vectors`, and notes where the next pass finds each draw.
    fn output(
        &mut self,
        rows: Vec<Row>,
        runs: Vec<Run>,
        vectors: Vec<Tensor>,
        staging: Option<Staging>,
    ) -> Output {
        self.rows_of_draws.resize(rows.len(), 0);
        rows.iter().enumerate().for_each(|(index, row)| self.rows_of_draws[row.draw] = index);
        let values = match &vectors[..] {
            [sampled] => sampled.shallow_clone(),
            _ => Tensor::cat(&vectors, 0),
        };
        let values = match staging {
            Some(mut staging) => {
                staging.download(&values);
                Values::Downloading(staging)
            }
            None => Values::OnHost(values),
        };
        Output { rows, runs, values }
    }
}
