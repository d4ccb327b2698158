//! Where the values of one part of a parameter are in its stored tensors.

use std::ops::Range;

use ferl_protocol::{Layout, ParamSpec, Stored};
use tch::{Device, Tensor};

use crate::ranges::narrow;

/// A stored tensor seen as [E, R, C], whatever its layout. E is 1 for the tensor of one expert.
pub(crate) struct Placement<'a> {
    pub stored: &'a Stored,
    /// The shape that the file gives.
    pub shape: Vec<usize>,
    sizes: [usize; 3],
    strides: [usize; 3],
}

impl<'a> Placement<'a> {
    pub fn new(spec: &ParamSpec, stored: &'a Stored) -> Self {
        let experts = spec.experts.filter(|_| !stored.is_per_expert());
        let sizes @ [e, r, c] = [experts.unwrap_or(1), stored.rows, spec.width()];
        let (shape, strides) = match stored.layout {
            Layout::Plain => ([experts.as_slice(), &[r], &spec.columns].concat(), [r * c, c, 1]),
            Layout::Transposed => {
                ([experts.as_slice(), &spec.columns, &[r]].concat(), [r * c, 1, r])
            }
            Layout::Scalar => (Vec::new(), [1; 3]),
            Layout::ExpertsInRows => (vec![e * r, c], [r * c, c, 1]),
            Layout::ExpertsInColumns => (vec![r, c * e], [1, c * e, e]),
        };
        Self { stored, shape, sizes, strides }
    }

    /// The values to read for some of the part's `rows` of an expert. Where those rows are
    /// scattered, it is the whole matrix or tensor, which the next rows then share.
    pub fn window(&self, expert: usize, rows: &Range<usize>) -> Range<usize> {
        let ([e, r, c], start) = (self.sizes, self.start(expert));
        match self.stored.layout {
            Layout::ExpertsInColumns => 0..e * r * c,
            Layout::Transposed => start..start + r * c,
            _ => {
                let extent = extent(&self.indices(rows));
                start + extent.start * c..start + extent.end * c
            }
        }
    }

    /// Those rows [rows, C], from the `values` of their [window](Self::window).
    pub fn select(&self, values: &Tensor, expert: usize, rows: &Range<usize>) -> Tensor {
        let (indices, window) = (self.indices(rows), self.window(expert, rows));
        let (extent, [_, row, column]) = (extent(&indices), self.strides);
        let first = self.start(expert) + extent.start * row - window.start;
        let matrix = narrow(values, 0, &(first..window.len())).as_strided(
            [extent.len() as i64, self.sizes[2] as i64],
            [row as i64, column as i64],
            None,
        );
        match self.stored.runs.len() {
            1 => matrix,
            _ => matrix.index_select(0, &index_tensor(&indices, extent.start)),
        }
    }

    /// Copies the whole `part` [E, rows, C] into the vector of all the stored tensor's `values`.
    pub fn scatter(&self, values: &Tensor, part: &Tensor) {
        let [sizes, strides] = [self.sizes, self.strides].map(|dims| dims.map(|n| n as i64));
        let indices = index_tensor(&self.indices(&(0..part.size()[1] as usize)), 0);
        let _ = values.as_strided(sizes, strides, None).index_copy_(1, &indices, part);
    }

    /// Whether the part's values, row by row, are the stored tensor's.
    pub fn is_whole_tensor(&self) -> bool {
        let is_row_major =
            ![Layout::Transposed, Layout::ExpertsInColumns].contains(&self.stored.layout);
        is_row_major && matches!(&self.stored.runs[..], [run] if run.len() == self.stored.rows)
    }

    /// The index of an expert's first value.
    fn start(&self, expert: usize) -> usize {
        if self.stored.is_per_expert() { 0 } else { expert * self.strides[0] }
    }

    /// The stored row of each of the part's `rows`.
    fn indices(&self, rows: &Range<usize>) -> Vec<usize> {
        self.stored.runs.iter().cloned().flatten().skip(rows.start).take(rows.len()).collect()
    }
}

/// The shortest range that has all `indices`.
fn extent(indices: &[usize]) -> Range<usize> {
    let (first, last) = (indices.iter().min(), indices.iter().max());
    first.zip(last).map_or(0..0, |(&first, &last)| first..last + 1)
}

fn index_tensor(indices: &[usize], first: usize) -> Tensor {
    let indices = Vec::from_iter(indices.iter().map(|index| (index - first) as i64));
    ferl_tensor::vector(&indices, Device::Cpu)
}
