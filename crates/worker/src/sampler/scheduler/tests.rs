use ferl_base::{Purpose, Stream};
use ferl_protocol::{Finish, Report, SamplingParams};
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

/// Whether each pass is launched before the last is recorded.
#[derive(Debug, Clone, Copy, PartialEq)]
enum Mode {
    InTurn,
    Ahead,
}

const MODES: [Mode; 2] = [Mode::InTurn, Mode::Ahead];

fn modes() -> impl Strategy<Value = Mode> {
    proptest::sample::select(&MODES[..])
}

/// A stand-in device. Each place of its cache holds the token itself.
struct Device {
    cache: Vec<[u32; BLOCK_TOKENS]>,
    last_drawn: Vec<u32>,
}

impl Device {
    fn execute(&mut self, Batch { copies, sequences }: Batch) -> Vec<(Sampled, Alternatives)> {
        let cache = &mut self.cache;
        copies.into_iter().for_each(|(from, to)| cache[to as usize] = cache[from as usize]);
        let slot = |s: &Sequence, p: usize| (s.blocks[p / BLOCK_TOKENS] as usize, p % BLOCK_TOKENS);
        self.last_drawn = {
            // As under a graph, the decoding rows are computed when all others have been.
            let mut drawn = vec![Vec::new(); sequences.len()];
            for is_decoding in [false, true] {
                let part =
                    sequences.iter().enumerate().filter(|s| s.1.is_decoding() == is_decoding);
                for (_, s) in part.clone() {
                    let fed = s.fed_draw().map(|draw| self.last_drawn[draw]);
                    let tokens = Vec::from_iter(s.known_tokens().iter().copied().chain(fed));
                    assert_eq!(tokens.len(), s.planned.len());
                    for ((block, place), token) in s.planned.clone().map(|p| slot(s, p)).zip(tokens)
                    {
                        cache[block][place] = token;
                    }
                }
                for (index, s) in part {
                    let context = (0..s.planned.end).map(|p| slot(s, p)).map(|(b, p)| cache[b][p]);
                    drawn[index]
                        .extend(s.draws().map(|it| next_token(context.clone(), it.uniform)));
                }
            }
            drawn.concat()
        };
        let sampled = |&token: &u32| (Sampled { token, ..Sampled::default() }, Vec::new());
        self.last_drawn.iter().map(sampled).collect()
    }
}

/// Returns the completions in order, and the number of tokens computed.
fn run(requests: &[Generate], limits: SamplerLimits, mode: Mode) -> (Vec<Completion>, usize) {
    run_with(requests, limits, mode, |_, _| {})
}

