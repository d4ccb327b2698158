//! Many GEMMs in one parallel region: each thread takes whole products, or pieces of large ones.

use std::cmp::Reverse;

use super::{Product, SMALL, STRIP};
use crate::cpu::element::Element;
use crate::cpu::isa::Isa;
use crate::cpu::parallel::{for_each, threads};
use crate::cpu::tile::Store;

/// Reading a matrix from memory takes about as long as multiplying this many rows by it.
const ROWS_PER_READ: usize = 12;
/// No piece is more than one part in this many of a thread's share, if it can be cut.
const PIECES_PER_THREAD: usize = 4;
/// Columns are cut at multiples of this, which is whole panels on every CPU.
const COLUMN_STEP: usize = 64;

/// Each product gets the bits that [`gemm`](super::gemm) gives it.
pub(crate) fn grouped_gemm<T: Element, C: Element>(
    isa: Isa,
    mut products: Vec<Product<T, C>>,
    store: Store,
) {
    products.retain(|product| product.a.rows > 0);
    let total: usize = products.iter().map(Product::cost).sum();
    if total < SMALL || threads() == 1 {
        return products.into_iter().for_each(|product| product.run(isa, 1, store));
    }
    let (most, mut pieces) = (total / (PIECES_PER_THREAD * threads()), Vec::new());
    while let Some(mut product) = products.pop() {
        match (product.cost() > most).then(|| product.take_half()).flatten() {
            Some(half) => products.extend([product, half]),
            None => pieces.push(product),
        }
    }
    // With the smallest last, the threads end together.
    pieces.sort_by_key(|piece| Reverse(piece.cost()));
    for_each(pieces, |piece| piece.run(isa, 1, store));
}

impl<T: Element, C: Element> Product<'_, T, C> {
    /// An estimate of its time, in multiply-adds.
    fn cost(&self) -> usize {
        (self.a.rows + ROWS_PER_READ) * self.a.cols * self.b.cols
    }

    /// Cuts off half of the result along its longer side, unless that is too short.
    fn take_half(&mut self) -> Option<Self> {
        let (a, b) = (self.a, self.b);
        if a.rows.max(b.cols) < 2 * COLUMN_STEP {
            None
        } else if a.rows > b.cols {
            let half = (a.rows / 2).next_multiple_of(STRIP);
            self.a = a.rows(half..a.rows);
            Some(Self { c: self.c.take_rows(half), a: a.rows(0..half), b })
        } else {
            let half = b.cols / 2 / COLUMN_STEP * COLUMN_STEP;
            self.b = b.cols(half..b.cols);
            Some(Self { c: self.c.take_cols(half), a, b: b.cols(0..half) })
        }
    }
}
