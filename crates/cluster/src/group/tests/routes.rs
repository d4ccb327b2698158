//! Router replay and the auxiliary loss, on layouts of workers.

use ferl_protocol::{RouteSource, Routes};

use super::families::write_random_model;
use super::sampling::{drain, request};
use super::*;

const LAYERS: usize = 2;
const TOP_K: usize = 2;
const WIDTH: usize = LAYERS * TOP_K;
const ALL_SAMPLED: RouteSource = RouteSource::Sampler { requests: usize::MAX };

/// Responses to `prompts` prompts, each with the sampler's routes.
fn sample(worker: &mut dyn Worker, prompts: u64) -> Vec<Sequence> {
    let requests = Vec::from_iter((0..prompts).map(|id| request(id, 3)));
    worker.record_routes(ALL_SAMPLED).unwrap();
    worker.submit(requests.clone()).unwrap();
    let mut completions = drain(worker).0;
    completions.sort_by_key(|done| (done.request, done.sample));
    let tree = worker.take_routes(ALL_SAMPLED).unwrap();
    let sequences = completions.into_iter().map(|done| {
        let sequence =
            Sequence::new(requests[done.request as usize].prompt.clone(), done.tokens.into());
        let experts = tree.along(&Vec::from_iter(sequence.inputs()), &[], WIDTH);
        assert_eq!(experts.len(), sequence.inputs().count() * WIDTH);
        assert!(experts.iter().all(|&expert| expert >= 0));
        Sequence {
            routes: Routes { experts: experts.into(), width: WIDTH, is_replayed: true },
            ..sequence
        }
    });
    sequences.collect()
}

#[test]
fn every_layout_replays_and_balances_as_one_worker_does() {
    let model = write_random_model(&json!({
        "model_type": "qwen3_moe", "num_hidden_layers": LAYERS, "num_experts": 7,
        "num_experts_per_tok": TOP_K, "moe_intermediate_size": 13,
    }));
    let load = actor(&model);
    // With one prompt, a replica has no rows.
    for prompts in [1, 4] {
        let learn = |mesh| {
            let mut worker = start(mesh, &load);
            let sequences = sample(worker.as_mut(), prompts);
            let tallies = [(); 2].map(|()| {
                let mut update = update(&load, sequences.clone());
                (update.balance_coefficient, update.optimiser.learning_rate) = (20.0, 1e-2);
                worker.update(update).unwrap().tally.finish()
            });
            (tallies, state(worker.as_mut(), load.role).1)
        };
        let (tallies, moments) = learn(Mesh::SINGLE);
        let mismatches = tallies.each_ref().map(|tally| tally["actor/moe/route_mismatch"]);
        assert!(mismatches[0] == 0.0 && mismatches[1] > 0.0, "{mismatches:?}");
        for mesh in [mesh(4, 1), mesh(2, 2)] {
            let (own_tallies, own_moments) = learn(mesh);
            assert_close(&own_moments, &moments, 1e-4, &format!("{mesh:?}"));
            for (name, expected) in &tallies[1] {
                assert!((own_tallies[1][name] - expected).abs() < 1e-4, "{name} on {mesh:?}");
            }
        }
    }
}
