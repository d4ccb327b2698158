//! The parameters of a model as plain data: their stored names, shapes and tensor parallelism.

use std::collections::BTreeSet;
use std::ops::Range;

use serde::{Deserialize, Serialize};

use crate::mesh::Rank;

/// How the tensor-parallel workers of a replica hold a parameter.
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
    /// A scalar head's weight or bias.
    ScalarHead,
    /// Starts random.
    LoraA,
    /// Starts at zero.
    LoraB,
}

/// One or more stored tensors, stacked by rows, so that one GEMM serves queries, keys and values.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct ParamSpec {
    /// The stored name and the row count of each tensor.
    pub parts: Vec<(String, usize)>,
    /// `None` for a vector.
    pub columns: Option<usize>,
    pub split: Split,
    pub kind: ParamKind,
}

impl ParamSpec {
    pub fn vector(name: impl Into<String>, len: usize, split: Split) -> Self {
        Self { parts: vec![(name.into(), len)], columns: None, split, kind: ParamKind::Base }
    }

    pub fn matrix(name: impl Into<String>, [rows, columns]: [usize; 2], split: Split) -> Self {
        Self { columns: Some(columns), ..Self::vector(name, rows, split) }
    }

    /// The stored name of the first part, which identifies the parameter.
    pub fn name(&self) -> &str {
        &self.parts[0].0
    }

    pub fn is_trainable(&self, has_adapter: bool) -> bool {
        !has_adapter || self.kind != ParamKind::Base
    }

    /// For each part, the rows that `rank` holds.
    pub fn local_rows(&self, rank: Rank) -> impl Iterator<Item = Range<usize>> {
        let is_split = self.split == Split::Rows;
        self.parts.iter().map(move |&(_, rows)| if is_split { rank.share(rows) } else { 0..rows })
    }

    /// The columns that `rank` holds. A vector has one.
    pub fn local_columns(&self, rank: Rank) -> Range<usize> {
        let columns = self.columns.unwrap_or(1);
        if self.split == Split::Columns { rank.share(columns) } else { 0..columns }
    }

    /// The number of values that `rank` holds.
    pub fn local_len(&self, rank: Rank) -> usize {
        let rows: usize = self.local_rows(rank).map(|rows| rows.len()).sum();
        rows * self.local_columns(rank).len()
    }
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Lora {
    pub rank: usize,
    pub alpha: f64,
    /// Names such as `q_proj`. Every layer has the same adapters.
    pub targets: BTreeSet<String>,
}

/// The parameters of one leaf module, such as a norm, an embedding or a linear layer.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct ModuleSpec {
    pub weight: ParamSpec,
    pub bias: Option<ParamSpec>,
    /// Whether LoRA may adapt each part of the weight.
    pub takes_lora: bool,
}

impl From<ParamSpec> for ModuleSpec {
    fn from(weight: ParamSpec) -> Self {
        Self { weight, bias: None, takes_lora: false }
    }
}

impl ModuleSpec {
    /// For each part of the weight, its adapter's A and B if `lora` targets it.
    pub fn adapters(&self, lora: Option<&Lora>) -> impl Iterator<Item = Option<[ParamSpec; 2]>> {
        let (a_split, b_split) = match self.weight.split {
            Split::Rows => (Split::Summed, Split::Rows),
            Split::Columns => (Split::Columns, Split::Summed),
            whole => (whole, whole),
        };
        self.weight.parts.iter().map(move |(name, outputs)| {
            let (module, inputs) = (name.strip_suffix(".weight")?, self.weight.columns?);
            let target = module.rsplit('.').next()?;
            let rank = lora.filter(|lora| self.takes_lora && lora.targets.contains(target))?.rank;
            let a = ParamSpec::matrix(format!("{module}.lora_A.weight"), [rank, inputs], a_split);
            let b = ParamSpec::matrix(format!("{module}.lora_B.weight"), [*outputs, rank], b_split);
            Some([
                ParamSpec { kind: ParamKind::LoraA, ..a },
                ParamSpec { kind: ParamKind::LoraB, ..b },
            ])
        })
    }

    /// The weight, the bias and the adapters.
    pub fn params(&self, lora: Option<&Lora>) -> Vec<ParamSpec> {
        let own = [&self.weight].into_iter().chain(&self.bias).cloned();
        own.chain(self.adapters(lora).flatten().flatten()).collect()
    }
}
