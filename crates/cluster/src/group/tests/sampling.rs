use std::cell::Cell;
use std::collections::BTreeSet;

use ferl_base::Result;
use ferl_protocol::{
    Completion, Failure, Generate, Group, Report, Request, SamplingParams, Score, Token,
};
use ferl_worker::{Collectives, Parts, Peers, Pending};

use super::*;

/// Its prompt takes several passes, and its kind of sampling varies with `id`.
pub fn request(id: u64, samples: u64) -> Generate {
    let kinds = [(1.0, None, 1.0), (0.7, Some(5), 1.0), (1.3, None, 0.8), (0.0, None, 1.0)];
    let (temperature, top_k, top_p) = kinds[id as usize % kinds.len()];
    Generate {
        id,
        prompt: tokens(random(id), 3 + 7 * id as usize),
        params: SamplingParams {
            temperature,
            top_k,
            top_p,
            max_tokens: 30,
            stop_tokens: vec![0, 36],
        },
        streams: (0..samples).map(|sample| random(id).child(sample)).collect(),
        report: Report::Tokens { alternatives: 3 },
        keep: false,
        continues: None,
    }
}

/// Samples until every request has ended. Completions and tokens are sorted by request and sample.
pub fn drain(worker: &mut dyn Worker) -> (Vec<Completion>, Vec<Token>) {
    let (mut completions, mut tokens) = (Vec::new(), Vec::new());
    loop {
        completions.extend(worker.advance().unwrap());
        let drawn = worker.take_drawn().unwrap();
        tokens.extend(drawn.tokens);
        if !drawn.has_more {
            completions.sort_by_key(|done| (done.request, done.sample));
            tokens.sort_by_key(|token| (token.request, token.sample));
            return (completions, tokens);
        }
    }
}

#[test]
fn no_layout_samples_or_offers_a_padding_id() {
    let model = write_model("qwen2");
    // Two tokens are left, which is fewer than the alternatives and the top-k that are asked for.
    let padding_ids = (0..VOCABULARY as u32).filter(|id| ![4, 20].contains(id)).collect();
    let load = Load { padding_ids, ..actor(&model) };
    for mesh in [Mesh::SINGLE, mesh(2, 2), mesh(1, 4)] {
        let mut worker = start(mesh, &load);
        worker.submit((0..4).map(|id| request(id, 3)).collect()).unwrap();
        let (completions, tokens) = drain(worker.as_mut());
        for token in tokens {
            let offered = BTreeSet::from_iter(token.alternatives.iter().map(|&(id, _)| id));
            assert_eq!(offered, [4, 20].into());
            assert!(token.alternatives.contains(&(token.id, token.log_prob)));
        }
        // The learner knows nothing of padding, and agrees.
        let done = &completions[3];
        let Generate { prompt, params, .. } = request(done.request, 1);
        let sequences = vec![Sequence::new(prompt, done.tokens[..].into())];
        let score = Score { role: Role::Actor, sequences, temperature: params.temperature };
        let scores = worker.score(score).unwrap().remove(0);
        let learned = scores.values.iter().chain(&scores.entropy);
        let sampled = done.log_probs.iter().chain(&done.entropies);
        assert!(learned.zip(sampled).all(|(a, b)| (a - b).abs() < 1e-4));
    }
}

#[test]
fn every_layout_samples_the_tokens_of_one_worker() {
    for family in FAMILIES {
        assert_samples_alike(&write_model(family), &LAYOUTS);
    }
}

pub fn assert_samples_alike(model: &TempDir, meshes: &[Mesh]) {
    let sample = |mesh| {
        let mut worker = start(mesh, &actor(model));
        worker.submit((0..7).map(|id| request(id, if id == 0 { 8 } else { 3 })).collect()).unwrap();
        drain(worker.as_mut())
    };
    let (completions, tokens) = sample(Mesh::SINGLE);
    assert_eq!(BTreeSet::from_iter(completions[..8].iter().map(|done| &done.tokens)).len(), 8);
    for &mesh in meshes {
        let actual = sample(mesh);
        assert!(
            actual
                .0
                .iter()
                .map(|done| &done.tokens)
                .eq(completions.iter().map(|done| &done.tokens))
        );
        assert_eq!(actual.1.len(), tokens.len());
        for (actual, expected) in actual.1.iter().zip(&tokens) {
            let ids = |token: &Token| (token.id, token.finish, token.alternatives[2].0);
            assert_eq!(ids(actual), ids(expected));
            assert!((actual.log_prob - expected.log_prob).abs() < 2e-5);
            assert!((actual.entropy - expected.entropy).abs() < 2e-5);
        }
    }
}

