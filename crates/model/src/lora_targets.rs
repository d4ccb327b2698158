//! The weights that PEFT's `target_modules`, `exclude_modules` and `target_parameters` select.

use std::collections::BTreeSet;

use ferl_base::{Error, Result};
use ferl_config::Modules;
use ferl_protocol::{Lora, LoraTarget, ModelSpec, Weight, selects};
use regex::Regex;

/// A choice of weights to adapt, before the model is known.
#[derive(Debug, Clone, Default)]
pub struct LoraTargets {
    pub modules: Modules,
    pub excluded: Option<Modules>,
    pub parameters: Vec<String>,
    pub origin: TargetsOrigin,
}

#[derive(Debug, Clone)]
pub enum TargetsOrigin {
    /// The section of the settings. Every name must select something, and `modules` also selects
    /// experts, by the names that their projections have in any checkpoint.
    Settings(String),
    /// The path of an `adapter_config.json`, in which experts are among the `parameters`.
    File(String),
}

impl Default for TargetsOrigin {
    fn default() -> Self {
        Self::Settings("model".into())
    }
}

/// Says whether a module's dotted name is selected.
type Matcher = Box<dyn Fn(&str) -> bool>;

impl LoraTargets {
    /// An adapter of this rank and alpha on the selected weights of `spec`. Experts that `modules`
    /// selects get both once for each projection that is fused in their weight, as in PEFT.
    pub fn resolve(&self, rank: usize, alpha: f64, spec: &ModelSpec) -> Result<Lora> {
        self.check_names(spec)?;
        let included = self.matcher("target_modules", &self.modules, spec)?;
        let nothing = Modules::Names(Vec::new());
        let excluded = self.excluded.as_ref().unwrap_or(&nothing);
        let excluded = self.matcher("exclude_modules", excluded, spec)?;
        let mut chosen = Vec::new();
        for weight in adaptable(spec) {
            let is_selected = |names: &&Vec<String>| {
                names.iter().any(|name| included(name)) && !names.iter().any(|name| excluded(name))
            };
            let projections = self.projections(weight);
            let count = projections.iter().filter(is_selected).count();
            if self.parameters.iter().any(|name| selects(name, weight.name)) {
                chosen.push((weight, 1));
            } else if count == 0 || (weight.is_router() && self.modules == Modules::AllLinear) {
                continue;
            } else if count == projections.len() {
                chosen.push((weight, count));
            } else {
                let cause = format!("selects only one of the projections in `{}`", weight.name);
                return Err(self.refusal("target_modules", &cause, spec));
            }
        }
        if chosen.is_empty() {
            return Err(self.refusal("target_modules", "selects no layer", spec));
        }
        let targets = chosen.iter().enumerate().map(|(index, &(weight, count))| {
            let module = peft_module(weight, chosen[index + 1..].iter().map(|(later, _)| *later));
            let target = LoraTarget { rank: rank * count, alpha: alpha * count as f64, module };
            (weight.name.to_owned(), target)
        });
        Ok(Lora { rank, alpha, targets: targets.collect() })
    }

    /// For each projection in `weight`, the module names by which it can be selected.
    fn projections(&self, weight: Weight) -> Vec<Vec<String>> {
        match self.origin {
            _ if !weight.is_experts() => vec![vec![weight.layer().to_owned()]],
            TargetsOrigin::File(_) => Vec::new(),
            TargetsOrigin::Settings(_) => Vec::from_iter(weight.parts().map(|part| {
                let names = part.forms.iter().map(|form| form.name.trim_end_matches(".weight"));
                names.flat_map(|name| [name.replace("*.", ""), name.replace('*', "0")]).collect()
            })),
        }
    }

