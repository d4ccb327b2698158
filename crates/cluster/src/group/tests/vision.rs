//! Sharing an image's work changes no result, and each of the tower's passes is needed.

use ferl_protocol::{Completion, Generate, RouteSource, SamplingParams, Score, TowerPasses};

use super::sampling::{drain, request};
use super::toy_tower::{
    Gallery, PASSES, PLACEHOLDER, RECOMPUTED, RUNS_OUT, vision_actor, write_vision_models,
};
use super::*;

const NO_CACHES: TowerCaches = TowerCaches { features: 0, tapes: 0 };

fn start_with(load: &Load, change: impl FnOnce(&mut WorkerSpec)) -> Box<dyn Worker> {
    let mut spec = spec(Mesh::SINGLE, Precision::Float32);
    change(&mut spec);
    start_as(&spec, load)
}

/// The forward and backward passes since the last call, of a worker on this thread. Its own count
/// must be the tower's.
#[track_caller]
fn passes(worker: &mut dyn Worker) -> (u64, u64) {
    let TowerPasses { forward, backward } = PASSES.take();
    assert_eq!(worker.take_tower_passes().unwrap(), TowerPasses { forward, backward });
    (forward, backward)
}

fn text(seed: u64, len: usize) -> Vec<u32> {
    tokens(random(seed), len).to_vec()
}

fn log_probs(worker: &mut dyn Worker, role: Role, sequences: &[Sequence]) -> Tensor {
    let scores = worker.score(Score { role, sequences: sequences.into(), temperature: 1.0 });
    Tensor::from_slice(&Vec::from_iter(scores.unwrap().into_iter().flat_map(|it| it.values)))
}

/// Three groups of three, with equal text around one of two pictures or none. Each episode then has
/// two more turns, which show one of three further pictures. Returns each turn as a sequence.
fn episodes(worker: &mut dyn Worker, mut gallery: Gallery) -> (Vec<Sequence>, Vec<Completion>) {
    let pictures = [0, 1, 2, 3, 4].map(|subject| gallery.add(worker, subject));
    let turn = |id, prompt: Vec<u32>, samples, continues| {
        let random = request(4 * id, samples);
        let params = SamplingParams { max_tokens: 8, stop_tokens: vec![], ..random.params.clone() };
        Generate { id, prompt: prompt.into(), params, keep: true, continues, ..random }
    };
    let first = |id, shown: &[u32]| turn(id, [&text(1, 4), shown, &text(2, 3)].concat(), 3, None);
    let mut requests = vec![first(0, &pictures[0]), first(1, &pictures[1]), first(2, &[])];
    let (mut sequences, mut completions) = (Vec::new(), Vec::new());
    for _ in 0..3 {
        worker.submit(requests.clone()).unwrap();
        let earlier = std::mem::take(&mut requests);
        for done in drain(worker).0 {
            let prompt = &earlier.iter().find(|it| it.id == done.request).unwrap().prompt;
            let id = completions.len() + 3;
            // It ends in a picture, whose last token thus predicts the response's first.
            let next = [&prompt[..], &done.tokens, &pictures[2 + id / 2 % 3]].concat();
            requests.push(turn(id as u64, next, 1, Some((done.request, done.sample))));
            sequences.push(Sequence::new(prompt.clone(), done.tokens[..].into()));
            completions.push(done);
        }
    }
    (sequences, completions)
}

