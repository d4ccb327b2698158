use ferl_base::{Purpose, Stream};
use ferl_kernels::BLOCK_TOKENS;
use ferl_protocol::{Finish, Report, SamplingParams};
use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};

use super::stand_in::{Device, hashes, next_token};
use super::*;
use crate::memory::pool_blocks;

const MAX_TOKENS: usize = 70;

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

/// The cache groups of stand-in models.
const FULL: &[Reach] = &[Reach::Full];
const WINDOWED: &[Reach] = &[Reach::Full, Reach::Window(40)];
const HYBRID: &[Reach] = &[Reach::Full, Reach::State];
const MIXED: &[Reach] = &[Reach::Full, Reach::Window(1), Reach::State, Reach::Window(33)];

fn models() -> impl Strategy<Value = &'static [Reach]> {
    proptest::sample::select(&[FULL, WINDOWED, HYBRID, MIXED][..])
}

type Setup = (&'static [Reach], SamplerLimits, Mode);

fn limits(max_sequences: usize, max_prefill_tokens: usize, kv_blocks: usize) -> SamplerLimits {
    SamplerLimits { max_sequences, max_prefill_tokens, kv_blocks, resident_sequences: 100 }
}

fn pools(model: &[Reach], limits: SamplerLimits) -> Vec<(Reach, usize)> {
    model.iter().map(|&reach| (reach, pool_blocks(reach, limits))).collect()
}

/// Returns the completions in order, and the number of tokens computed.
fn run(requests: &[Generate], setup: Setup) -> (Vec<Completion>, usize) {
    run_with(requests, setup, |_, _| {})
}

fn run_with(
    requests: &[Generate],
    (model, limits, mode): Setup,
    mut after_pass: impl FnMut(&mut Scheduler, &[Completion]),
) -> (Vec<Completion>, usize) {
    let mut scheduler = Scheduler::new(limits);
    requests
        .iter()
        .for_each(|request| scheduler.submit(request.clone(), Placement::default(), false));
    scheduler.use_cache(&pools(model, limits));
    let (mut device, free) = (Device::new(&pools(model, limits)), scheduler.cache.free_counts());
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
    assert_eq!(scheduler.cache.free_counts(), free, "blocks leaked");
    completions.sort_by_key(|completion| (completion.request, completion.sample));
    (completions, computed)
}

fn alone(request: &Generate, stream: Stream) -> Vec<u32> {
    let mut tokens: Vec<u32> = Vec::new();
    while tokens.len() < MAX_TOKENS && tokens.last() != Some(&0) {
        let context = hashes(request.prompt.iter().chain(&tokens));
        tokens.push(next_token(&context, stream.uniform(tokens.len() as u64)));
    }
    tokens
}

const TURNS: usize = 3;

/// What a later turn drops of the one before.
#[derive(Debug, Clone, Copy)]
enum Dropped {
    /// So many of the last tokens.
    Tail(usize),
    /// The response, and so many tokens before it.
    Response(usize),
}

/// Runs episodes whose later turns drop some tokens and add `added` others.
/// Returns every request, every completion and the number of tokens computed.
fn run_episodes(
    prompts: &[(usize, u64)],
    (dropped, added): (Dropped, usize),
    turns: usize,
    setup: Setup,
) -> (Vec<Generate>, Vec<Completion>, usize) {
    let first: Vec<_> = (prompts.iter().enumerate())
        .map(|(id, &(length, samples))| request(id, vec![7 + id as u32; length], samples))
        .map(|request| Generate { keep: true, ..request })
        .collect();
    let mut all: Vec<_> = first.iter().map(|request| (1, request.clone())).collect();
    let (completions, computed) = run_with(&first, setup, |scheduler, finished| {
        for completion in finished {
            let (turn, before) = &all[completion.request as usize];
            let mut prompt = [&before.prompt[..], &completion.tokens].concat();
            prompt.truncate(match dropped {
                Dropped::Tail(count) => prompt.len().saturating_sub(count),
                Dropped::Response(count) => before.prompt.len().saturating_sub(count),
            });
            prompt.extend(vec![(60 + 4 * turn + completion.sample) as u32; added]);
            let continues = Some((completion.request, completion.sample));
            let next = Generate { keep: true, continues, ..request(all.len(), prompt, 1) };
            if *turn < turns {
                scheduler.submit(next.clone(), Placement::default(), false);
                all.push((turn + 1, next));
            }
        }
    });
    (all.into_iter().map(|(_, request)| request).collect(), completions, computed)
}

proptest! {
    #![proptest_config(Config { cases: 300, rng_seed: RngSeed::Fixed(0), failure_persistence: None, ..Config::default() })]

    #[test]
    fn limits_never_change_the_tokens(
        prompts in proptest::collection::vec((0..100usize, 1..28usize, 1..6u64), 1..7),
        max_sequences in 1..12usize, max_prefill_tokens in 1..150usize, spare_blocks in 0..25usize,
        model in models(), resident_sequences in 1..16usize, mode in modes(), restart in proptest::option::of((1..60usize, 1..4usize)),
    ) {
        let requests: Vec<_> = (prompts.iter().enumerate())
            .map(|(id, &(common, own, samples))| request(id, [vec![7; common], vec![id as u32; own]].concat(), samples))
            .collect();
        let kv_blocks = (128 + MAX_TOKENS).div_ceil(BLOCK_TOKENS) + 1 + spare_blocks;
        let limits = SamplerLimits { max_sequences, max_prefill_tokens, kv_blocks, resident_sequences };
        let mut passes = 0;
        let (completions, _) = run_with(&requests, (model, limits, mode), |scheduler, _| {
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
        prompts in proptest::collection::vec((1..100usize, 1..4u64), 1..5),
        dropped in prop_oneof![
            prop_oneof![Just(0), Just(1), 0..80usize].prop_map(Dropped::Tail),
            (0..40usize).prop_map(Dropped::Response),
        ],
        added in 1..40usize,
        max_sequences in 1..8usize, max_prefill_tokens in 1..150usize, spare_blocks in 0..40usize,
        model in models(), resident_sequences in 1..24usize, mode in modes(),
    ) {
        let kv_blocks = (TURNS * (MAX_TOKENS + 40) + 60).div_ceil(BLOCK_TOKENS) + 1 + spare_blocks;
        let limits = SamplerLimits { max_sequences, max_prefill_tokens, kv_blocks, resident_sequences };
        let (requests, completions, computed) = run_episodes(&prompts, (dropped, added), TURNS, (model, limits, mode));
        let discarded = computed - completions.iter().map(|completion| completion.computed).sum::<usize>();
        let stops = completions.iter().filter(|completion| completion.finish == Finish::StopToken);
        prop_assert!(discarded <= usize::from(mode == Mode::Ahead) * stops.count());
        let expected = requests.iter().flat_map(|r| r.streams.iter().map(|&stream| alone(r, stream)));
        prop_assert!(completions.into_iter().map(|completion| completion.tokens).eq(expected));
    }
}

#[test]
fn a_later_turn_computes_only_its_new_tokens() {
    for (model, mode) in
        [FULL, WINDOWED, HYBRID].into_iter().flat_map(|it| MODES.map(|mode| (it, mode)))
    {
        let setup = (model, limits(4, 1000, 200), mode);
        let (_, completions, computed) =
            run_episodes(&[(40, 3), (50, 3)], (Dropped::Tail(0), 5), TURNS, setup);
        let [sampled, counted] = [|it: &Completion| it.tokens.len(), |it: &Completion| it.computed]
            .map(|count| completions.iter().map(count).sum::<usize>());
        // An episode's last token is never fed back.
        let needed = 40 + 50 + 6 * (TURNS - 1) * 5 + sampled - 6;
        // Running ahead feeds each stop token. A state keeps it, so the next turn does not count it.
        let stops = completions.iter().filter(|it| it.finish == Finish::StopToken).count();
        assert!(stops > 0 && computed - counted <= usize::from(mode == Mode::Ahead) * stops);
        assert!(counted == needed || (model != FULL && counted < needed && needed <= computed));
    }
}

#[test]
fn an_episode_whose_history_is_rewritten_costs_the_same_at_each_turn() {
    const ADDED: usize = 150;
    // With room for one episode's state and two snapshots.
    let limits = SamplerLimits { resident_sequences: 3, ..limits(4, 1000, 300) };
    for (model, mode) in [WINDOWED, HYBRID].into_iter().flat_map(|it| MODES.map(|mode| (it, mode)))
    {
        for (dropped, most) in [(0, 40), (2, 40), (100, 2 * (ADDED - 100) + BLOCK_TOKENS)] {
            let rewrite = (Dropped::Response(dropped), ADDED);
            let (_, turns, _) = run_episodes(&[(200, 1)], rewrite, 30, (model, limits, mode));
            let again = turns[1..].iter().map(|it| it.computed + 1 - it.tokens.len() - ADDED);
            let mean = again.sum::<usize>() / (turns.len() - 1);
            assert!(mean <= most, "{mean} tokens again in a turn, with {dropped} dropped");
        }
    }
}

#[test]
fn more_episodes_than_slots_take_turns_and_keep_their_snapshots() {
    const ADDED: usize = 100;
    for (resident_sequences, mode) in [6, 7].into_iter().flat_map(|it| MODES.map(|mode| (it, mode)))
    {
        let setup = (HYBRID, SamplerLimits { resident_sequences, ..limits(8, 1000, 400) }, mode);
        let (_, turns, _) = run_episodes(&[(100, 1); 8], (Dropped::Response(2), ADDED), 10, setup);
        let again = turns.iter().map(|it| it.computed + 1 - it.tokens.len() - ADDED);
        let mean = again.sum::<usize>() / turns.len();
        assert!(mean <= 40, "{mean} tokens again in a turn, with {resident_sequences} slots");
    }
}

#[test]
fn windows_and_states_let_long_sequences_run_together_in_pools_of_a_fixed_size() {
    let requests = [1, 2, 3].map(|id| request(id, vec![id as u32; 1000], 2));
    let limits = SamplerLimits { resident_sequences: 6, ..limits(6, 64, 200) };
    for (model, blocks) in [(WINDOWED, 26), (HYBRID, 6)] {
        assert_eq!(pools(model, limits)[1].1, blocks);
        let mut most_running = 0;
        let (completions, computed) =
            run_with(&requests, (model, limits, Mode::InTurn), |it, _| {
                most_running = most_running.max(it.running.len());
            });
        assert_eq!((completions, computed), run(&requests, (FULL, limits, Mode::InTurn)));
        assert!(most_running >= 4);
    }
}

#[test]
fn a_sample_that_is_stopped_early_is_kept_too() {
    let first = Generate { keep: true, ..request(0, vec![7; 10], 1) };
    for mode in MODES {
        let mut is_stopped = false;
        let (completions, _) =
            run_with(std::slice::from_ref(&first), (HYBRID, TIGHT, mode), |scheduler, _| {
                if !std::mem::replace(&mut is_stopped, true) {
                    scheduler.abort_sample(0, 0);
                    scheduler.submit(
                        Generate { continues: Some((0, 0)), ..request(1, vec![7; 11], 1) },
                        Placement::default(),
                        false,
                    );
                }
            });
        assert_eq!(completions[0].computed, completions[0].tokens.len());
    }
}

#[test]
fn a_prompt_and_a_common_prefix_are_computed_once() {
    let prompt = |id| [vec![7; 2 * BLOCK_TOKENS], vec![id as u32; 10]].concat();
    let requests = [1, 2, 3].map(|id| request(id, prompt(id), 8));
    for model in [FULL, WINDOWED, HYBRID] {
        let run = |mode| run(&requests, (model, limits(24, 1000, 100), mode));
        let (completions, computed) = run(Mode::InTurn);
        let fed_back: usize = completions.iter().map(|done| done.tokens.len() - 1).sum();
        assert_eq!(computed, 2 * BLOCK_TOKENS + 3 * 10 + fed_back);

        // Running ahead wastes one token for each stop token before the limit, and no other.
        let stopped = completions.iter().filter(|done| done.tokens.len() < MAX_TOKENS).count();
        assert!(0 < stopped && stopped < completions.len());
        assert_eq!(run(Mode::Ahead), (completions, computed + stopped));
    }
}

#[test]
fn prompts_that_are_not_neighbours_share_a_start_once_it_has_been_seen_twice() {
    let prompt = |id| [vec![7 + id as u32 % 2; 100], vec![id as u32; 10]].concat();
    let requests = Vec::from_iter((0..8).map(|id| request(id, prompt(id), 4)));
    let computed = |model| run(&requests, (model, limits(32, 1000, 200), Mode::InTurn)).1;
    assert_eq!(computed(HYBRID), computed(FULL) + 2 * 96);
}

#[test]
fn a_shared_start_keeps_its_snapshot_while_groups_wait_for_slots() {
    let prompt = |id| [vec![7; 2 * BLOCK_TOKENS], vec![id as u32; 10]].concat();
    let requests = Vec::from_iter((10..22).map(|id| request(id, prompt(id), 2)));
    let limits = SamplerLimits { resident_sequences: 7, ..limits(24, 1000, 200) };
    let (completions, computed) = run(&requests, (HYBRID, limits, Mode::InTurn));
    let fed_back: usize = completions.iter().map(|done| done.tokens.len() - 1).sum();
    assert_eq!(computed, 2 * BLOCK_TOKENS + 12 * 10 + fed_back);
}

/// A prompt of 40 tokens takes three passes, and a fourth sample waits.
const TIGHT: SamplerLimits = SamplerLimits {
    max_sequences: 3,
    max_prefill_tokens: 16,
    kv_blocks: 20,
    resident_sequences: 3,
};

#[test]
fn tokens_are_reported_only_to_the_requests_that_ask() {
    let mut requests = [1, 2].map(|id| request(id, vec![7; 40], 2));
    requests[1].report = Report::Tokens { alternatives: 0 };
    for mode in MODES {
        let mut reported = Vec::new();
        let (completions, _) = run_with(&requests, (FULL, TIGHT, mode), |scheduler, _| {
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
    let (all, _) = run(&requests, (FULL, TIGHT, Mode::InTurn));
    let stages = [(0, 1), (1, 3), (3, 1), (1, 5)];
    for (mode, (sample, pass)) in MODES.into_iter().flat_map(|m| stages.map(|stage| (m, stage))) {
        let mut passes = 0;
        let (rest, _) = run_with(&requests, (MIXED, TIGHT, mode), |scheduler, _| {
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
        scheduler.use_cache(&pools(FULL, TIGHT));
        scheduler.submit(request(0, vec![7; 5], 1), Placement::default(), false);
        let [first, second] = [(); 2].map(|()| {
            assert_eq!(scheduler.schedule().sequences.len(), 1);
            scheduler.launch()
        });
        scheduler.record(first, drawn(first_token, -1.0), 0).unwrap();
        assert_eq!(scheduler.record(second, drawn(1, f32::NAN), 0).is_err(), is_error);
    }
}
