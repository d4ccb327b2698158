use ferl_base::{Purpose, Stream};
use ferl_protocol::{Finish, Report, SamplingParams};

use super::*;

fn request(id: u64, samples: usize) -> Generate {
    Generate {
        id,
        prompt: [1].into(),
        params: SamplingParams {
            temperature: 1.0,
            top_k: None,
            top_p: 1.0,
            max_tokens: 9,
            stop_tokens: vec![],
        },
        streams: vec![Stream::new(0, Purpose::Initialisation); samples],
        report: Report::Completions,
        keep: false,
        continues: None,
    }
}

fn sized(id: u64, prompt_tokens: usize, samples: usize, max_tokens: usize) -> Generate {
    let request = request(id, samples);
    let params = SamplingParams { max_tokens, ..request.params };
    Generate { prompt: vec![1; prompt_tokens].into(), params, ..request }
}

/// The requests that each replica has after a refill.
fn assigned(dispatcher: &mut Dispatcher) -> Vec<Vec<u64>> {
    sent(dispatcher);
    let mut ids = vec![Vec::new(); dispatcher.replicas.len()];
    dispatcher.placed.iter().for_each(|(&id, placed)| ids[placed.replica].push(id));
    ids.iter_mut().for_each(|ids| ids.sort_unstable());
    ids
}

fn finished(samples: &[(u64, usize)]) -> Progress {
    let completions = samples.iter().map(|&(request, sample)| Completion {
        request,
        sample,
        tokens: vec![1],
        log_probs: vec![0.0],
        entropies: vec![0.0],
        finish: Finish::Length,
        weight_versions: vec![0],
        computed: 1,
        recomputed: 0,
    });
    Progress { completions: completions.collect(), ..Progress::default() }
}

/// What a refill sends, as `replica:what`.
fn sent(dispatcher: &mut Dispatcher) -> String {
    dispatcher.refill();
    let messages = dispatcher.take_outbox().into_iter().map(|(replica, request)| match request {
        Request::Submit { requests } => {
            format!(
                "{replica}:submit{:?}",
                Vec::from_iter(requests.iter().map(|request| request.id))
            )
        }
        Request::Cancel { requests } => format!("{replica}:cancel{requests:?}"),
        other => format!("{replica}:{}", other.name()),
    });
    Vec::from_iter(messages).join(" ")
}

#[test]
fn the_replica_that_finishes_first_gets_the_next_request() {
    let mut dispatcher = Dispatcher::new(2, 1, 1000);
    (0..3).for_each(|id| dispatcher.submit(request(id, 2)));
    assert_eq!(
        sent(&mut dispatcher),
        "0:submit[0] 0:sample 0:sample 1:submit[1] 1:sample 1:sample"
    );
    dispatcher.receive(1, finished(&[]));
    assert_eq!(sent(&mut dispatcher), "1:sample");
    dispatcher.receive(1, finished(&[(1, 0), (1, 1)]));
    assert_eq!(sent(&mut dispatcher), "1:submit[2] 1:sample");
    assert_eq!(dispatcher.advance().len(), 2);
}

#[test]
fn a_cancelled_request_is_not_reported_even_if_its_id_returns() {
    let mut dispatcher = Dispatcher::new(1, 8, 1000);
    dispatcher.submit(request(7, 2));
    sent(&mut dispatcher);
    dispatcher.receive(0, finished(&[(7, 0)]));
    dispatcher.cancel(&[7]);
    dispatcher.submit(request(7, 2));
    assert_eq!(sent(&mut dispatcher), "0:cancel[7] 0:submit[7] 0:sample");
    dispatcher.receive(0, finished(&[(7, 1)]));
    assert!(dispatcher.advance().is_empty());
    dispatcher.receive(0, finished(&[(7, 1)]));
    assert_eq!(dispatcher.advance().len(), 1);
}

#[test]
fn a_kept_sample_is_continued_and_cancelled_where_it_is() {
    let mut dispatcher = Dispatcher::new(2, 8, 1000);
    dispatcher.submit(request(0, 1));
    dispatcher.submit(Generate { keep: true, ..request(1, 2) });
    sent(&mut dispatcher);
    dispatcher.receive(0, finished(&[(0, 0)]));
    dispatcher.receive(1, finished(&[(1, 0), (1, 1)]));
    dispatcher.submit(Generate { continues: Some((1, 0)), ..request(2, 1) });
    dispatcher.cancel(&[0, 1]);
    assert_eq!(sent(&mut dispatcher), "1:submit[2] 1:cancel[1] 1:sample");
    dispatcher.receive(1, finished(&[]));
    dispatcher.receive(1, finished(&[(2, 0)]));
    assert!(dispatcher.placed.is_empty());
}