#[test]
fn what_is_cancelled_is_not_completed_and_does_not_hold_up_an_update() {
    let model = write_model("qwen2");
    let load = actor(&model);
    let mut workers = start(mesh(2, 2), &load);
    workers.submit((0..9).map(|id| request(id, 2)).collect()).unwrap();
    workers.cancel(vec![1, 2, 3, 4, 5, 6, 7]).unwrap();
    workers.cancel_sample(0, 1).unwrap();
    workers.cancel_sample(8, 0).unwrap();
    let done = drain(workers.as_mut()).0.into_iter().map(|done| (done.request, done.sample));
    assert_eq!(Vec::from_iter(done), [(0, 0), (8, 1)]);

    workers.submit(vec![request(9, 4)]).unwrap();
    workers.cancel(vec![9]).unwrap();
    workers.update(update(&load, sequences(1))).unwrap();
    workers.publish(1).unwrap();
    workers.submit(vec![request(9, 1)]).unwrap();
    assert!(drain(workers.as_mut()).0.iter().map(|done| done.weight_versions[0]).eq([1]));
}

#[test]
fn a_next_turn_finds_the_keys_and_values_of_the_last() {
    let model = write_model("qwen3");
    let second_turns = |mesh| {
        let mut worker = start(mesh, &actor(&model));
        worker
            .submit((4..7).map(|id| Generate { keep: true, ..request(id, 1) }).collect())
            .unwrap();
        // In the other order, so that no request lands on its replica by chance.
        let next = drain(worker.as_mut()).0.into_iter().rev().map(|done| Generate {
            id: done.request + 10,
            prompt: [&request(done.request, 1).prompt[..], &done.tokens, &[5, 6]].concat().into(),
            continues: Some((done.request, 0)),
            ..request(done.request, 1)
        });
        worker.submit(next.collect()).unwrap();
        Vec::from_iter(
            drain(worker.as_mut()).0.into_iter().map(|done| (done.computed, done.tokens)),
        )
    };
    let expected = second_turns(Mesh::SINGLE);
    assert!(expected.iter().all(|(computed, tokens)| *computed == tokens.len() + 2));
    assert_eq!(second_turns(mesh(3, 1)), expected);
    assert_eq!(second_turns(mesh(2, 2)), expected);
}

#[test]
fn a_turn_that_was_kept_over_an_update_is_computed_again_at_the_new_version() {
    let model = write_model("qwen3");
    let draw = |worker: &mut dyn Worker, request| {
        worker.submit(vec![request]).unwrap();
        drain(worker).0.remove(0)
    };
    for load in [actor(&model), with_lora(actor(&model))] {
        let mut worker = start(Mesh::SINGLE, &load);
        let before = draw(worker.as_mut(), Generate { keep: true, ..request(4, 1) });
        let mut large = update(&load, sequences(1));
        large.optimiser.learning_rate = 0.1;
        worker.update(large).unwrap();
        worker.publish(1).unwrap();
        let again = Generate { id: 5, continues: Some((4, 0)), ..request(4, 1) };
        let after = draw(worker.as_mut(), again);
        assert_eq!((before.weight_versions[0], after.weight_versions[0]), (0, 1));
        assert_ne!(before.log_probs[0], after.log_probs[0]);

        let sequences = vec![Sequence::new(request(4, 1).prompt, after.tokens.into())];
        let scores = worker.score(Score { role: load.role, sequences, temperature: 1.0 }).unwrap();
        for (sampled, scored) in after.log_probs.iter().zip(&scores[0].values) {
            assert!((sampled - scored).abs() < 1e-4, "{sampled} is not {scored}");
        }
    }
}

#[test]
fn weights_that_have_diverged_can_still_be_saved() {
    let model = write_model("qwen2");
    let load = actor(&model);
    let mut workers = start(mesh(2, 2), &load);
    let mut ruinous = update(&load, sequences(1));
    ruinous.optimiser.learning_rate = 1e300;
    workers.update(ruinous).unwrap();
    workers.submit((0..4).map(|id| request(id, 2)).collect()).unwrap();
    let error = std::iter::repeat_with(|| workers.advance()).find_map(Result::err).unwrap();
    assert!(error.to_string().contains("not finite"), "{error}");
    workers.cancel(vec![0, 1, 2, 3]).unwrap();
    state(workers.as_mut(), Role::Actor);
}

/// Fails as an allocation would at its first exchange, and allows no other.
struct FailsOnce(Cell<bool>);

impl Collectives for FailsOnce {
    fn all_reduce(&self, _: Group, _: &Tensor) -> Result<Pending> {
        let text = if self.0.replace(true) { "out of step" } else { "CUDA out of memory" };
        std::panic::resume_unwind(Box::new(text))
    }

    fn all_gather(&self, group: Group, all: &Tensor, _: &Tensor) -> Result<Pending> {
        self.all_reduce(group, all)
    }

    fn reduce_scatter(&self, group: Group, own: &Tensor, _: &Tensor) -> Result<Pending> {
        self.all_reduce(group, own)
    }

    fn all_to_all(&self, _: Group, _: Parts, _: Parts) -> Result<Pending> {
        unreachable!("neither tokens nor experts are divided")
    }

    fn transfer(&self, _: &Peers, _: &Tensor) -> Result<Pending> {
        unreachable!("there is no other side")
    }
}

