//! GFLOP/s of the tuned matrix multiplication on SmolLM2-135M's shapes. The argument `torch` times
//! torch's instead, and `bf16` changes the dtype.

#![allow(clippy::disallowed_methods)]

use std::time::{Duration, Instant};

use tch::{Device, Kind, Tensor};

/// Outputs, inputs, the rows of a micro-batch of the update, and how many such weights the model has.
const WEIGHTS: [(i64, i64, i64, f64); 5] = [
    (960, 576, 1126, 30.0),
    (576, 576, 1126, 30.0),
    (3072, 576, 1126, 30.0),
    (576, 1536, 1126, 30.0),
    (49152, 576, 512, 1.0),
];
const SAMPLED_ROWS: [i64; 5] = [1, 8, 16, 32, 256];
const COLUMNS: usize = SAMPLED_ROWS.len() + 3;

/// The cost of one row, so that GEMMs of different heights add up.
#[derive(Clone, Copy, Default)]
struct Timing {
    operations: f64,
    seconds: f64,
}

struct Bench {
    is_torch: bool,
    options: (Kind, Device),
}

impl Bench {
    fn product(&self, c: &mut Tensor, a: &Tensor, b: &Tensor) {
        match self.is_torch {
            true => drop(a.mm_out(c, b)),
            false => ferl_kernels::matmul_into(c, a, b),
        }
    }

    fn add_product(&self, c: &mut Tensor, a: &Tensor, b: &Tensor) {
        match self.is_torch {
            true if c.kind() == a.kind() => drop(c.addmm_(a, b)),
            true => *c += a.mm(b),
            false => ferl_kernels::add_matmul(c, a, b),
        }
    }

    /// Calls `multiply` on each weight in turn, so that they come from memory as in a real model.
    fn time(
        &self,
        weights: &mut [Tensor],
        rows: i64,
        mut multiply: impl FnMut(&mut Tensor),
    ) -> Timing {
        let operations = 2.0 * weights[0].numel() as f64;
        let mut round = || {
            let start = Instant::now();
            weights.iter_mut().for_each(&mut multiply);
            start.elapsed().as_secs_f64() / (rows as usize * weights.len()) as f64
        };
        let _warm_up = round();
        let (start, mut rounds) = (Instant::now(), Vec::new());
        while start.elapsed() < Duration::from_millis(150) || rounds.len() < 3 {
            rounds.push(round());
        }
        rounds.sort_by(f64::total_cmp);
        Timing { operations, seconds: rounds[rounds.len() / 2] }
    }

    fn time_weight(&self, outputs: i64, inputs: i64, tokens: i64) -> Vec<Timing> {
        let weight = Tensor::rand([outputs, inputs], self.options);
        let copies = 30_000_000 / (outputs * inputs);
        let weights = &mut Vec::from_iter((0..copies).map(|_| weight.copy()));
        let x = Tensor::rand([tokens, inputs], self.options);
        let mut y = Tensor::ones([tokens, outputs], self.options);

        let mut timings = Vec::new();
        for rows in SAMPLED_ROWS {
            let (x, mut y) = (x.narrow(0, 0, rows), y.narrow(0, 0, rows));
            timings.push(self.time(weights, rows, |w| self.product(&mut y, &x, &w.tr())));
        }
        timings.push(self.time(weights, tokens, |w| self.product(&mut y, &x, &w.tr())));
        let (mut d_x, d_y) = (x.copy(), y.fill_(0.01));
        timings.push(self.time(weights, tokens, |w| self.product(&mut d_x, &d_y, w)));
        let d_ws = &mut Vec::from_iter(weights.iter().map(|w| w.to_kind(Kind::Float)));
        timings.push(self.time(d_ws, tokens, |d_w| self.add_product(d_w, &d_y.tr(), &x)));
        timings
    }

    fn show(&self, name: &str, timings: &[Timing]) {
        print!("{name:>14}");
        for Timing { operations, seconds } in timings {
            print!(" {:>5.0}", operations / seconds / 1e9);
        }
        println!();
    }
}

fn main() {
    let is_asked = |word: &str| std::env::args().any(|argument| argument == word);
    let options = (if is_asked("bf16") { Kind::BFloat16 } else { Kind::Float }, Device::Cpu);
    let bench = Bench { is_torch: is_asked("torch"), options };
    println!(
        "{}, {} threads, {:?}; the peak is {:.0}",
        ferl_kernels::instruction_set(),
        tch::get_num_threads(),
        options.0,
        ferl_kernels::peak(options) / 1e9
    );
    println!("{:>14} sampling 1, 8, 16, 32 and 256 rows; training: x w', dy w, dy' x", "weight");
    let mut model = [Timing::default(); COLUMNS];
    for (outputs, inputs, tokens, count) in WEIGHTS {
        let timings = bench.time_weight(outputs, inputs, tokens);
        bench.show(&format!("{outputs} x {inputs:>4}"), &timings);
        for (total, timing) in model.iter_mut().zip(timings) {
            total.operations += count * timing.operations;
            total.seconds += count * timing.seconds;
        }
    }
    bench.show("whole model", &model);
}