#[test]
fn samples_and_turns_share_a_picture_however_the_sampler_cuts_and_preempts_them() {
    let ample = SamplerLimits {
        max_sequences: 9,
        max_prefill_tokens: 900,
        kv_blocks: 200,
        resident_sequences: 40,
    };
    let tight =
        SamplerLimits { max_prefill_tokens: 15, kv_blocks: 13, resident_sequences: 3, ..ample };
    for model in write_vision_models() {
        let load = vision_actor(&model);
        let family = &load.folder.spec.family;
        PASSES.take();
        let [(sequences, shared), (_, preempted)] = [ample, tight].map(|limits| {
            let mut worker = start_with(&load, |spec| spec.sampler = limits);
            let turns = episodes(worker.as_mut(), Gallery::NEW);
            assert_eq!(passes(worker.as_mut()), (5, 0), "{family}");
            turns
        });
        let computed = |turns: &[Completion]| turns.iter().map(|it| it.computed).sum::<usize>();
        // Three prompts, 18 later pictures with the token before each, and 7 tokens of 27 responses.
        assert_eq!(computed(&shared), 49 + 49 + 7 + 18 * 43 + 27 * 7, "{family}");
        assert!(computed(&preempted) > computed(&shared), "{family}");

        let drawn = |turns: &[Completion]| Vec::from_iter(turns.iter().map(|it| it.tokens.clone()));
        let sampled = |turns: &[Completion]| {
            Tensor::from_slice(&Vec::from_iter(turns.iter().flat_map(|it| it.log_probs.clone())))
        };
        let mut workers = start_with(&load, |spec| {
            (spec.rank.mesh, spec.tower_caches) = (mesh(2, 2), NO_CACHES);
        });
        let (_, spread) = episodes(workers.as_mut(), Gallery { next_id: u32::MAX - 300 });
        assert_eq!([drawn(&preempted), drawn(&spread)], [drawn(&shared), drawn(&shared)]);
        assert!(drawn(&shared).concat().contains(&PLACEHOLDER), "{family}");

        // The learner agrees, on each turn alone and on packs that share the turns before.
        let limits = PassLimits { preferred_tokens: 2000, ..PassLimits::NONE };
        let mut learner = start(Mesh::SINGLE, &Load { limits, ..load.clone() });
        let mut gallery = Gallery::NEW;
        (0..5).for_each(|subject| drop(gallery.add(learner.as_mut(), subject)));
        let mut score = |sequences| log_probs(learner.as_mut(), Role::Actor, sequences);
        let alone = Tensor::cat(&Vec::from_iter(sequences.chunks(1).map(&mut score)), 0);
        for other in [score(&sequences), sampled(&shared), sampled(&preempted), sampled(&spread)] {
            assert!(other.allclose(&alone, 0.0, 1e-4, false), "{family}");
        }
    }
}

#[test]
fn the_routes_of_equal_text_around_different_pictures_are_kept_apart() {
    let [_, model, _] = write_vision_models();
    let load = vision_actor(&model);
    let mut worker = start(Mesh::SINGLE, &load);
    let sampler = RouteSource::Sampler { requests: usize::MAX };
    worker.record_routes(sampler).unwrap();
    let (sequences, _) = episodes(worker.as_mut(), Gallery::NEW);
    let sampled = worker.take_routes(sampler).unwrap();
    worker.record_routes(RouteSource::Scoring).unwrap();
    drop(log_probs(worker.as_mut(), Role::Actor, &sequences));
    let scored = worker.take_routes(RouteSource::Scoring).unwrap();
    let [sampled, scored] = [sampled, scored].map(|tree| {
        Vec::from_iter(sequences.iter().map(|it| tree.along(&Vec::from_iter(it.inputs()), &[], 4)))
    });
    assert!(sampled == scored && sampled[0][..46 * 4] != sampled[3][..46 * 4]);
}

/// A group with picture 0, text alone, a group with pictures 1 and 0, and picture 2 in a tool's turn.
/// `picture` gives the ids for each time that one is shown.
fn rows(mut picture: impl FnMut(u8) -> Vec<u32>) -> Vec<Sequence> {
    let groups: [&[u8]; 6] = [&[0], &[0], &[0], &[], &[1, 0], &[1, 0]];
    let row = |(shown, seed): (&[u8], u64)| {
        let shown = shown.iter().flat_map(|&subject| [picture(subject), text(3, 2)].concat());
        let prompt = text(2, 3).into_iter().chain(shown).collect();
        Sequence::new(prompt, [text(seed, 4), vec![PLACEHOLDER, 1]].concat().into())
    };
    let mut rows = Vec::from_iter(groups.into_iter().zip(10..).map(row));
    let response = [text(4, 3), picture(2), text(5, 4)].concat();
    let unscored = std::iter::once(3..46).collect();
    rows.push(Sequence { unscored, ..Sequence::new(text(2, 3).into(), response.into()) });
    rows
}

