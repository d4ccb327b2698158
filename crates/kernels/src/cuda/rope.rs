//! Launches of the kernels that normalise and rotate queries and keys.

use tch::{Kind, Tensor};

use super::Kernel;
use super::launch::{Argument, Module, options, rows_and_width, threads_for};
use super::rows::constants;
use crate::types::{Heads, Rotary, Rotation};

const MAX_THREADS: usize = 256;

/// A [`Rotary`] whose shapes the fused kernels take.
pub struct Fused<'a> {
    module: Module,
    heads: Heads,
    pub operands: Operands<'a>,
}

/// The last parameters of each kernel that rotates. The default, all null, rotates nothing.
#[derive(Default)]
pub struct Operands<'a> {
    /// The cosines, the sines, and the weights of the queries' and of the keys' norm.
    tensors: [Option<&'a Tensor>; 4],
    /// The angles of each token.
    angles: usize,
    /// The norms' epsilon and offset.
    constants: [f32; 2],
}

impl Operands<'_> {
    pub fn after<'a>(&'a self, first: &[&'a dyn Argument]) -> Vec<&'a dyn Argument> {
        let [cos, sin, query_weight, key_weight] = &self.tensors;
        let [eps, offset] = &self.constants;
        [first, &[cos, sin, &self.angles, query_weight, key_weight, eps, offset]].concat()
    }
}

/// The threads that share a row, each with sixteen values of a head.
pub fn threads_of_a_row(heads: Heads) -> usize {
    (heads.query + heads.key_value) * (heads.width / 16).next_power_of_two()
}

impl<'a> Fused<'a> {
    pub fn new(qkv: &Tensor, Rotary { heads, rotation, norms }: Rotary<'a>) -> Option<Self> {
        let (Rotation { cos, sin }, (tokens, angles)) = (rotation, rows_and_width(&rotation.cos));
        let suits = heads.width.is_multiple_of(16) && heads.width <= 256;
        Module::on_eights(Kernel::Rope, &[cos, sin], angles).filter(|_| suits)?;
        let [query_weight, key_weight] = norms.map_or([None; 2], |norms| norms.weights.map(Some));
        let alike = Vec::from_iter([Some(qkv), query_weight, key_weight].into_iter().flatten());
        let module =
            Module::on_eights(Kernel::Rope, &alike, heads.value_width)?.for_heads(heads, 1);
        let (rows, width) = rows_and_width(qkv);
        assert!(width == heads.qkv_width() && alike[1..].iter().all(|w| w.numel() == heads.width));
        assert!(tokens == rows && 2 * angles <= heads.width && cos.kind() == Kind::Float);
        let tensors = [Some(cos), Some(sin), query_weight, key_weight];
        let constants = norms.map_or([0.0; 2], |norms| constants(norms.norm));
        Some(Self { module, heads, operands: Operands { tensors, angles, constants } })
    }

    fn has_norms(&self) -> bool {
        self.operands.tensors[2].is_some()
    }

    /// Normalises and rotates `qkv` in place. Returns the norms' inputs, for the backward pass.
    pub fn forward(&self, qkv: &Tensor) -> Vec<Tensor> {
        let (rows, _) = rows_and_width(qkv);
        let [widths @ .., _] = self.heads.widths();
        let empty = |width: usize| ferl_tensor::empty([rows as i64, width as i64], options(qkv));
        let raw = if self.has_norms() { widths.map(empty).into() } else { Vec::new() };
        let threads = threads_for(threads_of_a_row(self.heads), MAX_THREADS);
        let (queries, keys) = (raw.first(), raw.last());
        let arguments = self.operands.after(&[qkv, &queries, &keys]);
        self.module.launch("rotate", [rows, 1, 1], threads, &arguments);
        raw
    }

    /// Returns the gradients of the norms' weights. `raw` are the norms' contiguous inputs.
    pub fn backward(&self, d_qkv: &Tensor, raw: &[Tensor]) -> Vec<Tensor> {
        let ((rows, _), Heads { query, key_value, width, .. }) =
            (rows_and_width(d_qkv), self.heads);
        assert!(raw.len() == 2 * usize::from(self.has_norms()));
        let part_count = if self.has_norms() { rows.div_ceil(16).min(1024) } else { rows };
        let size = [part_count, query + key_value, width].map(|len| len as i64);
        let parts =
            self.has_norms().then(|| ferl_tensor::empty(size, (Kind::Float, d_qkv.device())));
        let shares = threads_of_a_row(self.heads);
        let threads = threads_for(shares, MAX_THREADS);
        let (parts, queries, keys) = (parts.as_ref(), raw.first(), raw.last());
        let arguments = self.operands.after(&[d_qkv, &parts, &queries, &keys, &rows]);
        let grid = [part_count, shares.div_ceil(threads), 1];
        self.module.launch("rotate_backward", grid, threads, &arguments);
        let of_heads = parts.map(|parts| parts.sum_dim_intlist(0, false, None));
        let of_norms = of_heads.iter().flat_map(|all| all.tensor_split_indices([query as i64], 0));
        of_norms.map(|heads| heads.sum_dim_intlist(0, false, None)).collect()
    }
}
