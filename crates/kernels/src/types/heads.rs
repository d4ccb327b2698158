use std::ops::Range;

/// The shape of grouped-query attention.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Heads {
    /// H: the number of query heads.
    pub query: usize,
    /// G: the number of key/value heads, which divides H.
    pub key_value: usize,
    /// d: the width of one head.
    pub width: usize,
}

impl Heads {
    pub fn query_width(self) -> usize {
        self.query * self.width
    }

    pub fn key_value_width(self) -> usize {
        self.key_value * self.width
    }

    pub fn qkv_width(self) -> usize {
        self.query_width() + 2 * self.key_value_width()
    }

    /// Query heads that share one key/value head.
    pub(crate) fn group(self) -> usize {
        self.query / self.key_value
    }

    /// The width of one group's queries.
    pub(crate) fn group_width(self) -> usize {
        self.group() * self.width
    }

    /// The columns of the queries that share the `head`th key/value head.
    pub(crate) fn group_columns(self, head: usize) -> Range<usize> {
        head * self.group_width()..(head + 1) * self.group_width()
    }

    /// The tokens in one query tile on the CPU. A tile has a row for each token and each query head
    /// of a group.
    pub(crate) fn tokens_at_once(self) -> usize {
        const ROWS: usize = 48;
        ROWS.div_ceil(self.group())
    }

    /// The multiply-adds of the attention scores of the tokens at `positions`, under a causal mask.
    pub(crate) fn multiply_adds(self, positions: Range<usize>) -> usize {
        positions.len() * (positions.start + positions.end + 1) / 2 * self.query_width()
    }

    pub(crate) fn scale(self) -> f64 {
        (self.width as f64).sqrt().recip()
    }

    /// The columns of the `head`th head, counting queries, then keys, then values.
    pub(crate) fn columns(self, head: usize) -> Range<usize> {
        head * self.width..(head + 1) * self.width
    }

    pub(crate) fn key_columns(self, head: usize) -> Range<usize> {
        self.columns(self.query + head)
    }
}