#[test]
fn a_sample_of_a_waiting_request_can_be_cancelled() {
    let mut dispatcher = Dispatcher::new(1, 1, 1000);
    (0..2).for_each(|id| dispatcher.submit(request(id, 2)));
    sent(&mut dispatcher);
    dispatcher.cancel_sample(1, 0);
    assert_eq!(sent(&mut dispatcher), "0:submit[1] 0:cancel_sample");
    dispatcher.receive(0, finished(&[(0, 0), (0, 1)]));
    dispatcher.receive(0, finished(&[]));
    sent(&mut dispatcher);
    dispatcher.receive(0, finished(&[(1, 1)]));
    assert_eq!(dispatcher.advance().len(), 3);
    assert!(!dispatcher.take_drawn().has_more);
}

#[test]
fn requests_are_assigned_by_their_blocks() {
    // Each takes 7 blocks: for its prompt, for its budget, and for its samples.
    for large in [sized(0, 192, 1, 9), sized(0, 1, 1, 400), sized(0, 96, 4, 9)] {
        let mut dispatcher = Dispatcher::new(2, 64, 1000);
        dispatcher.submit(large);
        (1..=8).for_each(|id| dispatcher.submit(request(id, 1)));
        assert_eq!(assigned(&mut dispatcher), [vec![0, 8], Vec::from_iter(1..8)]);
    }
}

#[test]
fn a_replica_with_few_blocks_but_no_slots_is_passed_over() {
    let mut dispatcher = Dispatcher::new(2, 1, 1000);
    [request(0, 2), sized(1, 640, 1, 9), request(2, 1), request(3, 1)]
        .into_iter()
        .for_each(|request| dispatcher.submit(request));
    assert_eq!(assigned(&mut dispatcher), [vec![0], vec![1, 2]]);
}

#[test]
fn requests_wait_while_the_pools_are_full_except_for_a_later_turn() {
    let mut dispatcher = Dispatcher::new(2, 64, 10);
    (0..4).for_each(|id| dispatcher.submit(Generate { keep: true, ..sized(id, 256, 2, 9) }));
    assert_eq!(assigned(&mut dispatcher), [[0], [1]]);
    dispatcher.receive(1, finished(&[(1, 0)]));
    assert_eq!(assigned(&mut dispatcher), [vec![0], vec![1, 2]]);
    dispatcher.submit(Generate { continues: Some((1, 0)), ..sized(4, 300, 1, 9) });
    assert_eq!(assigned(&mut dispatcher), [vec![0], vec![1, 2, 4]]);
    dispatcher.cancel(&[0]);
    assert_eq!(assigned(&mut dispatcher), [vec![3], vec![1, 2, 4]]);

    dispatcher.cancel_sample(2, 0);
    // The bursts that were sent before requests 2 and 3 were placed.
    [0, 0, 1].into_iter().for_each(|replica| dispatcher.receive(replica, finished(&[])));
    dispatcher.receive(0, finished(&[(3, 0), (3, 1)]));
    dispatcher.receive(1, finished(&[(1, 1), (2, 1)]));
    assert_eq!(Vec::from_iter(dispatcher.replicas.iter().map(|replica| replica.blocks)), [0, 10]);
}

#[test]
fn a_replica_whose_pool_has_shrunk_is_given_less() {
    let mut dispatcher = Dispatcher::new(2, 64, 1000);
    (0..2).for_each(|id| dispatcher.submit(sized(id, 256, 2, 9)));
    assert_eq!(assigned(&mut dispatcher), [[0], [1]]);
    dispatcher.receive(0, Progress { kv_blocks: Some(10), ..Progress::default() });
    // A burst that ends between two pools says nothing of their size.
    dispatcher.receive(0, Progress::default());
    (2..5).for_each(|id| dispatcher.submit(sized(id, 256, 2, 9)));
    assert_eq!(assigned(&mut dispatcher), [vec![0], vec![1, 2, 3, 4]]);
}

#[test]
fn a_large_budget_holds_requests_back_only_until_responses_prove_short() {
    let mut dispatcher = Dispatcher::new(1, 64, 20);
    (0..9).for_each(|id| dispatcher.submit(sized(id, 32, 1, 576)));
    assert_eq!(assigned(&mut dispatcher), [[0, 1]]);
    dispatcher.receive(0, finished(&[(0, 0)]));
    assert_eq!(assigned(&mut dispatcher), [[1, 2, 3, 4, 5, 6]]);
}
