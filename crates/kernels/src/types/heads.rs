use std::ops::Range;

use tch::Tensor;

/// The shape of causal grouped-query attention, and how it turns scores into weights.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Heads {
    /// H: the number of query heads.
    pub query: usize,
    /// G: the number of key/value heads, which divides H.
    pub key_value: usize,
    /// d: the width of one head's query and key.
    pub width: usize,
    /// e: the width of one head's value and output.
    pub value_width: usize,
    /// The positive factor that turns a score `q k'` into a logit.
    pub scale: f64,
    /// A token sees only this many of the last positions, its own included.
    pub window: Option<usize>,
    /// Each logit x becomes `soft_cap * tanh(x / soft_cap)`.
    pub soft_cap: Option<f64>,
}

impl Heads {
    /// Ordinary attention: values as wide as keys, a scale of 1 / sqrt(d), and no window or cap.
    pub fn new(query: usize, key_value: usize, width: usize) -> Self {
        let scale = (width as f64).sqrt().recip();
        Self { query, key_value, width, value_width: width, scale, window: None, soft_cap: None }
    }

    /// The widths of a token's queries, keys and values: H d, G d and G e.
    pub fn widths(self) -> [usize; 3] {
        [self.query_width(), self.key_value * self.width, self.key_value * self.value_width]
    }

    pub fn query_width(self) -> usize {
        self.query * self.width
    }

    pub fn qkv_width(self) -> usize {
        self.widths().iter().sum()
    }

    pub fn output_width(self) -> usize {
        self.query * self.value_width
    }

    /// The queries, keys and values in `qkv`, as views.
    pub(crate) fn split(self, qkv: &Tensor) -> [Tensor; 3] {
        let parts = qkv.split_with_sizes(self.widths().map(|width| width as i64), 1);
        parts.try_into().expect("three parts")
    }

    /// The first position that the token at `position` sees.
    pub fn first_seen(self, position: usize) -> usize {
        self.window.map_or(0, |window| (position + 1).saturating_sub(window))
    }

    /// Whether keys and values are at most `most` wide, in the runs of eight that a GPU loads.
    pub(crate) fn widths_suit(self, most: usize) -> bool {
        [self.width, self.value_width].iter().all(|&width| width.is_multiple_of(8) && width <= most)
    }

    /// Query heads that share one key/value head.
    pub(crate) fn group(self) -> usize {
        self.query / self.key_value
    }

    /// The columns of the query heads that share the `head`th key/value head, where each query
    /// head has `width`.
    pub(crate) fn group_columns(self, head: usize, width: usize) -> Range<usize> {
        head * self.group() * width..(head + 1) * self.group() * width
    }

    /// The columns of the `head`th key and of the `head`th value in `qkv`.
    pub(crate) fn key_value_columns(self, head: usize) -> [Range<usize>; 2] {
        let [queries, keys, _] = self.widths();
        [(queries, self.width), (queries + keys, self.value_width)]
            .map(|(first, width)| first + head * width..first + (head + 1) * width)
    }

    /// The tokens in one query tile on the CPU. A tile has a row for each token and each query head
    /// of a group.
    pub(crate) fn tokens_at_once(self) -> usize {
        const ROWS: usize = 48;
        ROWS.div_ceil(self.group())
    }

    /// How many scores the tokens at `positions` have in all heads, without those that are masked.
    pub(crate) fn scores(self, positions: Range<usize>) -> usize {
        let of_first = |tokens: usize| {
            let growing = tokens.min(self.window.unwrap_or(tokens));
            growing * (growing + 1) / 2 + (tokens - growing) * growing
        };
        (of_first(positions.end) - of_first(positions.start)) * self.query
    }
}
