use ferl_base::Purpose;
use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};

use super::*;

const MAX_TOKENS: usize = 70;

/// A stand-in model, whose next token depends on every token that it reads from the cache.
fn next_token(context: impl Iterator<Item = u32>, uniform: f64) -> u32 {
    let hash = context.fold(0u32, |hash, token| hash.wrapping_mul(31).wrapping_add(token + 1));
    (hash % 1009 + (uniform * 1000.0) as u32) % 50
}

fn request(id: usize, prompt: Vec<u32>, samples: u64) -> Generate {
    let params = SamplingParams {
        temperature: 1.0,
        top_k: None,
        top_p: 1.0,
        max_tokens: MAX_TOKENS,
        stop_tokens: vec![0],
    };
    let root = Stream::new(id as u64, Purpose::Sampling);
    Generate {
        id: id as u64,
        prompt: prompt.into(),
        params,
        streams: (0..samples).map(|i| root.child(i)).collect(),
        report: Report::Completions,
        keep: false,
        continues: None,
    }
}

/// Returns the completions in order, and the number of tokens computed.
fn run(requests: &[Generate], limits: SamplerLimits) -> (Vec<Completion>, usize) {
    run_with(requests, limits, |_, _| {})
}

fn run_with(
    requests: &[Generate],
    limits: SamplerLimits,
    mut after_pass: impl FnMut(&mut Scheduler, &[Completion]),
) -> (Vec<Completion>, usize) {
    let mut scheduler = Scheduler::new(limits);
    requests.iter().for_each(|request| scheduler.submit(request.clone()));
    let mut cache = vec![[u32::MAX - 1; BLOCK_TOKENS]; limits.kv_blocks];
    let (mut completions, mut computed) = (Vec::new(), 0);
    while !scheduler.is_idle() {
        for (from, to) in scheduler.plan() {
            cache[to as usize] = cache[from as usize];
        }
        let running = scheduler.running();
        assert!(!running.is_empty(), "no progress");
        assert!(running.iter().map(|s| s.samples.len()).sum::<usize>() <= limits.max_sequences);
        let slot = |s: &Sequence, p: usize| (s.blocks[p / BLOCK_TOKENS] as usize, p % BLOCK_TOKENS);
        for (sequence, position) in
            running.iter().flat_map(|s| s.planned.clone().map(move |p| (s, p)))
        {
            let (block, place) = slot(sequence, position);
            cache[block][place] = sequence.tokens[position];
            computed += 1;
        }
        let drawn: Vec<_> = (running.iter().flat_map(|s| s.draws().map(move |draw| (s, draw))))
            .map(|(s, draw)| {
                let context = (0..s.planned.end)
                    .map(|p| slot(s, p))
                    .map(|(block, place)| cache[block][place]);
                let token = next_token(context, draw.uniform);
                (Sampled { token, ..Sampled::default() }, Vec::new())
            })
            .collect();
        let finished = scheduler.record(drawn, 0);
        after_pass(&mut scheduler, &finished);
        completions.extend(finished);
    }
    scheduler.abort(&Vec::from_iter(completions.iter().map(|completion| completion.request)));
    assert_eq!(scheduler.table.free_count(), limits.kv_blocks, "blocks leaked");
    completions.sort_by_key(|completion| (completion.request, completion.sample));
    (completions, computed)
}

fn alone(request: &Generate, stream: Stream) -> Vec<u32> {
    let mut tokens: Vec<u32> = Vec::new();
    while tokens.len() < MAX_TOKENS && tokens.last() != Some(&0) {
        let context = request.prompt.iter().chain(&tokens).copied();
        tokens.push(next_token(context, stream.uniform(tokens.len() as u64)));
    }
    tokens
}

const TURNS: u64 = 3;

/// Runs episodes whose later turns drop the last `dropped` tokens and add `added` others.
/// Returns every request, every completion and the number of tokens computed.
fn run_episodes(
    prompts: &[(usize, u64)],
    (dropped, added): (usize, usize),
    limits: SamplerLimits,
) -> (Vec<Generate>, Vec<Completion>, usize) {
    let first: Vec<_> = (prompts.iter().enumerate())
        .map(|(id, &(length, samples))| request(id, vec![7 + id as u32; length], samples))
        .map(|request| Generate { keep: true, ..request })
        .collect();
    let mut all: Vec<_> = first.iter().map(|request| (1, request.clone())).collect();
    let (completions, computed) = run_with(&first, limits, |scheduler, finished| {
        for completion in finished {
            let (turn, before) = &all[completion.request as usize];
            let mut prompt = [&before.prompt[..], &completion.tokens].concat();
            prompt.truncate(prompt.len().saturating_sub(dropped));
            prompt.extend(vec![60 + completion.sample as u32; added]);
            let continues = Some((completion.request, completion.sample));
            let next = Generate { keep: true, continues, ..request(all.len(), prompt, 1) };
            if *turn < TURNS {
                scheduler.submit(next.clone());
                all.push((turn + 1, next));
            }
        }
    });
    (all.into_iter().map(|(_, request)| request).collect(), completions, computed)
}

