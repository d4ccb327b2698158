//! The chunks of a pass as one batch, in which N chunks are each padded to C tokens.

use std::ops::Range;

use tch::{Device, Tensor};

use crate::delta::chunks::{Chunk, cut};
use crate::types::Segment;

const CHUNK: usize = 64;

/// The batch is in order of depth in the tree, so the chunks of one depth are advanced together.
pub struct Plan {
    /// The row before each token's, and then before each row of history. The history is the
    /// convolution's inputs from before each root, and follows the tokens.
    pub previous: Tensor,
    /// [N, C]: the row at each place, or T for padding.
    rows: Tensor,
    /// [T]: the place of each row, among N C.
    places: Tensor,
    /// The chunks of each depth. The first are the roots, in the order of their rows.
    pub levels: Vec<Range<i64>>,
    /// [N]: each chunk's parent, and 0 for a root.
    pub parents: Tensor,
}

impl Plan {
    /// Each sequence has `history` rows of history.
    pub fn new(segments: &[Segment], history: usize, device: Device) -> Self {
        let chunks = cut(segments, CHUNK);
        let tokens = chunks.last().map_or(0, |chunk| chunk.rows.end);
        let width = chunks.iter().map(|chunk| chunk.rows.len()).max().unwrap_or(1);
        let (order, levels) = by_depth(&chunks);
        let (mut rows, mut places) = (vec![tokens; order.len() * width], vec![0; tokens]);
        for (index, &chunk) in order.iter().enumerate() {
            for (place, row) in (index * width..).zip(chunks[chunk].rows.clone()) {
                (rows[place], places[row]) = (row, place);
            }
        }
        let index_of = |chunk: usize| places[chunks[chunk].rows.start] / width;
        let parents = order.iter().map(|&chunk| chunks[chunk].parent.map_or(0, index_of));
        let upload = |values: &[usize]| {
            ferl_tensor::vector(&Vec::from_iter(values.iter().map(|&value| value as i64)), device)
        };
        Self {
            previous: upload(&previous_rows(&chunks, tokens, history)),
            rows: upload(&rows).view([-1, width as i64]),
            places: upload(&places),
            levels,
            parents: upload(&Vec::from_iter(parents)),
        }
    }

    pub fn roots(&self) -> i64 {
        self.levels[0].end
    }

    /// How many of `heads` are computed together. Memory is planned by the token, but a short chunk
    /// takes as much as a full one. So where many are short, the heads take turns.
    pub fn heads_at_once(&self, heads: usize) -> usize {
        let planned_chunks = self.places.numel().div_ceil(CHUNK * 3 / 4);
        (heads * planned_chunks / self.parents.numel()).clamp(1, heads)
    }

    /// The chunk that holds each of `rows`.
    pub fn chunks_of(&self, rows: &Tensor) -> Tensor {
        self.places.index_select(0, rows).floor_divide_scalar(self.rows.size()[1])
    }

    /// [T, Hk, g, width] as [N, Hk, g, C, width], with zeros for padding.
    pub fn chunked(&self, x: &Tensor) -> Tensor {
        let padded = Tensor::cat(&[x, &x.narrow(0, 0, 1).zeros_like()], 0);
        padded.index(&[Some(&self.rows)]).permute([0, 2, 3, 1, 4]).contiguous()
    }

    /// Undoes [`Self::chunked`].
    pub fn unchunked(&self, x: &Tensor) -> Tensor {
        x.permute([0, 3, 1, 2, 4]).flatten(0, 1).index_select(0, &self.places)
    }
}

/// The chunks in order of depth, and each depth's range in that order.
fn by_depth(chunks: &[Chunk]) -> (Vec<usize>, Vec<Range<i64>>) {
    let mut depths: Vec<usize> = Vec::new();
    for chunk in chunks {
        depths.push(chunk.parent.map_or(0, |parent| depths[parent] + 1));
    }
    let mut order = Vec::from_iter(0..chunks.len());
    order.sort_by_key(|&chunk| depths[chunk]);
    let levels = order.chunk_by(|&a, &b| depths[a] == depths[b]).scan(0..0, |level, chunks| {
        *level = level.end..level.end + chunks.len() as i64;
        Some(level.clone())
    });
    let levels = levels.collect();
    (order, levels)
}

/// [`Plan::previous`]. The oldest row of a history comes before itself.
fn previous_rows(chunks: &[Chunk], tokens: usize, history: usize) -> Vec<usize> {
    let (mut of_tokens, mut of_history) = (Vec::new(), Vec::new());
    for Chunk { rows, parent } in chunks {
        of_tokens.push(if let Some(parent) = parent {
            chunks[*parent].rows.end - 1
        } else {
            let oldest = tokens + of_history.len();
            of_history.extend((0..history).map(|row| oldest + row.saturating_sub(1)));
            oldest + history - 1
        });
        of_tokens.extend(rows.start..rows.end - 1);
    }
    [of_tokens, of_history].concat()
}
