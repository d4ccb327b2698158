//! GFLOP/s of the tuned matrix multiplication on SmolLM2-135M's shapes. The argument `torch` times
//! torch's instead, and `bf16` changes the dtype.

#![allow(clippy::disallowed_methods)]

use std::time::{Duration, Instant};

use ferl_kernels::Products;
use tch::{Device, Kind, Tensor};

/// Calls `multiply` on each weight in turn, so that they come from memory as in a real model.
fn gflops(weights: &mut [Tensor], rows: i64, mut multiply: impl FnMut(&mut Tensor)) -> f64 {
    let operations = 2.0 * (rows as usize * weights[0].numel()) as f64;
    // Any copies are made here.
    weights.iter_mut().for_each(&mut multiply);
    let (start, mut seconds) = (Instant::now(), Vec::new());
    while start.elapsed() < Duration::from_millis(150) || seconds.len() < 3 {
        let call = Instant::now();
        multiply(&mut weights[seconds.len() % weights.len()]);
        seconds.push(call.elapsed().as_secs_f64());
    }
    seconds.sort_by(f64::total_cmp);
    operations / seconds[seconds.len() / 2] / 1e9
}

fn main() {
    let is_asked = |word: &str| std::env::args().any(|argument| argument == word);
    let is_torch = is_asked("torch");
    let options = (if is_asked("bf16") { Kind::BFloat16 } else { Kind::Float }, Device::Cpu);
    let random = |rows: i64, cols: i64| Tensor::rand([rows, cols], options);
    let product = |c: &mut Tensor, a: &Tensor, b: &Tensor| match is_torch {
        true => drop(a.mm_out(c, b)),
        false => ferl_kernels::matmul_into(c, a, b),
    };
    let add_product = |c: &mut Tensor, a: &Tensor, b: &Tensor| match is_torch {
        true if c.kind() == a.kind() => drop(c.addmm_(a, b)),
        true => *c += a.mm(b),
        false => ferl_kernels::add_matmul(c, a, b),
    };
    println!(
        "{}, {} threads, {:?}; the peak is {:.0}",
        ferl_kernels::instruction_set(),
        tch::get_num_threads(),
        options.0,
        ferl_kernels::peak(options) / 1e9
    );
    println!("{:>14} sampling 1, 8, 16, 32 and 256 rows; training: x w', dy w, dy' x", "weight");
    for (outputs, inputs, tokens) in
        [(960, 576, 1126), (3072, 576, 1126), (576, 1536, 1126), (49152, 576, 512)]
    {
        let copies = 30_000_000 / (outputs * inputs);
        let weight = random(outputs, inputs);
        let weights: &mut Vec<_> = &mut (0..copies).map(|_| weight.copy()).collect();
        print!("{outputs:>7} x {inputs:>4}");
        let (x, mut y) = (random(tokens, inputs), Tensor::ones([tokens, outputs], options));
        let sampling = match ferl_kernels::has_fast_products() {
            true => Products::Repacked(Default::default()),
            false => Products::Plain,
        };
        for rows in [1, 8, 16, 32, 256, tokens] {
            let _chosen = if rows < tokens { sampling.choose() } else { Products::Bulk.choose() };
            let (x, mut y) = (x.narrow(0, 0, rows), y.narrow(0, 0, rows));
            print!(" {:>5.0}", gflops(weights, rows, |w| product(&mut y, &x, &w.tr())));
        }
        let _chosen = Products::Bulk.choose();
        let (mut d_x, d_y) = (x.copy(), y.fill_(0.01));
        print!(" {:>5.0}", gflops(weights, tokens, |w| product(&mut d_x, &d_y, w)));
        let gradients: &mut Vec<_> = &mut weights.iter().map(|w| w.to_kind(Kind::Float)).collect();
        println!(" {:>5.0}", gflops(gradients, tokens, |d_w| add_product(d_w, &d_y.tr(), &x)));
    }
}
