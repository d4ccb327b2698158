//! Writes a pass's keys and values into the KV cache on the CPU.

use crate::cpu::{Element, Mat, MatMut, Prefetcher, for_each, pieces, values_mut};
use crate::types::{BLOCK_TOKENS, KvBlocks, Span};

/// Puts the new keys and values in their blocks.
pub fn store<T: Element>(qkv: Mat<T>, cache: &mut KvBlocks, layer: usize, spans: &[Span]) {
    /// The features of a key that one task stores. A key is a column of its block, so each feature
    /// lands on a cache line of its own. Those misses are most of the work, so it is cut finely.
    const FEATURES: usize = 16;
    /// How many tokens ahead a slot is prefetched.
    const LEAD: usize = 2;
    let (heads, blocks) = (cache.heads, cache.keys.size()[0] as usize);
    let mut tasks = Vec::new();
    let [queries, keys, _] = heads.widths();
    // The columns in `qkv`, and whether a token is a column of its block or a row.
    for (all, columns, is_column) in [
        (&mut cache.keys, queries..queries + keys, true),
        (&mut cache.values, queries + keys..heads.qkv_width(), false),
    ] {
        let block_len = all.numel() / blocks;
        let mut rest = MatMut::new(values_mut::<T>(all), blocks, block_len);
        rest.take_cols(layer * columns.len() * BLOCK_TOKENS);
        let width = if is_column { FEATURES } else { heads.value_width };
        for features in pieces(columns, width) {
            tasks.push((
                rest.take_cols(features.len() * BLOCK_TOKENS),
                qkv.cols(features),
                is_column,
            ));
        }
    }
    let slots: Vec<_> = spans.iter().flat_map(Span::slots).collect();
    for_each(tasks, |(mut part, new, is_column)| {
        for (row, &(block, place)) in slots.iter().enumerate() {
            if let Some(&(block, place)) = slots.get(row + LEAD) {
                Prefetcher::fetch_to_write(slot(part.row(block), place, is_column));
            }
            let (mut slot, new) = (slot(part.row(block), place, is_column), new.row(row));
            match is_column {
                true => new.iter().enumerate().for_each(|(at, &value)| slot.row(at)[0] = value),
                false => slot.row(0).copy_from_slice(new),
            }
        }
    });
}

/// One token's slot in a block of n features: [n, 1] or [1, n].
fn slot<T: Element>(block: &mut [T], place: usize, is_column: bool) -> MatMut<'_, T> {
    let width = block.len() / BLOCK_TOKENS;
    if !is_column {
        return MatMut::new(&mut block[place * width..], 1, width);
    }
    let mut block = MatMut::new(block, width, BLOCK_TOKENS);
    block.take_cols(place);
    block.take_cols(1)
}
