//! The parameters of a model as plain data: their stored names, shapes and tensor parallelism.

use std::ops::Range;

use serde::{Deserialize, Serialize};

use crate::mesh::{Mesh, Rank};
use crate::parts::{Layout, Part, Stored};

/// How the tensor-parallel workers of a replica hold a parameter, or each of its experts.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Split {
    /// Each has some rows of every part, as of a column-parallel layer's weight [outputs, inputs].
    Rows,
    /// Each has some columns, as of a row-parallel layer's weight.
    Columns,
    /// Each has all of it, and computes the same gradient.
    Replicated,
    /// Each has all of it and applies it to its own activations, so their gradients add up.
    Summed,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum ParamKind {
    /// Read from the base model's files, and frozen under LoRA.
    Base,
    /// Like `Base`, but it chooses experts, and may be frozen on its own.
    Router,
    /// Like `Base`, but of the vision tower or its projector, which may be frozen on their own.
    Tower,
    /// Read from the base model's files, held in f32 and never trained.
    Buffer,
    /// A scalar head's weight or bias.
    ScalarHead,
    /// Starts random.
    LoraA,
    /// Starts at zero.
    LoraB,
}

/// What stays as it is in a model that is trained.
#[derive(Debug, Clone, Copy)]
pub struct Frozen {
    /// All of the base model, as under LoRA.
    pub base: bool,
    pub routers: bool,
    pub tower: bool,
}

/// A tensor [experts, rows, columns...]. Its parts are stacked by rows, so that one GEMM serves
/// queries, keys and values.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct ParamSpec {
    /// `None` if it has no such dimension.
    pub experts: Option<usize>,
    /// All the parts of one of transformers' tensors are in one parameter.
    pub parts: Vec<Part>,
    /// The dimensions of a row: none for a vector, and one if they are [split](Split::Columns).
    pub columns: Vec<usize>,
    pub split: Split,
    pub kind: ParamKind,
}

impl ParamSpec {
    pub fn stacked(parts: impl IntoIterator<Item = Part>, columns: &[usize], split: Split) -> Self {
        let (parts, columns) = (parts.into_iter().collect(), columns.to_vec());
        Self { experts: None, parts, columns, split, kind: ParamKind::Base }
    }

    /// One stored tensor. A scalar is held as a vector of one value.
    pub fn tensor(name: impl Into<String>, shape: &[usize], split: Split) -> Self {
        match shape.split_first() {
            Some((&rows, columns)) => Self::stacked([Part::whole(name, rows)], columns, split),
            None => Self::vector(name, 1, split).laid_out(Layout::Scalar),
        }
    }

    pub fn vector(name: impl Into<String>, len: usize, split: Split) -> Self {
        Self::tensor(name, &[len], split)
    }

    pub fn matrix(name: impl Into<String>, shape: [usize; 2], split: Split) -> Self {
        Self::tensor(name, &shape, split)
    }

    /// One such tensor for each of `experts`.
    pub fn of_experts(self, experts: usize) -> Self {
        Self { experts: Some(experts), ..self }
    }

    pub fn of_kind(self, kind: ParamKind) -> Self {
        Self { kind, ..self }
    }

    /// Checkpoints may also store each part as `other` does its part of the same index.
    pub fn or(mut self, other: Self) -> Self {
        assert_eq!(self.parts.len(), other.parts.len(), "the forms of `{}` differ", self.name());
        for (part, other) in self.parts.iter_mut().zip(other.parts) {
            part.forms.extend(other.forms);
        }
        self
    }

    /// Checkpoints may also give this name to the one tensor that has all the parts.
    pub fn or_named(mut self, name: impl Into<String>) -> Self {
        let name = name.into();
        for Part { forms, .. } in &mut self.parts {
            forms.push(Stored { name: name.clone(), ..forms[0].clone() });
        }
        self
    }

    /// Every form so far stores the columns before the rows.
    pub fn transposed(self) -> Self {
        self.laid_out(Layout::Transposed)
    }

    fn laid_out(mut self, layout: Layout) -> Self {
        self.forms_mut().for_each(|form| form.layout = layout);
        self
    }