/// [`rows`] that show three items.
pub fn shared_rows(worker: &mut dyn Worker) -> Vec<Sequence> {
    let mut gallery = Gallery::NEW;
    let pictures = [0, 1, 2].map(|subject| gallery.add(worker, subject));
    rows(|subject| pictures[usize::from(subject)].clone())
}

/// The first moments after two steps of scoring and learning, large enough to move the features.
pub fn learn(worker: &mut dyn Worker, load: &Load, rows: &[Sequence], scores: bool) -> Tensors {
    for _ in 0..2 {
        if scores {
            drop(log_probs(worker, load.role, rows));
        }
        let mut update = update(load, rows.into());
        update.optimiser.learning_rate = 0.02;
        worker.update(update).unwrap();
    }
    state(worker, load.role).1
}

/// [`learn`] with nothing to share or to keep: each row is alone, and has its own copies of its pictures.
fn learn_apart(load: &Load, count: usize) -> Tensors {
    let limits = PassLimits { asked_sequences: Some(1), ..PassLimits::NONE };
    let load = &Load { limits, ..load.clone() };
    let (mut worker, mut gallery) =
        (start_with(load, |spec| spec.tower_caches = NO_CACHES), Gallery::NEW);
    let rows = rows(|subject| gallery.add(worker.as_mut(), subject));
    let moments = learn(worker.as_mut(), load, &rows[..count], false);
    assert!(moments["model.visual.proj.weight.exp_avg"].norm().double_value(&[]) > 0.0);
    PASSES.take();
    moments
}

#[test]
fn a_pictures_gradient_is_summed_over_all_micro_batches_before_the_tower_runs_backward() {
    for model in write_vision_models() {
        let load = vision_actor(&model);
        let critic = Load { role: Role::Critic, output: Output::Value, ..load.clone() };
        for load in [load, critic] {
            let expected = learn_apart(&load, 7);
            // Each step runs the tower forward once for each picture, or twice if the update finds
            // its features and no tape.
            for (max_tokens, tapes, scores, forward) in [
                (900, 0, false, 3),
                (900, 20_000, false, 3),
                (60, 1 << 20, true, 3),
                (60, 0, true, 6),
                (60, 20_000, true, 5),
            ] {
                let limits = PassLimits { max_tokens, preferred_tokens: 900, ..PassLimits::NONE };
                let load = &Load { limits, ..load.clone() };
                let case =
                    format!("{} {:?} {max_tokens} {tapes}", load.folder.spec.family, load.role);
                let mut worker = start_with(load, |spec| spec.tower_caches.tapes = tapes);
                let rows = shared_rows(worker.as_mut());
                assert_close(&learn(worker.as_mut(), load, &rows, scores), &expected, 1e-3, &case);
                assert_eq!(passes(worker.as_mut()), (2 * forward, 2 * 3), "{case}");
            }
        }
    }
}

#[test]
fn a_lack_of_memory_costs_tower_passes_and_changes_no_gradient() {
    let [model, ..] = write_vision_models();
    let load = vision_actor(&model);
    let expected = learn_apart(&load, 7);
    for (bytes, recompute, runs_out, recomputes) in [
        (u64::MAX, None, false, false),
        (1, None, false, true),
        (u64::MAX, Some(true), false, true),
        (u64::MAX, None, true, true),
    ] {
        let load = &Load { limits: PassLimits { bytes, recompute, ..load.limits }, ..load.clone() };
        let mut worker = start_with(load, |spec| spec.tower_caches.tapes = 0);
        let rows = shared_rows(worker.as_mut());
        RUNS_OUT.set(runs_out);
        assert_close(&learn(worker.as_mut(), load, &rows, true), &expected, 1e-3, "no memory");
        assert!(!RUNS_OUT.get());
        assert_eq!(RECOMPUTED.take(), if recomputes { 2 * 3 } else { 0 }, "{bytes} {recompute:?}");
    }
}

