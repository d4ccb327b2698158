//! Responses that pause for an update, and go on under the new weights.

use ferl_protocol::{Completion, Generate, Request, RouteSource, Routes, SamplingParams, Score};

use super::families::{hybrid, write_random_model};
use super::sampling::{drain, request};
use super::toy_tower::{Gallery, vision_actor, write_vision_models};
use super::*;

const SAMPLES: usize = 3;

fn group(id: u64, prompt: &[u32], max_tokens: usize) -> Generate {
    let random = request(4 * id, SAMPLES as u64);
    let params = SamplingParams { max_tokens, stop_tokens: Vec::new(), ..random.params.clone() };
    Generate { id, prompt: prompt.into(), params, keep: true, ..random }
}

/// Samples until each response of a group has at least `tokens`.
fn sample_until(worker: &mut dyn Worker, tokens: usize) {
    let mut drawn = 0;
    while drawn < SAMPLES * tokens {
        assert!(worker.advance().unwrap().is_empty());
        drawn += worker.take_drawn().unwrap().tokens.len();
    }
}

fn large_update(load: &Load, prompt: &[u32]) -> Box<Update> {
    let mut large = update(load, vec![Sequence::new(prompt.into(), tokens(random(0), 9))]);
    large.optimiser.learning_rate = 0.1;
    large
}

fn log_probs(worker: &mut dyn Worker, sequence: Sequence) -> Vec<f32> {
    let score = Score { role: Role::Actor, sequences: vec![sequence], temperature: 1.0 };
    worker.score(score).unwrap().remove(0).values
}

/// A group that is paused after `pause_at` tokens, and one of the same prompt that is submitted
/// during the pause. Each token must have the log-prob of its version, and not that of the other.
fn sample_across_an_update(
    load: &Load,
    mesh: Mesh,
    (pause_at, max_tokens): (usize, usize),
) -> Vec<Completion> {
    let (mut worker, mut unchanged) = (start(mesh, load), start(Mesh::SINGLE, load));
    let [prompt, _] = [&mut worker, &mut unchanged].map(|worker| {
        let (mut gallery, has_tower) = (Gallery::NEW, load.folder.spec.tower.is_some());
        let start = if has_tower { gallery.add(worker.as_mut(), 0) } else { vec![3; 42] };
        [&start[..], &tokens(random(1), 23)].concat()
    });
    worker.publish(7).unwrap();
    worker.submit(vec![group(0, &prompt, max_tokens)]).unwrap();
    sample_until(worker.as_mut(), pause_at);
    worker.pause().unwrap();
    worker.submit(vec![group(1, &prompt, max_tokens)]).unwrap();
    worker.update(large_update(load, &prompt)).unwrap();
    worker.publish(8).unwrap();

    let (completions, streamed) = drain(worker.as_mut());
    assert_eq!(completions.len(), 2 * SAMPLES);
    assert_eq!(streamed.last().map(|token| token.weight_version), Some(8));
    for done in &completions {
        let sequence = Sequence::new(prompt[..].into(), done.tokens[..].into());
        let [old, new] =
            [&mut unchanged, &mut worker].map(|it| log_probs(it.as_mut(), sequence.clone()));
        assert_eq!((done.tokens.len(), done.weight_versions.len()), (max_tokens, max_tokens));
        assert!(old.iter().zip(&new).any(|(old, new)| (old - new).abs() > 0.1));
        for (at, (sampled, version)) in done.log_probs.iter().zip(&done.weight_versions).enumerate()
        {
            let expected = [old[at], new[at]][*version as usize - 7];
            assert!((sampled - expected).abs() < 2e-4, "{}: token {at}", load.folder.spec.family);
        }
    }
    completions
}