    pub(crate) fn forms_mut(&mut self) -> impl Iterator<Item = &mut Stored> {
        self.parts.iter_mut().flat_map(|part| &mut part.forms)
    }

    /// The bias of a linear layer with this weight, which has a value for each row.
    pub fn bias(&self) -> Self {
        let split = if self.split == Split::Columns { Split::Replicated } else { self.split };
        let mut bias = Self { columns: Vec::new(), split, ..self.clone() }.laid_out(Layout::Plain);
        for Stored { name, .. } in bias.forms_mut() {
            *name = format!("{}bias", name.strip_suffix("weight").unwrap_or(&format!("{name}_")));
        }
        bias
    }

    /// The name of the first part, which identifies the parameter.
    pub fn name(&self) -> &str {
        self.parts[0].name()
    }

    /// The rows of all parts, for each expert.
    pub fn rows(&self) -> usize {
        self.parts.iter().map(|part| part.rows).sum()
    }

    /// The number of values in a row.
    pub fn width(&self) -> usize {
        self.columns.iter().product()
    }

    pub fn is_trainable(&self, frozen: Frozen) -> bool {
        match self.kind {
            ParamKind::Base => !frozen.base,
            ParamKind::Router => !frozen.base && !frozen.routers,
            ParamKind::Tower => !frozen.base && !frozen.tower,
            ParamKind::Buffer => false,
            ParamKind::ScalarHead | ParamKind::LoraA | ParamKind::LoraB => true,
        }
    }

    /// The experts that `rank` holds. A parameter without experts counts as having one.
    pub fn local_experts(&self, rank: Rank) -> Range<usize> {
        self.experts.map_or(0..1, |count| rank.experts(count))
    }

    /// For each part, the number of consecutive tensor-parallel workers that have the same values.
    pub fn copies(&self, mesh: Mesh) -> impl Iterator<Item = usize> {
        self.parts.iter().map(move |part| match self.split {
            Split::Rows => part.copies(mesh),
            Split::Columns => 1,
            Split::Replicated | Split::Summed => mesh.tensor,
        })
    }

    /// Whether workers that learn in one mesh and sample in another hold this parameter of the
    /// backbone in a tensor for each. If not, one tensor serves both, as all of a vision tower's do.
    pub fn is_rearranged(&self, learners: Mesh, samplers: Mesh) -> bool {
        let is_divided = self.experts.is_some() && learners.expert > 1;
        learners.tensor != samplers.tensor || learners.shards > 1 || is_divided
    }

    /// For each part, the rows that `rank` holds.
    pub fn local_rows(&self, rank: Rank) -> impl Iterator<Item = Range<usize>> {
        let is_split = self.split == Split::Rows;
        self.parts.iter().map(move |part| if is_split { part.share(rank) } else { 0..part.rows })
    }

    /// The values of each row that `rank` holds.
    pub fn local_columns(&self, rank: Rank) -> Range<usize> {
        if self.split == Split::Columns { rank.share(self.width()) } else { 0..self.width() }
    }

    /// The shape of the tensor that `rank` holds.
    pub fn local_shape(&self, rank: Rank) -> Vec<usize> {
        let rows = self.local_rows(rank).map(|rows| rows.len()).sum();
        let columns = match self.split {
            Split::Columns => &vec![self.local_columns(rank).len()],
            _ => &self.columns,
        };
        let experts = self.experts.map(|count| rank.experts(count).len());
        [experts.as_slice(), &[rows], columns].concat()
    }

    /// The number of values that `rank` holds.
    pub fn local_len(&self, rank: Rank) -> usize {
        self.local_shape(rank).iter().product()
    }
}

/// The parameters of one leaf module, such as a norm, an embedding or a linear layer.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct ModuleSpec {
    pub weight: ParamSpec,
    pub bias: Option<ParamSpec>,
    /// Whether LoRA may adapt each of transformers' tensors in the weight, which is then
    /// [experts, outputs, inputs].
    pub takes_lora: bool,
}

impl From<ParamSpec> for ModuleSpec {
    fn from(weight: ParamSpec) -> Self {
        Self { weight, bias: None, takes_lora: false }
    }
}
