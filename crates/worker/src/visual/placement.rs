//! Where a sequence shows its items, and the positions that RoPE gives its tokens.

use std::ops::Range;
use std::sync::Arc;

use ferl_base::{Error, Result};
use ferl_media::{Grid, Item, is_visual};
use ferl_protocol::{ItemTable, MropeSpec};

/// Consecutive tokens that take consecutive rows of one item's features.
#[derive(Clone)]
pub struct Slice {
    pub item: Arc<Item>,
    pub tokens: Range<usize>,
    /// The row that the first token takes.
    pub first_row: usize,
}

/// One of an item's grids in a sequence.
struct Run {
    slice: Slice,
    grid: Grid,
    /// The position of its first token.
    position: i64,
    /// The time positions from one frame to the next.
    frame_step: f32,
}

/// It also holds for any text that is appended to the sequence.
#[derive(Clone, Default)]
pub struct Placement {
    runs: Arc<[Run]>,
    has_mrope: bool,
}

impl Run {
    /// The time, row and column of its token number `offset`.
    fn position(&self, offset: usize) -> [i64; 3] {
        let (rows, columns) = (self.grid.rows as usize, self.grid.columns as usize);
        // transformers multiplies in f32 and truncates.
        let time = ((offset / (rows * columns)) as f32 * self.frame_step) as usize;
        [time, offset / columns % rows, offset % columns].map(|step| self.position + step as i64)
    }

    /// The position of the text token at `index`, which follows the run with no other between them.
    /// Text goes on after the highest of all three positions, which the last token has.
    fn text_position(&self, index: usize) -> i64 {
        let [time, row, column] = self.position(self.grid.tokens() as usize - 1);
        time.max(row).max(column) + 1 + (index - self.slice.tokens.end) as i64
    }
}

impl Placement {
    /// Only the end of `tokens` may cut a grid short.
    pub fn new(
        tokens: impl IntoIterator<Item = u32>,
        items: &ItemTable,
        mrope: Option<&MropeSpec>,
    ) -> Result<Self> {
        let (mut runs, mut tokens) = (Vec::<Run>::new(), tokens.into_iter().enumerate());
        while let Some((start, id)) = tokens.find(|&(_, id)| is_visual(id)) {
            let item = items.owner(id)?;
            let first_row = id - item.ids.start;
            let grid = grid_at(item, first_row).ok_or_else(cut)?;
            if !(id + 1..id + grid.tokens()).zip(&mut tokens).all(|(own, (_, id))| own == id) {
                return Err(cut());
            }
            let tokens = start..start + grid.tokens() as usize;
            let per_second = mrope.and_then(|mrope| mrope.tokens_per_second);
            runs.push(Run {
                slice: Slice { item: item.clone(), tokens, first_row: first_row as usize },
                grid,
                position: runs.last().map_or(start as i64, |run| run.text_position(start)),
                frame_step: per_second.map_or(1.0, |per_second| per_second * grid.seconds),
            });
        }
        Ok(Self { runs: runs.into(), has_mrope: mrope.is_some() })
    }

    pub fn has_mrope(&self) -> bool {
        self.has_mrope
    }

    /// The time, row and column of the token at `index`. They are equal for text.
    pub fn position(&self, index: usize) -> [i64; 3] {
        let begun = &self.runs[..self.runs.partition_point(|run| run.slice.tokens.start <= index)];
        match begun.last().filter(|_| self.has_mrope) {
            None => [index as i64; 3],
            Some(run) if index < run.slice.tokens.end => {
                run.position(index - run.slice.tokens.start)
            }
            Some(run) => [run.text_position(index); 3],
        }
    }

    /// The visual tokens among those at `indices`.
    pub fn slices(&self, indices: Range<usize>) -> impl Iterator<Item = Slice> {
        let first = self.runs.partition_point(|run| run.slice.tokens.end <= indices.start);
        self.runs[first..].iter().map_while(move |Run { slice, .. }| {
            let tokens = slice.tokens.start.max(indices.start)..slice.tokens.end.min(indices.end);
            let first_row = slice.first_row + tokens.start - slice.tokens.start;
            (!tokens.is_empty()).then(|| Slice { item: slice.item.clone(), tokens, first_row })
        })
    }
}