    fn matcher(&self, field: &str, modules: &Modules, spec: &ModelSpec) -> Result<Matcher> {
        Ok(match modules.clone() {
            Modules::AllLinear => Box::new(|_| true),
            Modules::Names(names) => {
                Box::new(move |key| names.iter().any(|name| selects(name, key)))
            }
            Modules::Pattern(pattern) => {
                let regex = Regex::new(&format!("^(?:{pattern})$")).map_err(|_| {
                    let cause =
                        format!("is `{pattern}`, not a regular expression that ferl can read");
                    self.refusal(field, &cause, spec)
                })?;
                Box::new(move |key| regex.is_match(key))
            }
        })
    }

    /// Refuses a listed name that selects no weight which can have an adapter. PEFT passes over
    /// names that a model lacks, so an adapter's file may have those.
    fn check_names(&self, spec: &ModelSpec) -> Result<()> {
        let is_strict = matches!(self.origin, TargetsOrigin::Settings(_));
        let modules = Vec::from_iter(adaptable(spec).flat_map(|it| self.projections(it)).flatten());
        let parameters = Vec::from_iter(adaptable(spec).map(|weight| weight.name.to_owned()));
        let is_in_model = |name: &str| {
            let others = spec.tensors().filter(|weight| !weight.module.takes_lora);
            let mut keys = others.flat_map(|weight| [weight.name, weight.layer()]);
            keys.any(|key| selects(name, key)) || selects(name, &spec.head.name)
        };
        for (field, names, keys) in [
            ("target_modules", listed(&self.modules), &modules),
            (
                "exclude_modules",
                self.excluded.as_ref().filter(|_| is_strict).map_or(&[][..], listed),
                &modules,
            ),
            ("target_parameters", &self.parameters, &parameters),
        ] {
            let mut unmatched =
                names.iter().filter(|name| !keys.iter().any(|key| selects(name, key)));
            if let Some(name) = unmatched.find(|name| is_strict || is_in_model(name)) {
                let cause = format!("has `{name}`, which cannot have an adapter");
                return Err(self.refusal(field, &cause, spec));
            }
        }
        Ok(())
    }

    fn refusal(&self, field: &str, cause: &str, spec: &ModelSpec) -> Error {
        let name = |weight: Weight| match field {
            "target_parameters" => last_names(weight.name, 2).to_owned(),
            _ => last_names(weight.layer(), 1).to_owned(),
        };
        let names = Vec::from_iter(BTreeSet::from_iter(adaptable(spec).map(name))).join(", ");
        let or_all = if field == "target_modules" { "all-linear, or " } else { "" };
        match &self.origin {
            TargetsOrigin::Settings(section) => Error::new(
                format!("{section}.{field}"),
                format!("it {cause}"),
                format!("use {or_all}a list of: {names}"),
            ),
            TargetsOrigin::File(path) => Error::new(
                path,
                format!("`{field}` {cause}"),
                format!("merge the adapter into its model with PEFT; ferl adapts only: {names}"),
            ),
        }
    }
}

fn adaptable(spec: &ModelSpec) -> impl Iterator<Item = Weight<'_>> {
    spec.tensors().filter(|weight| weight.module.takes_lora)
}

fn listed(modules: &Modules) -> &[String] {
    if let Modules::Names(names) = modules { names } else { &[] }
}

/// The last `count` components of a dotted name.
fn last_names(name: &str, count: usize) -> &str {
    name.rmatch_indices('.').nth(count - 1).map_or(name, |(dot, _)| &name[dot + 1..])
}

/// PEFT wraps a module once for each of its adapted weights, in their order. So each of the `later`
/// ones puts this weight's adapter one `base_layer` deeper.
fn peft_module<'a>(weight: Weight<'a>, later: impl Iterator<Item = Weight<'a>>) -> String {
    let owner = |weight: Weight<'a>| weight.name.rsplit_once('.').map_or("", |(owner, _)| owner);
    let depth = later.filter(|&other| owner(other) == owner(weight)).count();
    owner(weight).to_owned() + &".base_layer".repeat(depth)
}
