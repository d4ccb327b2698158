//! The sampler on real kernels, for models with windows and states, against a pass with no cache.

use ferl_kernels::Segment;
use ferl_model::{Input, Packed, paged_hidden_states};
use ferl_params::TensorOptions;
use serde_json::{Value, json};
use tch::{Device, Kind, Tensor};

use super::*;
use crate::timing::{random_model, request};

const VOCABULARY: usize = 50;

fn model(fields: &Value, kind: Kind) -> Model {
    let mut config = json!({
        "vocab_size": VOCABULARY, "hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 3,
        "num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 8,
    });
    config.as_object_mut().unwrap().extend(fields.as_object().unwrap().clone());
    let folder = tempfile::tempdir().unwrap();
    std::fs::write(folder.path().join("config.json"), config.to_string()).unwrap();
    random_model(folder.path(), TensorOptions { kind, device: Device::Cpu }).unwrap()
}

fn configs() -> Vec<Value> {
    let layers = ["sliding_attention", "full_attention", "sliding_attention"];
    vec![
        json!({"model_type": "mistral", "sliding_window": 20}),
        json!({"model_type": "qwen3", "use_sliding_window": true, "sliding_window": 33, "layer_types": layers}),
        json!({
            "model_type": "qwen3_5_text", "full_attention_interval": 2, "linear_num_key_heads": 1,
            "linear_num_value_heads": 2, "linear_key_head_dim": 4, "linear_value_head_dim": 6,
        }),
    ]
}

/// The final hidden states of one sequence, as the learner computes them.
fn without_cache(model: &Model, tokens: &[u32]) -> Tensor {
    let rows = Vec::from_iter(0..tokens.len() as u32);
    let input = Input { tokens: tokens.to_vec(), positions: rows.clone(), outputs: rows };
    let segments = [Segment { rows: 0..tokens.len(), prefix: Vec::new() }];
    model.forward(&input.upload(Device::Cpu), &mut Packed::new(&model.params, &segments))
}

/// How far each of a response's log-probs is from that of a pass with no cache.
fn errors(model: &Model, prompt: &[u32], done: &Completion) -> Tensor {
    let hidden = without_cache(model, &[prompt, &done.tokens].concat());
    let hidden = hidden.narrow(0, prompt.len() as i64 - 1, done.tokens.len() as i64);
    let all = Logits::default().of(model, &hidden).log_softmax(1, Kind::Float);
    let ids = Vec::from_iter(done.tokens.iter().map(|&id| i64::from(id)));
    let chosen = all.gather(1, &ferl_tensor::vector(&ids, Device::Cpu).unsqueeze(1), false);
    (chosen.view(-1) - ferl_tensor::vector(&done.log_probs, Device::Cpu)).abs()
}

fn drain(sampler: &mut Sampler, model: &Model) -> Vec<Completion> {
    let (mut logits, mut completions) = (Logits::default(), Vec::new());
    while !sampler.is_idle() {
        completions.extend(sampler.advance(model, &mut logits).unwrap());
    }
    completions.sort_by_key(|done| (done.request, done.sample));
    completions
}

/// Two groups of four under one system prompt, and then two more turns of each episode. One turn
/// in three rewrites the reply before it. Returns each prompt with its response.
fn episodes(model: &Model, limits: SamplerLimits) -> Vec<(Vec<u32>, Completion)> {
    let text = |seed, len| request(seed, len, 1, VOCABULARY).prompt;
    let turn = |id, prompt: Vec<u32>, samples, continues| {
        let random = request(id, 1, 12, VOCABULARY);
        let streams = (0..samples).map(|index| random.streams[0].child(index)).collect();
        Generate { prompt: prompt.into(), streams, keep: true, continues, ..random }
    };
    let first = |id| turn(id, [text(99, 70), text(id, 30)].concat(), 4, None);
    let (mut sampler, mut requests, mut all) =
        (Sampler::new(limits), vec![first(0), first(1)], vec![]);
    for _ in 0..3 {
        requests.iter().for_each(|request| sampler.submit(request.clone()).unwrap());
        let earlier = std::mem::take(&mut requests);
        for done in drain(&mut sampler, model) {
            let prompt = &earlier.iter().find(|it| it.id == done.request).unwrap().prompt;
            let (id, mut next) = (all.len() as u64 + 2, [&prompt[..], &done.tokens].concat());
            next.truncate(if id % 3 == 0 { prompt.len() - 2 } else { next.len() });
            next.extend(text(id, 25).iter());
            requests.push(turn(id, next, 1, Some((done.request, done.sample))));
            all.push((prompt.to_vec(), done));
        }
    }
    all
}

#[test]
fn forks_turns_evictions_and_reused_blocks_give_what_no_cache_gives() {
    let ample = SamplerLimits {
        max_sequences: 8,
        max_prefill_tokens: 500,
        kv_blocks: 100,
        resident_sequences: 40,
    };
    let tight =
        SamplerLimits { max_prefill_tokens: 23, kv_blocks: 12, resident_sequences: 3, ..ample };
    for config in configs() {
        let model = model(&config, Kind::Float);
        let [ample, tight] = [ample, tight].map(|limits| episodes(&model, limits));
        for ((prompt, done), (_, evicted)) in ample.iter().zip(&tight) {
            assert!(errors(&model, prompt, done).max().double_value(&[]) < 1e-4, "{config}");
            assert_eq!((&done.tokens, &done.log_probs), (&evicted.tokens, &evicted.log_probs));
        }
        let [ample, tight] =
            [ample, tight].map(|it| it.iter().map(|it| it.1.computed).sum::<usize>());
        assert!(ample < tight, "{config}: {ample} and {tight} tokens");
    }
}

#[test]
fn given_tokens_in_the_cache_give_what_no_cache_gives() {
    let tokens = request(0, 120, 1, VOCABULARY).prompt;
    let (prompt, continuations) = (&tokens[..45], [&tokens[45..75], &tokens[75..80], &[]]);
    for config in configs() {
        let model = model(&config, Kind::Float);
        for (hidden, rest) in
            paged_hidden_states(&model, prompt, &continuations, 19).iter().zip(continuations)
        {
            let expected = without_cache(&model, &[prompt, rest].concat());
            assert!(hidden.allclose(&expected, 1e-4, 1e-4, false), "{config}");
        }
    }
}