/// The grid that begins at this row of an item's features.
fn grid_at(item: &Item, row: u32) -> Option<Grid> {
    let mut end = 0;
    let grid = item.layout.grids.iter().find(|grid| {
        end += grid.tokens();
        end > row
    })?;
    (end - grid.tokens() == row).then_some(*grid)
}

fn cut() -> Error {
    Error::internal("images", "a sequence has only a part of an image")
}

#[cfg(test)]
mod tests {
    use ferl_media::{Layout, Modality, Source};

    use super::*;

    const FIRST: u32 = 1 << 31;

    /// An image of 2 x 3 tokens, a video of three frames of 1 x 2, and two grids of 2 x 1.
    fn items() -> ItemTable {
        let grid = |frames, rows, columns, seconds| Grid { frames, rows, columns, seconds };
        let grids =
            [vec![grid(1, 2, 3, 0.0)], vec![grid(3, 1, 2, 1.3)], vec![grid(1, 2, 1, 1.0); 2]];
        let mut items = ItemTable::default();
        for (grids, start) in grids.into_iter().zip((FIRST..).step_by(6)) {
            let layout = Layout { text: String::new(), placeholder: 0, grids };
            items.insert(Arc::new(Item {
                digest: Source::image(start.to_le_bytes().into()).digest(),
                modality: Modality::Video,
                ids: start..start + layout.visual_tokens(),
                layout,
                tensors: Vec::new(),
            }));
        }
        items
    }

    /// Each of these visual ids, and a text token for each -1.
    fn place(offsets: &[i64], mrope: Option<&MropeSpec>) -> Result<Placement> {
        let id = |&offset| u32::try_from(offset).map_or(7, |offset| FIRST + offset);
        Placement::new(offsets.iter().map(id), &items(), mrope)
    }

    #[test]
    fn positions_follow_the_grids_and_text_goes_on_after_the_highest() {
        let tokens = [-1, 0, 1, 2, 3, 4, 5, -1, 6, 7, 8, 9, 10, 11, -1, 12, 13, -1, 14, 15];
        let axis = |mrope: Option<MropeSpec>, axis: usize| {
            let placement = place(&tokens, mrope.as_ref()).unwrap();
            Vec::from_iter((0..22).map(|index| placement.position(index)[axis]))
        };
        let timed = |index| axis(Some(MropeSpec { tokens_per_second: Some(2.0) }), index);
        assert_eq!(
            [0, 1, 2].map(timed),
            [
                [0, 1, 1, 1, 1, 1, 1, 4, 5, 5, 7, 7, 10, 10, 11, 12, 12, 14, 15, 15, 17, 18],
                [0, 1, 1, 1, 2, 2, 2, 4, 5, 5, 5, 5, 5, 5, 11, 12, 13, 14, 15, 16, 17, 18],
                [0, 1, 2, 3, 1, 2, 3, 4, 5, 6, 5, 6, 5, 6, 11, 12, 12, 14, 15, 15, 17, 18],
            ]
        );
        let counted = axis(Some(MropeSpec { tokens_per_second: None }), 0);
        assert_eq!(counted[8..15], [5, 5, 6, 6, 7, 7, 8]);
        assert_eq!(axis(None, 1), Vec::from_iter(0..22));
    }

    #[test]
    fn a_range_of_tokens_takes_its_own_rows() {
        let placement = place(&[-1, 0, 1, 2, 3, 4, 5, 12, 13, -1, 14, 15], None).unwrap();
        let slices = |indices| {
            let slices = placement.slices(indices);
            Vec::from_iter(slices.map(|it| (it.item.ids.start - FIRST, it.tokens, it.first_row)))
        };
        assert_eq!(slices(5..11), [(0, 5..7, 4), (12, 7..9, 0), (12, 10..11, 2)]);
        assert!([0..1, 3..3, 9..10, 12..14].into_iter().all(|text| slices(text).is_empty()));
    }

    #[test]
    fn an_unknown_or_a_cut_item_is_an_error() {
        for tokens in [&[16][..], &[-1, 1, 2, 3, 4, 5], &[0, 1, 2, -1], &[12, 15]] {
            assert!(place(tokens, None).is_err(), "{tokens:?}");
        }
    }
}