fn run_with(
    requests: &[Generate],
    limits: SamplerLimits,
    mode: Mode,
    mut after_pass: impl FnMut(&mut Scheduler, &[Completion]),
) -> (Vec<Completion>, usize) {
    let mut scheduler = Scheduler::new(limits);
    requests.iter().for_each(|request| scheduler.submit(request.clone()));
    let cache = vec![[u32::MAX - 1; BLOCK_TOKENS]; limits.kv_blocks];
    let mut device = Device { cache, last_drawn: Vec::new() };
    let (mut completions, mut computed, mut in_flight) = (Vec::new(), 0, None);
    while !scheduler.is_idle() {
        let max_sequences = scheduler.limits.max_sequences;
        let batch = scheduler.schedule();
        assert!(!batch.sequences.is_empty() || in_flight.is_some(), "no progress");
        assert!(batch.sequences.iter().map(|s| s.samples.len()).sum::<usize>() <= max_sequences);
        computed += batch.token_count();
        let drawn = (!batch.sequences.is_empty()).then(|| device.execute(batch));
        let mut pass = drawn.map(|drawn| (scheduler.launch(), drawn));
        if mode == Mode::Ahead {
            pass = std::mem::replace(&mut in_flight, pass);
        }
        let finished = pass.map_or(vec![], |(id, drawn)| scheduler.record(id, drawn, 0).unwrap());
        after_pass(&mut scheduler, &finished);
        completions.extend(finished);
    }
    scheduler.abort(&Vec::from_iter(completions.iter().map(|completion| completion.request)));
    assert_eq!(scheduler.pool.free_count(), limits.kv_blocks, "blocks leaked");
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
    mode: Mode,
) -> (Vec<Generate>, Vec<Completion>, usize) {
    let first: Vec<_> = (prompts.iter().enumerate())
        .map(|(id, &(length, samples))| request(id, vec![7 + id as u32; length], samples))
        .map(|request| Generate { keep: true, ..request })
        .collect();
    let mut all: Vec<_> = first.iter().map(|request| (1, request.clone())).collect();
    let (completions, computed) = run_with(&first, limits, mode, |scheduler, finished| {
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
        mode in modes(), restart in proptest::option::of((1..60usize, 1..4usize)),
    ) {
        let requests: Vec<_> = (prompts.iter().enumerate())
            .map(|(id, &(common, own, samples))| request(id, [vec![7; common], vec![id as u32; own]].concat(), samples))
            .collect();
        let kv_blocks = (128 + MAX_TOKENS).div_ceil(BLOCK_TOKENS) + 1 + spare_blocks;
        let limits = SamplerLimits { max_sequences, max_prefill_tokens, kv_blocks };
        let mut passes = 0;
        let (completions, _) = run_with(&requests, limits, mode, |scheduler, _| {
            passes += 1;
            if let Some((_, max_sequences)) = restart.filter(|&(pass, _)| pass == passes) {
                scheduler.restart(SamplerLimits { max_sequences, ..limits });
            }
        });
        let expected = requests.iter().flat_map(|r| r.streams.iter().map(|&stream| alone(r, stream)));
        prop_assert!(completions.into_iter().map(|completion| completion.tokens).eq(expected));
    }

    #[test]
    fn kept_and_evicted_turns_give_the_same_tokens(
        prompts in proptest::collection::vec((1..70usize, 1..4u64), 1..5),
        dropped in prop_oneof![Just(0), 0..80usize], added in 1..40usize,
        max_sequences in 1..8usize, max_prefill_tokens in 1..150usize, spare_blocks in 0..40usize,
        mode in modes(),
    ) {
        let kv_blocks = (TURNS as usize * (MAX_TOKENS + 40) + 30).div_ceil(BLOCK_TOKENS) + 1 + spare_blocks;
        let limits = SamplerLimits { max_sequences, max_prefill_tokens, kv_blocks };
        let (requests, completions, computed) = run_episodes(&prompts, (dropped, added), limits, mode);
        let discarded = computed - completions.iter().map(|completion| completion.computed).sum::<usize>();
        let stops = completions.iter().filter(|completion| completion.finish == Finish::StopToken);
        prop_assert!(discarded <= usize::from(mode == Mode::Ahead) * stops.count());
        let expected = requests.iter().flat_map(|r| r.streams.iter().map(|&stream| alone(r, stream)));
        prop_assert!(completions.into_iter().map(|completion| completion.tokens).eq(expected));
    }
}

#[test]
fn a_later_turn_computes_only_its_new_tokens() {
    let limits = SamplerLimits { max_sequences: 4, max_prefill_tokens: 1000, kv_blocks: 200 };
    let episodes = |mode| run_episodes(&[(40, 3), (50, 3)], (0, 5), limits, mode);
    let (_, completions, computed) = episodes(Mode::InTurn);
    let sampled: usize = completions.iter().map(|completion| completion.tokens.len()).sum();
    // An episode's last token is never fed back.
    assert_eq!(computed, 40 + 50 + 6 * (TURNS as usize - 1) * 5 + sampled - 6);
    // Turns end in another order, and so get other streams.
    let completions = episodes(Mode::Ahead).1;
    let [sampled, counted] = [|it: &Completion| it.tokens.len(), |it: &Completion| it.computed]
        .map(|count| completions.iter().map(count).sum::<usize>());
    assert_eq!(counted, 40 + 50 + 6 * (TURNS as usize - 1) * 5 + sampled - 6);
}

#[test]
fn a_sample_that_is_stopped_early_is_kept_too() {
    let first = Generate { keep: true, ..request(0, vec![7; 10], 1) };
    for mode in MODES {
        let mut is_stopped = false;
        let (completions, _) =
            run_with(std::slice::from_ref(&first), TIGHT, mode, |scheduler, _| {
                if !std::mem::replace(&mut is_stopped, true) {
                    scheduler.abort_sample(0, 0);
                    scheduler
                        .submit(Generate { continues: Some((0, 0)), ..request(1, vec![7; 11], 1) });
                }
            });
        assert_eq!(completions[0].computed, completions[0].tokens.len());
    }
}

#[test]
fn a_prompt_and_a_common_prefix_are_computed_once() {
    let requests =
        [1, 2].map(|id| request(id, [vec![7; 2 * BLOCK_TOKENS], vec![id as u32; 10]].concat(), 8));
    let limits = SamplerLimits { max_sequences: 16, max_prefill_tokens: 1000, kv_blocks: 100 };
    let (completions, computed) = run(&requests, limits, Mode::InTurn);
    let fed_back: usize = completions.iter().map(|completion| completion.tokens.len() - 1).sum();
    assert_eq!(computed, 2 * BLOCK_TOKENS + 2 * 10 + fed_back);

    // Running ahead wastes one token for each stop token that comes before the limit, and no other.
    let stopped = completions.iter().filter(|done| done.tokens.len() < MAX_TOKENS).count();
    assert!(0 < stopped && stopped < completions.len());
    assert_eq!(run(&requests, limits, Mode::Ahead), (completions, computed + stopped));
}

/// A prompt of 40 tokens takes three passes, and a fourth sample waits.
const TIGHT: SamplerLimits =
    SamplerLimits { max_sequences: 3, max_prefill_tokens: 16, kv_blocks: 20 };

#[test]
fn tokens_are_reported_only_to_the_requests_that_ask() {
    let mut requests = [1, 2].map(|id| request(id, vec![7; 40], 2));
    requests[1].report = Report::Tokens { alternatives: 0 };
    for mode in MODES {
        let mut reported = Vec::new();
        let (completions, _) = run_with(&requests, TIGHT, mode, |scheduler, _| {
            reported.extend(scheduler.take_reported())
        });
        reported.sort_by_key(|token| token.sample);
        let expected = completions[2..].iter().flat_map(|c| {
            let finish = |place| (place == c.tokens.len()).then_some(c.finish);
            (1..).zip(&c.tokens).map(move |(place, &id)| (2, c.sample, id, finish(place)))
        });
        assert!(expected.eq(reported.iter().map(|t| (t.request, t.sample, t.id, t.finish))));
    }
}

#[test]
fn aborting_a_sample_at_any_stage_leaves_the_others_as_they_were() {
    let requests = [request(1, vec![7; 40], 4)];
    let (all, _) = run(&requests, TIGHT, Mode::InTurn);
    let stages = [(0, 1), (1, 3), (3, 1), (1, 5)];
    for (mode, (sample, pass)) in MODES.into_iter().flat_map(|m| stages.map(|stage| (m, stage))) {
        let mut passes = 0;
        let (rest, _) = run_with(&requests, TIGHT, mode, |scheduler, _| {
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

#[test]
fn a_draw_that_is_not_finite_is_an_error_unless_it_is_discarded() {
    let drawn = |token, log_prob| vec![(Sampled { token, log_prob, entropy: 0.0 }, Vec::new())];
    for (first_token, is_error) in [(0, false), (1, true)] {
        let mut scheduler = Scheduler::new(TIGHT);
        scheduler.submit(request(0, vec![7; 5], 1));
        let [first, second] = [(); 2].map(|()| {
            assert_eq!(scheduler.schedule().sequences.len(), 1);
            scheduler.launch()
        });
        scheduler.record(first, drawn(first_token, -1.0), 0).unwrap();
        assert_eq!(scheduler.record(second, drawn(1, f32::NAN), 0).is_err(), is_error);
    }
}
