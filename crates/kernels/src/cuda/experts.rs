//! Launches of the kernels for a mixture of experts. None of them waits for the device.

use tch::{Kind, Tensor};

use super::Kernel;
use super::launch::{Argument, Module, WARP, options, rows_and_width, threads_for};
use super::rows::across;
use crate::types::Dispatch;

/// As in `sort.cu`.
const MAX_SORTING_THREADS: usize = 256;
/// The warps of a block of the grouped product, which take neighbouring outputs of the same rows.
const WARPS: usize = 4;
/// With up to this many rows for each expert, the grouped product is bound by reading the weights.
const FEW_ROWS: usize = 64;
/// The multiply-adds that tensor cores do in about the time in which the host launches a GEMM.
const WORK_OF_A_LAUNCH: usize = 1 << 29;

/// The lists of [`Dispatch::from_lists`], for the contiguous `ids` [T, k].
pub fn sort(ids: &Tensor, experts: usize) -> Option<Tensor> {
    let module = Module::new(Kernel::Sort, (Kind::Float, ids.device()))?;
    assert_eq!(ids.kind(), Kind::Int64);
    let (count, top_k) = (ids.numel(), rows_and_width(ids).1);
    let lists = ferl_tensor::empty([(experts + 1 + 3 * count) as i64], options(ids));
    let threads = threads_for(count / 4, MAX_SORTING_THREADS);
    module.launch("sort_by_expert", [experts + 1, 1, 1], threads, &[&lists, ids, &count, &top_k]);
    Some(lists)
}

/// For each list in `rows` [lists, len], the sum of those rows of `x`, times any `weights` [lists, len].
pub fn sum_rows(x: &Tensor, rows: &Tensor, weights: Option<&Tensor>) -> Option<Tensor> {
    let ((lists, len), width) = (rows_and_width(rows), rows_and_width(x).1);
    let module = Module::on_eights(Kernel::Experts, &[x], width)?;
    let suits =
        |w: &Tensor| w.kind() == Kind::Float && w.is_contiguous() && w.size() == rows.size();
    assert!(weights.is_none_or(suits));
    let y = ferl_tensor::empty([lists as i64, width as i64], options(x));
    let (blocks, threads) = across(width);
    module.launch("sum_rows", [lists, blocks, 1], threads, &[&y, x, rows, &weights, &len, &width]);
    Some(y)
}

/// The grouped product `y = x w[e]'`, with weights [E, outputs, depth].
pub struct Projection {
    module: Module,
    y: Tensor,
    x: Tensor,
    weights: Tensor,
}

impl Projection {
    /// For `c = a b[e]`, if `b` is the transposed view of such weights.
    pub fn new(c: &Tensor, a: &Tensor, b: &Tensor) -> Option<Self> {
        let (y, x, weights) = (c.shallow_clone(), a.shallow_clone(), b.transpose(1, 2));
        let module = Module::on(Kernel::Experts, &[&x, &weights])?;
        assert_eq!(y.size(), [x.size()[0], weights.size()[1]]);
        (options(&y) == options(&x) && y.stride()[1] == 1).then_some(Self { module, y, x, weights })
    }

    /// Whether one launch is expected to take less time than a call of cuBLAS for each expert.
    pub fn beats_a_loop(&self) -> bool {
        let (rows, experts) = (rows_and_width(&self.x).0, self.weights.size()[0] as usize);
        let mean_work = rows * (self.weights.numel() / experts) / experts;
        rows <= FEW_ROWS * experts || (self.suits_tensor_cores() && mean_work <= WORK_OF_A_LAUNCH)
    }

    fn suits_tensor_cores(&self) -> bool {
        let Self { x, weights, .. } = self;
        let aligned = Module::on_eights(Kernel::Experts, &[x, weights], rows_and_width(x).1);
        x.kind() == Kind::BFloat16 && aligned.is_some()
    }

    pub fn launch(self, dispatch: &Dispatch, adds: bool) {
        // The rows and the outputs that a warp takes at a time, as in `grouped.cu`.
        let (name, tile) = match self.suits_tensor_cores() {
            true => ("project_on_tensor_cores", [32, 16]),
            false => ("project", [8, 1]),
        };
        let Self { module, y, x, weights } = self;
        let ((rows, outputs), depth) = (rows_and_width(&y), rows_and_width(&x).1);
        // An expert with over twice the mean number of rows takes them in several turns.
        let row_blocks = (2 * rows).div_ceil(dispatch.experts() * tile[0]).min(u16::MAX.into());
        let grid = [outputs.div_ceil(WARPS * tile[1]), dispatch.experts(), row_blocks];
        let (stride, adds) = (y.stride()[0] as usize, usize::from(adds));
        let arguments: [&dyn Argument; 8] =
            [&y, &stride, &adds, &x, &weights, &dispatch.offsets, &outputs, &depth];
        module.launch(name, grid, WARPS * WARP, &arguments);
    }
}