proptest! {
    #![proptest_config(Config { cases: 200, rng_seed: RngSeed::Fixed(0), failure_persistence: None, ..Config::default() })]

    #[test]
    fn limits_never_change_the_tokens(
        prompts in proptest::collection::vec((0..100usize, 1..28usize, 1..6u64), 1..7),
        max_sequences in 1..12usize, max_prefill_tokens in 1..150usize, spare_blocks in 0..25usize,
    ) {
        let requests: Vec<_> = (prompts.iter().enumerate())
            .map(|(id, &(common, own, samples))| request(id, [vec![7; common], vec![id as u32; own]].concat(), samples))
            .collect();
        let kv_blocks = (128 + MAX_TOKENS).div_ceil(BLOCK_TOKENS) + 1 + spare_blocks;
        let (completions, _) = run(&requests, SamplerLimits { max_sequences, max_prefill_tokens, kv_blocks, repacks: false });
        let expected = requests.iter().flat_map(|r| r.streams.iter().map(|&stream| alone(r, stream)));
        prop_assert!(completions.into_iter().map(|completion| completion.tokens).eq(expected));
    }

    #[test]
    fn kept_and_evicted_turns_give_the_same_tokens(
        prompts in proptest::collection::vec((1..70usize, 1..4u64), 1..5),
        dropped in prop_oneof![Just(0), 0..80usize], added in 1..40usize,
        max_sequences in 1..8usize, max_prefill_tokens in 1..150usize, spare_blocks in 0..40usize,
    ) {
        let kv_blocks = (TURNS as usize * (MAX_TOKENS + 40) + 30).div_ceil(BLOCK_TOKENS) + 1 + spare_blocks;
        let limits = SamplerLimits { max_sequences, max_prefill_tokens, kv_blocks, repacks: false };
        let (requests, completions, computed) = run_episodes(&prompts, (dropped, added), limits);
        prop_assert_eq!(computed, completions.iter().map(|completion| completion.computed).sum::<usize>());
        let expected = requests.iter().flat_map(|r| r.streams.iter().map(|&stream| alone(r, stream)));
        prop_assert!(completions.into_iter().map(|completion| completion.tokens).eq(expected));
    }
}

#[test]
fn a_later_turn_computes_only_its_new_tokens() {
    let limits = SamplerLimits {
        max_sequences: 4,
        max_prefill_tokens: 1000,
        kv_blocks: 200,
        repacks: false,
    };
    let (_, completions, computed) = run_episodes(&[(40, 3), (50, 3)], (0, 5), limits);
    let sampled: usize = completions.iter().map(|completion| completion.tokens.len()).sum();
    // An episode's last token is never fed back.
    assert_eq!(computed, 40 + 50 + 6 * (TURNS as usize - 1) * 5 + sampled - 6);
}

#[test]
fn a_sample_that_is_stopped_early_is_kept_too() {
    let first = Generate { keep: true, ..request(0, vec![7; 10], 1) };
    let mut is_stopped = false;
    let (completions, _) = run_with(&[first], TIGHT, |scheduler, _| {
        if !std::mem::replace(&mut is_stopped, true) {
            scheduler.abort_sample(0, 0);
            scheduler.submit(Generate { continues: Some((0, 0)), ..request(1, vec![7; 11], 1) });
        }
    });
    assert_eq!(completions[0].computed, completions[0].tokens.len());
}

#[test]
fn a_prompt_and_a_common_prefix_are_computed_once() {
    let requests =
        [1, 2].map(|id| request(id, [vec![7; 2 * BLOCK_TOKENS], vec![id as u32; 10]].concat(), 8));
    let limits = SamplerLimits {
        max_sequences: 16,
        max_prefill_tokens: 1000,
        kv_blocks: 100,
        repacks: false,
    };
    let (completions, computed) = run(&requests, limits);
    let fed_back: usize = completions.iter().map(|completion| completion.tokens.len() - 1).sum();
    assert_eq!(computed, 2 * BLOCK_TOKENS + 2 * 10 + fed_back);
}

/// A prompt of 40 tokens takes three passes, and a fourth sample waits.
const TIGHT: SamplerLimits =
    SamplerLimits { max_sequences: 3, max_prefill_tokens: 16, kv_blocks: 20, repacks: false };

#[test]
fn tokens_are_reported_only_to_the_requests_that_ask() {
    let mut requests = [1, 2].map(|id| request(id, vec![7; 40], 2));
    requests[1].report = Report::Tokens { alternatives: 0 };
    let mut reported = Vec::new();
    let (completions, _) =
        run_with(&requests, TIGHT, |scheduler, _| reported.extend(scheduler.take_reported()));
    reported.sort_by_key(|token| token.sample);
    let expected = completions[2..].iter().flat_map(|c| {
        let finish = |place| (place == c.tokens.len()).then_some(c.finish);
        (1..).zip(&c.tokens).map(move |(place, &id)| (2, c.sample, id, finish(place)))
    });
    assert!(expected.eq(reported.iter().map(|t| (t.request, t.sample, t.id, t.finish))));
}

#[test]
fn aborting_a_sample_at_any_stage_leaves_the_others_as_they_were() {
    let requests = [request(1, vec![7; 40], 4)];
    let (all, _) = run(&requests, TIGHT);
    for (sample, pass) in [(0, 1), (1, 3), (3, 1)] {
        let mut passes = 0;
        let (rest, _) = run_with(&requests, TIGHT, |scheduler, _| {
            passes += 1;
            if passes == pass {
                scheduler.abort_sample(1, sample);
            }
        });
        let drawn = |completion: &Completion| (completion.sample, completion.tokens.clone());
        assert!(
            rest.iter().map(drawn).eq(all.iter().map(drawn).filter(|(other, _)| *other != sample))
        );
    }
}
