//! ferl's side of the start-up check: one small training step, on the CPU in f32.

use std::path::Path;
use std::sync::Arc;

use ferl_algo::MiniBatch;
use ferl_base::{Purpose, Result, Stream};
use ferl_kernels::BLOCK_TOKENS;
use ferl_media::{FIRST_VISUAL, Item, Layout, Modality, Source};
use ferl_protocol::{
    Completion, Device, Generate, Load, ModelFolder, Offload, Optimiser, Output, PassLimits,
    Precision, Rank, Report, Role, SamplerLimits, SamplingParams, Score, Sequence, Side,
    TowerCaches, Update, Worker, WorkerSpec,
};
use serde::Serialize;

use crate::local::LocalWorker;

/// Prompts are prefilled in several chunks, none of them a whole number of KV blocks.
const SAMPLER: SamplerLimits = SamplerLimits {
    max_sequences: 8,
    max_prefill_tokens: 27,
    kv_blocks: 256,
    resident_sequences: 8,
};
const SAMPLES: u64 = 2;

pub struct Trial {
    pub prompts: Vec<Vec<u32>>,
    /// Each with its tower's inputs. They take the prompts' placeholders in order.
    pub images: Vec<(Layout, Vec<u8>)>,
    /// The ids that are never sampled.
    pub unsampled: Vec<u32>,
}

/// A sampled response, with its log-probs from the sampler and from the learner.
#[derive(Debug, Serialize)]
pub struct TrialResponse {
    /// The index of its prompt.
    pub prompt: u64,
    pub tokens: Vec<u32>,
    pub paged: Vec<f32>,
    pub packed: Vec<f32>,
}

/// Samples responses, scores them, and takes a supervised step on them.
/// In the role's folder that it then writes to `saved`, each first moment is the gradient.
pub fn trial(model: ModelFolder, saved: &Path, trial: Trial) -> Result<Vec<TrialResponse>> {
    let Trial { mut prompts, images, unsampled } = trial;
    let items = give_visual_ids(&mut prompts, images);
    let visual_tokens: usize = items.iter().map(|item| item.ids.len()).sum();
    let kv_blocks = SAMPLER.kv_blocks + visual_tokens / BLOCK_TOKENS;
    let worker: &mut dyn Worker = &mut LocalWorker::new(&WorkerSpec {
        rank: Rank::ALONE,
        side: Side::Both,
        device: Device::Cpu,
        precision: Precision::Float32,
        threads: tch::get_num_threads() as usize,
        tower_caches: TowerCaches { features: u64::MAX, tapes: 0 },
        sampler: SamplerLimits { kv_blocks, ..SAMPLER },
        predicted: None,
    });
    worker.load(Box::new(Load { padding_ids: unsampled, ..actor(model) }))?;
    items.into_iter().try_for_each(|item| worker.add_media(Arc::new(item)))?;
    let completions = sample(worker, &prompts)?;
    let sequences = Vec::from_iter(completions.iter().map(|completion| {
        let prompt = &prompts[completion.request as usize];
        Sequence::new(prompt[..].into(), completion.tokens[..].into())
    }));
    let score = Score { role: Role::Actor, sequences: sequences.clone(), temperature: 1.0 };
    let scores = worker.score(score)?;
    worker.update(Box::new(supervised_step(sequences)))?;
    worker.save(Role::Actor, saved.to_owned())?;
    let responses = completions.into_iter().zip(scores).map(|(completion, scores)| TrialResponse {
        prompt: completion.request,
        tokens: completion.tokens,
        paged: completion.log_probs,
        packed: scores.values,
    });
    Ok(responses.collect())
}

fn give_visual_ids(prompts: &mut [Vec<u32>], images: Vec<(Layout, Vec<u8>)>) -> Vec<Item> {
    let mut first = FIRST_VISUAL;
    Vec::from_iter(images.into_iter().map(|(layout, tensors)| {
        let ids = first..first + layout.visual_tokens();
        first = ids.end;
        let placeholders = prompts.iter_mut().flatten().filter(|id| **id == layout.placeholder);
        placeholders.zip(ids.clone()).for_each(|(placeholder, id)| *placeholder = id);
        let digest = Source::image(tensors.clone()).digest();
        Item { digest, modality: Modality::Image, ids, layout, tensors }
    }))
}

fn actor(folder: ModelFolder) -> Load {
    Load {
        role: Role::Actor,
        folder,
        base_model: String::new(),
        output: Output::Tokens,
        padding_ids: Vec::new(),
        lora: None,
        adapter: None,
        random: Stream::new(0, Purpose::Initialisation),
        file_bytes: ferl_protocol::FILE_BYTES,
        trained: true,
        freeze_routers: false,
        freeze_tower: false,
        shares_with: None,
        resume: None,
        limits: PassLimits::NONE,
        offload: Offload::NONE,
    }
}

/// In the order of the prompts, whose responses each have another length.
fn sample(worker: &mut dyn Worker, prompts: &[Vec<u32>]) -> Result<Vec<Completion>> {
    let requests = (0..).zip(prompts).map(|(id, prompt)| Generate {
        id,
        prompt: prompt[..].into(),
        params: SamplingParams {
            temperature: 1.0,
            top_k: None,
            top_p: 1.0,
            max_tokens: 13 - 2 * (id as usize % 4),
            stop_tokens: Vec::new(),
        },
        streams: (0..SAMPLES).map(|n| Stream::new(id, Purpose::Sampling).child(n)).collect(),
        report: Report::Completions,
        keep: false,
        continues: None,
    });
    worker.submit(requests.collect())?;
    let mut completions = Vec::new();
    while completions.len() < prompts.len() * SAMPLES as usize {
        completions.extend(worker.advance()?);
    }
    completions.sort_by_key(|completion| (completion.request, completion.sample));
    Ok(completions)
}

fn supervised_step(sequences: Vec<Sequence>) -> Update {
    let masks = sequences.iter().map(|sequence| vec![true; sequence.response.len()]);
    let MiniBatch { objective, rows, .. } = MiniBatch::supervised(masks.collect());
    Update {
        role: Role::Actor,
        rows: sequences.into_iter().zip(rows.into_iter().map(|(_, tokens)| tokens)).collect(),
        objective,
        balance_coefficient: 0.0,
        temperature: 1.0,
        optimiser: Optimiser {
            learning_rate: 0.0,
            betas: (0.0, 0.0),
            weight_decay: 0.0,
            max_gradient_norm: f64::INFINITY,
        },
        is_last: true,
    }
}
