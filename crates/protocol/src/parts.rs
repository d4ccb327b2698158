//! Where the rows of a parameter are among a checkpoint's tensors.

use std::ops::Range;

use serde::{Deserialize, Serialize};

use crate::mesh::{Axis, Mesh, Rank};

/// A block of a parameter's rows, which tensor parallelism splits on its own.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Part {
    pub rows: usize,
    /// Set if the rows are this many heads, which are repeated when there are more workers.
    pub heads: Option<usize>,
    /// The ways in which checkpoints store it. The first is how transformers holds it in memory.
    pub forms: Vec<Stored>,
}

/// Some rows of a stored tensor.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Stored {
    /// With a `*` for the expert's index if each expert has a tensor of its own.
    pub name: String,
    /// All the rows that the tensor has, for each expert.
    pub rows: usize,
    /// Those of the part, in the part's order.
    pub runs: Vec<Range<usize>>,
    pub layout: Layout,
}

/// The shape of a stored tensor with R rows and C columns for each of E experts. A parameter
/// without experts, and a tensor of one expert, have no dimension E.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Layout {
    /// [E, R, C]
    Plain,
    /// [E, C, R]
    Transposed,
    /// One value, with no dimension.
    Scalar,
    /// [E R, C], as PEFT stores an adapter's A.
    ExpertsInRows,
    /// [R, C E], as PEFT stores an adapter's B.
    ExpertsInColumns,
}

impl Part {
    /// All the rows of the tensor `name`.
    pub fn whole(name: impl Into<String>, rows: usize) -> Self {
        let [part] = Self::fused(name, 1, [rows]);
        part
    }

    /// The blocks of the tensor `name`, with these numbers of `rows`. The tensor is `groups` equal
    /// groups, such as heads, and each group has its share of every block in turn.
    pub fn fused<const N: usize>(
        name: impl Into<String>,
        groups: usize,
        rows: [usize; N],
    ) -> [Self; N] {
        let (name, all, mut first) = (name.into(), rows.iter().sum::<usize>(), 0);
        rows.map(|rows| {
            let starts = (0..groups).map(|group| first + group * all / groups);
            let runs = starts.map(|start| start..start + rows / groups).collect();
            first += rows / groups;
            let stored = Stored { name: name.clone(), rows: all, runs, layout: Layout::Plain };
            Self { rows, heads: None, forms: vec![stored] }
        })
    }

    /// Its rows are `count` heads.
    pub fn of_heads(self, count: usize) -> Self {
        Self { heads: Some(count), ..self }
    }

    /// The number of consecutive tensor-parallel workers that have the same rows.
    pub fn copies(&self, mesh: Mesh) -> usize {
        self.heads.map_or(1, |heads| mesh.tensor.div_ceil(heads))
    }

    /// The rows that `rank` holds, if the parameter is split by rows.
    pub(crate) fn share(&self, rank: Rank) -> Range<usize> {
        let copies = self.copies(rank.mesh);
        let distinct = Mesh::new(1, rank.mesh.tensor / copies);
        Rank { mesh: distinct, global: rank.index(Axis::Tensor) / copies }.share(self.rows)
    }

    /// The name of its tensor in transformers' memory.
    pub fn name(&self) -> &str {
        &self.forms[0].name
    }

    /// The same rows of another tensor, in its first form only.
    pub(crate) fn in_tensor(&self, name: String, layout: Layout) -> Self {
        Self { forms: vec![Stored { name, layout, ..self.forms[0].clone() }], ..*self }
    }
}

impl Stored {
    pub fn is_per_expert(&self) -> bool {
        self.name.contains('*')
    }

    /// The name of the tensor that has this expert's rows.
    pub fn name_for(&self, expert: usize) -> String {
        self.name.replace('*', &expert.to_string())
    }
}