#[test]
fn a_worker_that_left_its_replica_in_a_pass_starts_no_other_collective() {
    let (model, folder) = (write_model("qwen2"), TempDir::new().unwrap());
    let collectives = Box::new(FailsOnce(Cell::new(false)));
    let mut worker =
        LocalWorker::with_collectives(&spec(mesh(1, 2), Precision::Float32), collectives);
    worker.serve(Request::Load { load: Box::new(actor(&model)) }).unwrap();
    worker.serve(Request::Submit { requests: vec![request(0, 1)] }).unwrap();
    let save = Request::Save { role: Role::Actor, folder: folder.path().into() };
    for request in [Request::Sample {}, Request::Sample {}, save] {
        let Err(Failure::OutOfSync(error)) = worker.serve(request) else { panic!() };
        assert!(error.to_string().contains("out of memory"), "{error}");
    }
}

/// Returns without hearing from any peer, as NCCL does when it has queued a collective.
struct OnlyQueues;

impl Collectives for OnlyQueues {
    fn all_reduce(&self, _: Group, _: &Tensor) -> Result<Pending> {
        Ok(Box::new(|| Ok(())))
    }

    fn all_gather(&self, group: Group, all: &Tensor, own: &Tensor) -> Result<Pending> {
        all.view([2, -1]).copy_(own);
        self.all_reduce(group, all)
    }

    fn reduce_scatter(&self, group: Group, own: &Tensor, _: &Tensor) -> Result<Pending> {
        self.all_reduce(group, own)
    }

    fn all_to_all(&self, _: Group, _: Parts, _: Parts) -> Result<Pending> {
        unreachable!("neither tokens nor experts are divided")
    }

    fn transfer(&self, _: &Peers, _: &Tensor) -> Result<Pending> {
        unreachable!("there is no other side")
    }
}

#[test]
fn a_replica_that_is_out_of_sync_is_not_asked_to_save() {
    let (model, folder) = (write_model("qwen2"), TempDir::new().unwrap());
    let mut workers: Box<dyn Worker> = Box::new(threads::spawn_with(
        &spec(mesh(1, 2), Precision::Float32),
        |rank, _| match rank {
            0 => Box::new(OnlyQueues),
            _ => Box::new(FailsOnce(Cell::new(false))),
        },
    ));
    workers.load(Box::new(actor(&model))).unwrap();
    workers.submit(vec![request(0, 1)]).unwrap();
    let cause = std::iter::repeat_with(|| workers.advance()).find_map(Result::err).unwrap();
    assert!(cause.to_string().contains("out of memory"), "{cause}");
    workers.cancel(vec![0]).unwrap();
    let unsaved = workers.save(Role::Actor, folder.path().into()).unwrap_err();
    assert_eq!(unsaved.to_string(), cause.to_string());
    assert_eq!(folder.path().read_dir().unwrap().count(), 0);
}

/// In its first all-gather, the vote on a new KV pool, it says that it could not make one.
struct Vetoes {
    network: threads::Network,
    has_voted: Cell<bool>,
}

impl Collectives for Vetoes {
    fn all_reduce(&self, group: Group, values: &Tensor) -> Result<Pending> {
        self.network.all_reduce(group, values)
    }

    fn all_gather(&self, group: Group, all: &Tensor, own: &Tensor) -> Result<Pending> {
        let own = if self.has_voted.replace(true) { own.shallow_clone() } else { own.ones_like() };
        self.network.all_gather(group, all, &own)
    }

    fn reduce_scatter(&self, group: Group, own: &Tensor, all: &Tensor) -> Result<Pending> {
        self.network.reduce_scatter(group, own, all)
    }

    fn all_to_all(&self, _: Group, _: Parts, _: Parts) -> Result<Pending> {
        unreachable!("neither tokens nor experts are divided")
    }

    fn transfer(&self, _: &Peers, _: &Tensor) -> Result<Pending> {
        unreachable!("there is no other side")
    }
}

#[test]
fn split_workers_agree_on_a_smaller_pool_and_report_it() {
    let model = write_model("qwen2");
    let (load, spec) = (actor(&model), spec(mesh(1, 2), Precision::Float32));
    let sample = |worker: &mut dyn Worker| {
        worker.load(Box::new(load.clone())).unwrap();
        worker.submit(vec![request(1, 3)]).unwrap();
        worker.sample().unwrap()
    };
    let bursts = std::thread::scope(|scope| {
        let specs = Vec::from_iter(spec.of_each_rank());
        let ranks = threads::networks(&specs).into_iter().zip(specs).map(|(network, spec)| {
            let rank = spec.rank.global;
            scope.spawn(move || {
                let collectives = Box::new(Vetoes { network, has_voted: Cell::new(rank == 0) });
                sample(&mut LocalWorker::with_collectives(&spec, collectives))
            })
        });
        Vec::from_iter(Vec::from_iter(ranks).into_iter().map(|rank| rank.join().unwrap()))
    });
    let alone = sample(&mut LocalWorker::new(&super::spec(Mesh::SINGLE, Precision::Float32)));
    let ids = |tokens: &[Token]| Vec::from_iter(tokens.iter().map(|token| token.id));
    assert!(alone.kv_blocks == Some(40) && !alone.tokens.is_empty());
    for burst in bursts {
        assert_eq!((burst.kv_blocks, ids(&burst.tokens)), (Some(30), ids(&alone.tokens)));
    }
}