#[test]
fn a_paused_response_goes_on_with_the_rest_of_its_budget_and_nothing_of_the_old_weights() {
    let texts = [
        write_model("qwen3"),
        write_random_model(&json!({"model_type": "mistral", "sliding_window": 20})),
        write_random_model(&hybrid("qwen3_5_text", ["linear_attention", "full_attention"])),
    ];
    let [seeing, ..] = write_vision_models();
    let others = [with_lora(actor(&texts[0])), vision_actor(&seeing)];
    for load in texts.iter().map(actor).chain(others) {
        let completions = sample_across_an_update(&load, Mesh::SINGLE, (10, 16));
        let (paused, later) = completions.split_at(SAMPLES);
        let spanning = [&[7; 10][..], &[8; 6]].concat();
        assert!(paused.iter().all(|done| done.weight_versions == spanning));
        assert!(later.iter().all(|done| done.weight_versions == [8; 16]));

        // The prompt has 65 tokens. Its 2 full blocks are computed once more for the whole group,
        // and its last token and the 9 that followed once more for each response.
        let sum = |count: fn(&Completion) -> usize| paused.iter().map(count).sum::<usize>();
        let recomputed = sum(|done| done.recomputed);
        assert_eq!(recomputed, 64 + SAMPLES * 10, "{}", load.folder.spec.family);
        assert_eq!(sum(|done| done.computed), 65 + SAMPLES * 15 + recomputed);
    }
}

#[test]
fn a_worker_group_pauses_all_its_replicas() {
    let model = write_model("qwen2");
    let completions = sample_across_an_update(&actor(&model), mesh(2, 2), (1, 48));
    let ends = completions.iter().map(|done| [0, 47].map(|at| done.weight_versions[at]));
    assert!(ends.eq([[[7, 8]; SAMPLES], [[8, 8]; SAMPLES]].concat()));
}

#[test]
fn only_a_paused_worker_updates_and_the_driver_gets_a_turn_after_each_micro_batch() {
    let model = write_model("qwen2");
    let load = actor(&model);
    let mut worker = start(Mesh::SINGLE, &load);
    worker.submit(vec![group(0, &[1, 2], 16)]).unwrap();
    sample_until(worker.as_mut(), 1);
    let error = worker.update(update(&load, sequences(1))).unwrap_err();
    assert!(error.to_string().contains("under running responses"), "{error}");

    worker.pause().unwrap();
    let rows = (0..3).map(|seed| Sequence::new(tokens(random(seed), 20), tokens(random(9), 9)));
    let (request, mut turns) = (Request::Update { update: update(&load, rows.collect()) }, 0);
    worker.call_while(request, &mut |samplers| turns += usize::from(samplers.is_none())).unwrap();
    assert_eq!(turns, 3);
}

#[test]
fn a_token_is_replayed_with_the_routes_of_the_version_that_drew_it() {
    const WIDTH: usize = 2 * 2;
    let model = write_random_model(&json!({
        "model_type": "qwen3_moe", "num_experts": 7, "num_experts_per_tok": 2,
        "moe_intermediate_size": 13,
    }));
    let (load, prompt) = (actor(&model), tokens(random(1), 20));
    let (mut worker, mut unchanged) = (start(Mesh::SINGLE, &load), start(Mesh::SINGLE, &load));
    let source = RouteSource::Sampler { requests: usize::MAX };
    worker.record_routes(source).unwrap();
    worker.submit(vec![group(0, &prompt, 16)]).unwrap();
    // The driver takes routes while sampling goes on, as it does from separate devices.
    sample_until(worker.as_mut(), 4);
    let mut trees = worker.take_routes(source).unwrap();
    sample_until(worker.as_mut(), 6);
    worker.pause().unwrap();
    worker.update(large_update(&load, &prompt)).unwrap();
    worker.publish(1).unwrap();
    let completions = drain(worker.as_mut()).0;
    trees.merge(worker.take_routes(source).unwrap());

    for done in completions {
        let sequence = Sequence::new(prompt.clone(), done.tokens.into());
        let inputs = Vec::from_iter(sequence.inputs());
        let [old, new] = [&mut unchanged, &mut worker].map(|worker| {
            worker.record_routes(RouteSource::Scoring).unwrap();
            log_probs(worker.as_mut(), sequence.clone());
            worker.take_routes(RouteSource::Scoring).unwrap().along(&inputs, &[], WIDTH)
        });
        let experts =
            trees.along(&inputs, &Vec::from_iter((19..).zip(done.weight_versions)), WIDTH);
        let change = (19 + 10) * WIDTH;
        assert!(old[..change] != new[..change] && old[change..] != new[change..]);
        assert_eq!(experts, [&old[..change], &new[change..]].concat());

        let routes = Routes { experts: experts.into(), width: WIDTH, is_replayed: true };
        let replayed = log_probs(unchanged.as_mut(), Sequence { routes, ..sequence });
        assert!(replayed.iter().zip(&done.log_probs[..10]).all(|(a, b)| (a - b).abs() < 1e-4));
    }
}
