//! A LoRA adapter as plain data: the weights that it adapts, and the parameters that it adds.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::modules::{ModuleSpec, ParamKind, ParamSpec, Split};
use crate::parts::{Layout, Part};

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Lora {
    /// The adapter's own rank and alpha, from which a target's may differ.
    pub rank: usize,
    pub alpha: f64,
    /// By the name of the adapted [`Weight`].
    pub targets: BTreeMap<String, LoraTarget>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct LoraTarget {
    pub rank: usize,
    pub alpha: f64,
    /// The module under which PEFT stores `lora_A` and `lora_B`.
    pub module: String,
}

/// One of transformers' tensors in a module's weight, which is what PEFT adapts or leaves.
#[derive(Clone, Copy)]
pub struct Weight<'a> {
    pub name: &'a str,
    pub module: &'a ModuleSpec,
}

/// The A [experts, rank, inputs] and the B [experts, outputs, rank] that adapt one [`Weight`].
pub struct Factors<'a> {
    pub weight: Weight<'a>,
    pub scale: f64,
    pub a: ParamSpec,
    pub b: ParamSpec,
}

impl<'a> Weight<'a> {
    pub fn parts(self) -> impl Iterator<Item = &'a Part> {
        self.module.weight.parts.iter().filter(move |part| part.name() == self.name)
    }

    /// Its name without `.weight`.
    pub fn layer(self) -> &'a str {
        self.name.strip_suffix(".weight").unwrap_or(self.name)
    }

    pub fn is_experts(self) -> bool {
        self.module.weight.experts.is_some()
    }

    pub fn is_router(self) -> bool {
        self.module.weight.kind == ParamKind::Router
    }

    pub fn is_in_tower(self) -> bool {
        self.module.weight.kind == ParamKind::Tower
    }

    /// Whether transformers holds it in no linear layer, so that PEFT adapts it as one of its
    /// `target_parameters`.
    pub fn is_bare_parameter(self) -> bool {
        self.is_experts() || self.is_router()
    }

    /// The name that PEFT matches with its lists and patterns.
    pub fn key(self) -> &'a str {
        if self.is_bare_parameter() { self.name } else { self.layer() }
    }

    fn factors(self, &LoraTarget { rank, alpha, ref module }: &LoraTarget) -> Factors<'a> {
        let ParamSpec { experts, split, ref columns, .. } = self.module.weight;
        let (a_split, b_split) = match split {
            Split::Rows => (Split::Summed, Split::Rows),
            Split::Columns => (Split::Columns, Split::Summed),
            whole => (whole, whole),
        };
        let (a_layout, b_layout) = match experts {
            Some(_) => (Layout::ExpertsInRows, Layout::ExpertsInColumns),
            None => (Layout::Plain, Layout::Plain),
        };
        let a = [Part::whole("", rank).in_tensor(format!("{module}.lora_A.weight"), a_layout)];
        let b =
            self.parts().map(|part| part.in_tensor(format!("{module}.lora_B.weight"), b_layout));
        let (a, b) =
            (ParamSpec::stacked(a, columns, a_split), ParamSpec::stacked(b, &[rank], b_split));
        Factors {
            weight: self,
            scale: alpha / rank as f64,
            a: ParamSpec { experts, kind: ParamKind::LoraA, ..a },
            b: ParamSpec { experts, kind: ParamKind::LoraB, ..b },
        }
    }
}

impl ModuleSpec {
    /// transformers' tensors in the weight, in the order of their first parts.
    pub fn tensors(&self) -> impl Iterator<Item = Weight<'_>> {
        let parts = &self.weight.parts;
        let firsts = (parts.iter().enumerate()).filter(|(index, part)| {
            parts[..*index].iter().all(|other| other.name() != part.name())
        });
        firsts.map(|(_, part)| Weight { name: part.name(), module: self })
    }

    /// The factors of each of those tensors that `lora` targets.
    pub fn adapters(&self, lora: Option<&Lora>) -> impl Iterator<Item = Factors<'_>> {
        self.tensors()
            .filter_map(move |weight| Some(weight.factors(lora?.targets.get(weight.name)?)))
    }

    /// The weight, the bias and the adapters.
    pub fn params(&self, lora: Option<&Lora>) -> Vec<ParamSpec> {
        let own = [&self.weight].into_iter().chain(&self.bias).cloned();
        own.chain(self.adapters(lora).flat_map(|factors| [factors.a, factors.b])).collect()
    }
}

/// Whether `name`, from one of PEFT's lists, selects the dotted `key`.
pub fn selects(name: &str, key: &str) -> bool {
    key.strip_suffix(name).is_some_and(|before| before.is_empty() || before.ends_with('.'))
}
