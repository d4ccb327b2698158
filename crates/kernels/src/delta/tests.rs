//! Every version against the rule's definition: token by token, in f64, and with autograd.

use proptest::collection::vec;
use proptest::prelude::*;
use tch::{Device, Kind, Tensor};

use super::{PackedScan, PagedScan};
use crate::backend::Backend;
use crate::cpu::Isa;
use crate::testing::{assert_close, assert_rounded, bf16, coarse_noise, seeded, with_threads};
use crate::types::{DeltaHeads, Recurrence, Segment, StateSlots, StateSpan};

const EPS: f64 = 0.01;

/// The projections and the four weights. Decays range from almost none to almost all.
fn operands(heads: DeltaHeads, rows: usize) -> [Tensor; 5] {
    let channels = heads.key * heads.head_channels();
    [
        coarse_noise(1, &[rows, heads.widths().iter().sum()]),
        coarse_noise(2, &[channels, heads.conv_width]),
        coarse_noise(3, &[heads.value]) * 2.0,
        coarse_noise(4, &[heads.value]) * 2.0,
        coarse_noise(5, &[heads.value_width]),
    ]
}

fn recurrence(heads: DeltaHeads, operands: &[Tensor; 5]) -> Recurrence<'_> {
    let [projections, weights @ ..] = operands.each_ref();
    Recurrence { heads, projections, weights, eps: EPS }
}

/// The outputs of one sequence, whose tokens are `rows` of the projections.
fn definition(x: Recurrence, rows: &[i64]) -> Tensor {
    let (heads, [conv, dt_bias, a_log, norm]) = (x.heads, x.weights);
    let (count, taps, widths) = (rows.len() as i64, heads.conv_width as i64, heads.widths());
    let channels = conv.size()[0];
    let own = x.projections.index_select(0, &Tensor::from_slice(rows));
    let inputs = own.narrow(1, 0, channels).tr();
    let convolved = inputs.conv1d(&conv.unsqueeze(1), None::<Tensor>, 1, taps - 1, 1, channels);
    let own = Tensor::cat(
        &[convolved.narrow(1, 0, count).tr().silu(), own.slice(1, channels, None, 1)],
        1,
    );
    let parts = own.split_with_sizes(widths.map(|width| width as i64), 1);
    let [q, k] = [0, 1].map(|part| {
        let x = parts[part].unflatten(1, [heads.key as i64, -1]);
        let unit = &x / (x.square().sum_dim_intlist(2, true, None) + 1e-6).sqrt();
        unit.repeat_interleave_self_int(heads.group() as i64, 1, None).unsqueeze(2)
    });
    let [v, z] = [2, 3].map(|part| parts[part].unflatten(1, [heads.value as i64, 1, -1]));
    let decay = (-a_log.exp() * (&parts[5] + dt_bias).softplus()).exp();
    let [beta, decay] = [parts[4].sigmoid(), decay].map(|gate| gate.view([count, -1, 1, 1]));
    let size = [heads.value, heads.key_width, heads.value_width].map(|len| len as i64);
    let mut state = Tensor::zeros(size, tch::kind::DOUBLE_CPU);
    let outputs = (0..count).map(|t| {
        let decayed = &state * decay.get(t);
        let written = (v.get(t) - k.get(t).matmul(&decayed)) * beta.get(t);
        state = decayed + k.get(t).transpose(1, 2) * written;
        q.get(t).matmul(&state) / (heads.key_width as f64).sqrt()
    });
    let o = Tensor::stack(&Vec::from_iter(outputs), 0);
    (o.rms_norm([heads.value_width as i64], Some(norm), EPS) * z.silu()).flatten(1, 3)
}

fn backends() -> impl Iterator<Item = Backend> {
    Isa::available().into_iter().map(Backend::Cpu).chain([Backend::Plain])
}

fn shapes() -> impl Strategy<Value = DeltaHeads> {
    (1..4usize, 1..4usize, 2..40usize, 2..70usize, 2..6usize).prop_map(
        |(key, group, key_width, value_width, conv_width)| DeltaHeads {
            key,
            value: key * group,
            key_width,
            value_width,
            conv_width,
        },
    )
}

/// Mostly shorter than the convolution, or else longer than a chunk.
fn lengths() -> impl Strategy<Value = usize> {
    prop_oneof![1..4usize, 20..80usize]
}

/// Segments of these lengths, each after some earlier row or after none.
fn tree(branches: &[(usize, Option<usize>)]) -> Vec<Segment> {
    let mut segments: Vec<Segment> = Vec::new();
    for &(len, after) in branches {
        let start = segments.last().map_or(0, |segment| segment.rows.end);
        let prefix = after.filter(|_| start > 0).map_or_else(Vec::new, |after| {
            let row = after % start;
            let parent = segments.iter().find(|segment| segment.rows.contains(&row)).unwrap();
            parent
                .prefix
                .iter()
                .cloned()
                .chain(std::iter::once(parent.rows.start..row + 1))
                .collect()
        });
        segments.push(Segment { rows: start..start + len, prefix });
    }
    segments
}

