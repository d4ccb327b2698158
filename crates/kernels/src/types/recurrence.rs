use tch::Tensor;

/// The shape of a gated delta rule.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct DeltaHeads {
    /// Hk: the number of query/key heads, which divides Hv.
    pub key: usize,
    /// Hv: the number of value heads. Each has a state [dk, dv].
    pub value: usize,
    /// dk: the width of one query or key.
    pub key_width: usize,
    /// dv: the width of one value.
    pub value_width: usize,
    /// W: the tokens that the convolution sees, at least 2.
    pub conv_width: usize,
}

impl DeltaHeads {
    /// g: the value heads that share one key head.
    pub(crate) fn group(self) -> usize {
        self.value / self.key
    }

    /// One key head's columns in each of the projections q, k, v, z, b and a.
    pub fn head_widths(self) -> [usize; 6] {
        let (group, values) = (self.group(), self.group() * self.value_width);
        [self.key_width, self.key_width, values, values, group, group]
    }

    /// The columns of each of the projections q, k, v, z, b and a.
    pub fn widths(self) -> [usize; 6] {
        self.head_widths().map(|width| self.key * width)
    }

    pub fn output_width(self) -> usize {
        self.value * self.value_width
    }

    /// c: the convolution's channels for one key head, which are its query, key and values.
    pub(crate) fn head_channels(self) -> usize {
        self.head_widths()[..3].iter().sum()
    }

    /// The two parts of one key head's state: the matrices [g, dk, dv], and then the convolution's
    /// last inputs [W - 1, c], oldest first.
    pub(crate) fn head_state(self) -> [usize; 2] {
        let matrices = self.group() * self.key_width * self.value_width;
        [matrices, (self.conv_width - 1) * self.head_channels()]
    }

    pub(crate) fn head_state_len(self) -> usize {
        self.head_state().iter().sum()
    }

    /// The f32 values of one sequence's state in one layer.
    pub fn state_len(self) -> usize {
        self.key * self.head_state_len()
    }

    /// The multiply-adds of a forward pass, which reads each state twice a token and writes it once.
    pub(crate) fn multiply_adds(self, tokens: usize) -> usize {
        3 * tokens * self.key_width * self.output_width()
    }
}

/// One layer's gated delta rule, for the tokens of one pass.
#[derive(Clone, Copy)]
pub struct Recurrence<'a> {
    pub heads: DeltaHeads,
    /// Contiguous, with the [columns](DeltaHeads::widths) of q, k, v, z, b and a side by side.
    pub projections: &'a Tensor,
    /// The convolution's weight [2 Hk dk + Hv dv, W], `dt_bias` [Hv], `A_log` [Hv] and the output
    /// norm's weight [dv].
    pub weights: [&'a Tensor; 4],
    /// The epsilon of the output norm.
    pub eps: f64,
}

impl Recurrence<'_> {
    /// The epsilon under the root of the queries' and the keys' L2 norm.
    pub(crate) const L2_EPS: f64 = 1e-6;

    pub(crate) fn rows(&self) -> usize {
        self.projections.size()[0] as usize
    }

    /// An unset output [T, Hv dv].
    pub(crate) fn empty_output(&self) -> Tensor {
        let size = [self.rows(), self.heads.output_width()].map(|len| len as i64);
        ferl_tensor::empty(size, (self.projections.kind(), self.projections.device()))
    }
}
