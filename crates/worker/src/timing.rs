//! Times decoding for `ferl gpu-check`, in bf16 on random values. The caller has entered the GPU.

use std::path::Path;
use std::rc::Rc;
use std::time::Instant;

use ferl_base::{Error, Purpose, Result, Stream};
use ferl_kernels::cuda::Gpu;
use ferl_kernels::{BLOCK_TOKENS, Heads, KvBlocks, PagedPass, Span};
use ferl_model::{Families, Model};
use ferl_params::{Params, ProcessGroups, TensorOptions};
use ferl_protocol::{Generate, Output, Rank, Report, SamplerLimits, SamplingParams};
use tch::{Device, Kind, Tensor};

use crate::logits::Logits;
use crate::sampler::Sampler;

/// The passes before and after those that are timed: graphs are captured, and the queue drains.
const UNTIMED_PASSES: usize = 4;
const REPLAYS: usize = 10;

/// Sequences that share no tokens.
#[derive(Clone, Copy)]
pub struct Batch {
    pub rows: usize,
    /// The tokens of each sequence.
    pub context: usize,
}

/// The mean seconds from one steady pass of the sampler to the next, with the host's work.
/// `folder` needs only a `config.json`.
pub fn decode_pass(
    gpu: &Rc<Gpu>,
    device: Device,
    folder: &Path,
    batch: Batch,
    passes: usize,
) -> Result<f64> {
    let model = random_model(folder, TensorOptions { device, kind: Kind::BFloat16 })?;
    model.heads().into_iter().try_for_each(|heads| gpu.verify(Kind::BFloat16, heads))?;

    let max_tokens = passes + 2 * UNTIMED_PASSES;
    let mut sampler = Sampler::new(SamplerLimits {
        max_sequences: batch.rows,
        max_prefill_tokens: batch.rows * batch.context,
        // The scheduler wants a spare block for each sequence that it starts.
        kv_blocks: batch.rows * ((batch.context + max_tokens).div_ceil(BLOCK_TOKENS) + 1),
        resident_sequences: batch.rows,
    });
    for id in 0..batch.rows as u64 {
        sampler.submit(request(id, batch.context, max_tokens, model.output_width()))?;
    }
    sampler.skip_prefill(&model)?;

    let (mut logits, mut ends) = (Logits::default(), Vec::new());
    while !sampler.is_idle() {
        // A sequence that had to wait for blocks would make the passes look fast.
        if ends.len() > max_tokens + UNTIMED_PASSES {
            let cause = "the sequences did not all fit in the KV pool";
            return Err(Error::new("gpu-check", cause, "stop whatever else uses this GPU"));
        }
        sampler.advance(&model, &mut logits)?;
        ends.push(Instant::now());
    }
    Ok((ends[UNTIMED_PASSES + passes] - ends[UNTIMED_PASSES]).as_secs_f64() / passes as f64)
}

/// A model of random weights, from a `config.json` alone.
pub(crate) fn random_model(folder: &Path, options: TensorOptions) -> Result<Model> {
    let folder = Families::NATIVE.open(folder, &Default::default())?;
    let mut params =
        Params::new(&folder, Output::Tokens, None, ProcessGroups::unconnected(Rank::ALONE));
    params.randomise(options);
    Ok(Model { params, backbone: Families::NATIVE.backbone(&folder)?, tower: None })
}

/// One response to a random prompt.
pub(crate) fn request(
    id: u64,
    prompt_tokens: usize,
    max_tokens: usize,
    vocabulary: usize,
) -> Generate {
    let random = Stream::new(id, Purpose::Initialisation);
    Generate {
        id,
        prompt: (0..prompt_tokens as u64).map(|i| random.below(i, vocabulary) as u32).collect(),
        params: SamplingParams {
            temperature: 1.0,
            top_k: None,
            top_p: 1.0,
            max_tokens,
            stop_tokens: Vec::new(),
        },
        streams: vec![random.child(0)],
        report: Report::Completions,
        keep: false,
        continues: None,
    }
}

/// The seconds of one layer's attention for one new token of each sequence: ferl's, which also
/// stores that token, and torch's. Both go through `layers` caches in turn.
pub fn attention(
    gpu: &Rc<Gpu>,
    device: Device,
    heads: Heads,
    layers: usize,
    batch: Batch,
) -> Result<(f64, f64)> {
    gpu.verify(Kind::BFloat16, heads)?;
    let ours = paged_attention(gpu, device, heads, layers, batch);
    gpu.empty_cache();
    let theirs = torch_attention(gpu, device, heads, layers, batch);
    Ok((ours / layers as f64, theirs / layers as f64))
}

fn paged_attention(gpu: &Gpu, device: Device, heads: Heads, layers: usize, batch: Batch) -> f64 {
    let blocks_of_each = batch.context.div_ceil(BLOCK_TOKENS);
    let blocks = Vec::from_iter(0..(batch.rows * blocks_of_each) as u32);
    let mut cache = KvBlocks::new(blocks.len(), layers, heads, (Kind::BFloat16, device));
    cache.randomise();
    let span = |blocks| Span { positions: batch.context - 1..batch.context, blocks };
    let spans = Vec::from_iter(blocks.chunks(blocks_of_each).map(span));
    let pass = PagedPass::new(&cache, &spans);
    let qkv = noise(&[batch.rows, heads.qkv_width()], device);
    replay_seconds(gpu, device, || {
        (0..layers).for_each(|layer| drop(pass.attend(&qkv, &mut cache, layer)));
    })
}

fn torch_attention(gpu: &Gpu, device: Device, heads: Heads, layers: usize, batch: Batch) -> f64 {
    let q = noise(&[batch.rows, heads.query, 1, heads.width], device);
    let cached = || noise(&[batch.rows, heads.key_value, batch.context, heads.width], device);
    let caches = Vec::from_iter((0..layers).map(|_| (cached(), cached())));
    let attend = |(k, v): &(Tensor, Tensor)| {
        Tensor::scaled_dot_product_attention(&q, k, v, None::<Tensor>, 0.0, false, None, true)
    };
    replay_seconds(gpu, device, || caches.iter().map(attend).for_each(drop))
}

fn noise(size: &[usize], device: Device) -> Tensor {
    let size = Vec::from_iter(size.iter().map(|&len| len as i64));
    ferl_tensor::empty(size, (Kind::BFloat16, device)).normal_(0.0, 1.0)
}

/// The seconds of `work` as a CUDA graph, which leaves out the host's time to launch small kernels.
fn replay_seconds(gpu: &Gpu, device: Device, work: impl FnMut()) -> f64 {
    let (graph, value) = (gpu.capture(work), noise(&[1], device));
    let round = || {
        let start = Instant::now();
        (0..REPLAYS).for_each(|_| graph.replay());
        // Reading a value waits for the device.
        value.double_value(&[0]);
        start.elapsed().as_secs_f64() / REPLAYS as f64
    };
    round().min(round())
}