/// The output and the five gradients.
fn packed(backend: Backend, segments: &[Segment], x: Recurrence, d_y: &Tensor) -> Vec<Tensor> {
    let scan = PackedScan::on(backend, segments, Device::Cpu);
    let (d_projections, d_weights) = scan.backward(d_y, x);
    [scan.scan(x), d_projections].into_iter().chain(d_weights).collect()
}

/// Three copies of one sequence, which each pass advances by its own number of tokens. The slots
/// begin as NaN. Returns each copy's output.
fn paged(backend: Backend, x: Recurrence, steps: [usize; 3]) -> [Tensor; 3] {
    let mut slots = StateSlots::new(4, 2, x.heads, Device::Cpu);
    let _ = slots.states.fill_(f64::NAN);
    let mut outputs = [const { Vec::new() }; 3];
    for pass in 0..x.rows().div_ceil(*steps.iter().min().unwrap()) {
        let spans = (0..3).map(|copy| StateSpan {
            positions: pass * steps[copy]..x.rows().min((pass + 1) * steps[copy]),
            slot: 2 - copy as u32,
        });
        let spans = Vec::from_iter(spans.filter(|span| !span.positions.is_empty()));
        let rows = spans.iter().flat_map(|span| span.positions.clone()).map(|row| row as i64);
        let projections =
            &x.projections.index_select(0, &Tensor::from_slice(&Vec::from_iter(rows)));
        let scan = PagedScan::on(backend, &slots, &spans);
        let y = scan.scan(Recurrence { projections, ..x }, &mut slots, 1);
        let lens = Vec::from_iter(spans.iter().map(|span| span.positions.len() as i64));
        for (span, y) in spans.iter().zip(y.split_with_sizes(lens, 0)) {
            outputs[2 - span.slot as usize].push(y);
        }
    }
    for untouched in [slots.states.get(3), slots.states.select(1, 0)] {
        assert_eq!(untouched.isnan().all().int64_value(&[]), 1);
    }
    outputs.map(|parts| Tensor::cat(&parts, 0))
}

proptest! {
    #![proptest_config(seeded(12))]

    #[test]
    fn a_pack_gives_each_sequence_what_it_has_alone(
        heads in shapes(),
        branches in vec((lengths(), proptest::option::weighted(0.8, 0..1000usize)), 1..7),
    ) {
        let segments = tree(&branches);
        let rows = segments.last().unwrap().rows.end;
        let (operands, d_y) = (operands(heads, rows), coarse_noise(6, &[rows, heads.output_width()]));
        let leaves = operands.each_ref().map(|x| x.to_kind(Kind::Double).set_requires_grad(true));
        let outputs = segments.iter().map(|segment| {
            let context = Vec::from_iter(segment.context().flatten().map(|row| row as i64));
            definition(recurrence(heads, &leaves), &context).slice(0, -(segment.rows.len() as i64), None, 1)
        });
        let y = Tensor::cat(&Vec::from_iter(outputs), 0);
        let mut expected = Tensor::run_backward(&[(&y * &d_y).sum(None)], &leaves, false, false);
        expected.insert(0, y.detach());
        let narrow = operands.each_ref().map(bf16);
        for backend in backends() {
            let run = || packed(backend, &segments, recurrence(heads, &operands), &d_y);
            let wide = with_threads(1, run);
            wide.iter().zip(&expected).for_each(|(actual, expected)| assert_close(actual, expected, 2e-5));
            let rounded = packed(backend, &segments, recurrence(heads, &narrow), &bf16(&d_y));
            (0..2).for_each(|index| assert_rounded(&rounded[index], &wide[index]));
            (2..6).for_each(|index| assert_close(&rounded[index], &expected[index], 2e-5));
            if let Backend::Cpu(_) = backend {
                prop_assert!(with_threads(3, run) == wide);
            }
        }
    }

    #[test]
    fn slots_carry_a_sequence_from_pass_to_pass(heads in shapes(), rows in 1..90usize, step in 2..70usize) {
        let operands = operands(heads, rows);
        let exact = operands.each_ref().map(|x| x.to_kind(Kind::Double));
        let expected = definition(recurrence(heads, &exact), &Vec::from_iter(0..rows as i64));
        let narrow = operands.each_ref().map(bf16);
        for backend in backends() {
            let wide = paged(backend, recurrence(heads, &operands), [1, rows, step]);
            wide.iter().for_each(|y| assert_close(y, &expected, 1e-5));
            let rounded = paged(backend, recurrence(heads, &narrow), [1, rows, step]);
            rounded.iter().zip(&wide).for_each(|(rounded, wide)| assert_rounded(rounded, wide));
            if let Backend::Cpu(_) = backend {
                prop_assert!(wide[0] == wide[1] && wide[0] == wide[2]);
            }
        }
    }
}
