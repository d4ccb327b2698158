//! Rows of uneven length as flat tensors.

use ferl_protocol::TokenData;
use tch::{Kind, Tensor};

use crate::statistics::{count_unmasked, spread, unmasked};

/// Lays the unmasked tokens of R rows end to end, as N values.
///
/// Masked positions never enter a tensor, so whatever they hold cannot reach a loss.
pub(crate) struct Jagged<'a> {
    pub rows: Vec<&'a TokenData>,
    pub masks: Vec<&'a [bool]>,
    /// [R]: the number of unmasked tokens in each row.
    lengths: Vec<usize>,
    /// [N]: the row of each token.
    row_of_token: Tensor,
}

impl<'a> Jagged<'a> {
    pub fn new(rows: impl IntoIterator<Item = &'a TokenData>) -> Self {
        let rows = Vec::from_iter(rows);
        let masks = rows.iter().map(|row| row.mask.as_slice()).collect();
        Self::with_masks(rows, masks)
    }

    /// Takes the tokens that `masks` leave, in place of those that the rows' own masks do.
    pub fn with_masks(rows: Vec<&'a TokenData>, masks: Vec<&'a [bool]>) -> Self {
        let lengths: Vec<usize> = masks.iter().map(|mask| count_unmasked(mask)).collect();
        let owners: Vec<i64> = (0..)
            .zip(&lengths)
            .flat_map(|(row, &length)| std::iter::repeat_n(row, length))
            .collect();
        Self { rows, masks, lengths, row_of_token: ferl_tensor::vector(&owners, tch::Device::Cpu) }
    }

    /// [N]: one column of the rows.
    pub fn column(&self, pick: impl Fn(&TokenData) -> &Vec<f64>) -> Tensor {
        self.gather(self.rows.iter().map(|row| pick(row)))
    }

    /// Full rows to [N].
    pub fn gather<'r, T: Copy + Into<f64> + 'r>(
        &self,
        rows: impl IntoIterator<Item = &'r Vec<T>>,
    ) -> Tensor {
        let values: Vec<f64> = (rows.into_iter().zip(&self.masks))
            .flat_map(|(row, mask)| unmasked(row, mask).map(Into::into))
            .collect();
        ferl_tensor::vector(&values, tch::Device::Cpu)
    }

    /// [N] to full rows, with 0 at masked positions.
    pub fn scatter(&self, tokens: &Tensor) -> Vec<Vec<f64>> {
        let mut values = numbers(tokens).into_iter();
        self.masks.iter().map(|mask| spread(&mut values, mask)).collect()
    }

    /// [N] to [R]: the sum of each row.
    pub fn row_sums(&self, tokens: &Tensor) -> Tensor {
        let zeros = ferl_tensor::zeros([self.masks.len() as i64], (tokens.kind(), tokens.device()));
        zeros.index_add(0, &self.row_of_token, tokens)
    }

    /// [N] to [N]: each token gets the mean of its row.
    pub fn row_means(&self, tokens: &Tensor) -> Tensor {
        let sums = self.row_sums(tokens).index_select(0, &self.row_of_token);
        sums / self.by_length(|length| length as f64)
    }

    /// [N]: each token gets `value` of the length of its row.
    pub fn by_length(&self, value: impl Fn(usize) -> f64) -> Tensor {
        let values: Vec<f64> = self.lengths.iter().map(|&length| value(length)).collect();
        ferl_tensor::vector(&values, tch::Device::Cpu).index_select(0, &self.row_of_token)
    }
}

/// The elements of a tensor of any type, flags as 0 and 1.
pub(crate) fn numbers(tensor: &Tensor) -> Vec<f64> {
    let count = tensor.numel();
    let mut values = vec![0.0; count];
    tensor.detach().to_kind(Kind::Double).copy_data(&mut values, count);
    values
}