#[test]
fn gradients_that_are_too_many_to_carry_go_through_the_tower_in_parts() {
    let [model, ..] = write_vision_models();
    let [(whole, fewest), (in_parts, more)] = [u64::MAX, 1].map(|bytes| {
        let limits = PassLimits { bytes, asked_sequences: Some(1), ..PassLimits::NONE };
        let load = Load { limits, ..vision_actor(&model) };
        let (mut worker, mut gallery) = (start(Mesh::SINGLE, &load), Gallery::NEW);
        let pictures = [0, 1, 2].map(|subject| gallery.add(worker.as_mut(), subject));
        let row =
            |row: usize| Sequence::new(pictures[row % 3][..].into(), text(row as u64, 3).into());
        let moments = learn(worker.as_mut(), &load, &Vec::from_iter((0..6).map(row)), false);
        (moments, passes(worker.as_mut()).1)
    });
    assert_close(&in_parts, &whole, 1e-3, "in parts");
    assert!(fewest == 2 * 3 && more > fewest, "{fewest} and {more}");
}

#[test]
fn every_layout_learns_alike_although_some_replicas_get_no_picture() {
    for model in write_vision_models() {
        let load = vision_actor(&model);
        for (mesh, count) in [(mesh(2, 2), 7), (mesh(3, 1), 4), (mesh(2, 1), 1)] {
            let case = format!("{} {mesh:?}", load.folder.spec.family);
            let mut workers = start(mesh, &load);
            let rows = shared_rows(workers.as_mut());
            let moments = learn(workers.as_mut(), &load, &rows[..count], true);
            assert_close(&moments, &learn_apart(&load, count), 1e-3, &case);
            assert_eq!(workers.take_tower_passes().unwrap().backward == 2, count == 1, "{case}");
        }
    }
}

#[test]
fn equal_frozen_towers_share_their_features_and_no_feature_outlives_its_weights() {
    let [model, ..] = write_vision_models();
    for freeze_tower in [true, false] {
        let load = Load { freeze_tower, ..vision_actor(&model) };
        let mut worker = start(Mesh::SINGLE, &load);
        let worker = worker.as_mut();
        worker
            .load(Box::new(Load { role: Role::Reference, trained: false, ..load.clone() }))
            .unwrap();
        let rows = shared_rows(worker);
        let before = log_probs(worker, Role::Reference, &rows);
        learn(worker, &load, &rows, true);
        assert_eq!(log_probs(worker, Role::Reference, &rows), before);
        assert_eq!(passes(worker), if freeze_tower { (3, 0) } else { (9, 6) });

        let checkpoint = TempDir::new().unwrap();
        worker.save(Role::Actor, checkpoint.path().into()).unwrap();
        let mut resumed =
            start(Mesh::SINGLE, &Load { resume: Some(checkpoint.path().into()), ..load });
        shared_rows(resumed.as_mut());
        let after = log_probs(resumed.as_mut(), Role::Actor, &rows);
        worker.copy(Role::Actor, Role::Reference).unwrap();
        for role in [Role::Actor, Role::Reference] {
            assert_eq!(log_probs(worker, role, &rows), after);
        }
        PASSES.take();
    }
}

#[test]
fn no_kv_block_of_a_picture_outlives_an_update() {
    let [model, ..] = write_vision_models();
    let load = vision_actor(&model);
    let mut worker = start(Mesh::SINGLE, &load);
    let rows = shared_rows(worker.as_mut());
    for _ in 0..2 {
        let prompt = rows[0].prompt.clone();
        worker.submit(vec![Generate { prompt: prompt.clone(), ..request(0, 1) }]).unwrap();
        let done = drain(worker.as_mut()).0.remove(0);
        let sampled = [Sequence::new(prompt, done.tokens.into())];
        let scored = log_probs(worker.as_mut(), Role::Actor, &sampled);
        assert!(scored.allclose(&Tensor::from_slice(&done.log_probs), 0.0, 1e-4, false));
        let mut update = update(&load, sampled.into());
        update.optimiser.learning_rate = 0.02;
        worker.update(update).unwrap();
        assert_eq!(passes(worker.as_mut()), (1, 1));
    }
}
