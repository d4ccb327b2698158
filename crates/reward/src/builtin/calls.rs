//! The functions behind `verl.utils.reward_score` in the plug-in host.

use std::sync::Arc;

use ferl_base::{Error, Result};
use ferl_config::RewardSettings;
use ferl_plugins::BuiltinScorers;
use serde_json::{Value, from_str as parse, json};

use super::answer::{Truth, clean, find};
use super::{Builtins, Verdict, geo3k, gsm8k, math, math_dapo, truth};

/// Calls a built-in by its name under `verl.utils.reward_score`, with a JSON array of arguments.
///
/// The SQL scorer has its default settings here.
pub fn call_builtin(name: &str, arguments: &str) -> String {
    let invalid = |error: Error| json!(Verdict::Invalid(error.to_string())).to_string();
    builtin_scorers(&RewardSettings::default()).map_or_else(invalid, |call| call(name, arguments))
}

/// The same functions with a run's settings, for a launcher to serve to its hosts.
pub fn builtin_scorers(settings: &RewardSettings) -> Result<BuiltinScorers> {
    let builtins = Builtins::new(settings)?;
    Ok(Arc::new(move |name, arguments| builtins.call(name, arguments)))
}

impl Builtins {
    pub fn call(&self, name: &str, arguments: &str) -> String {
        let verdict = self.evaluate(name, arguments);
        json!(verdict.unwrap_or_else(|error| Verdict::Invalid(format!(
            "wrong arguments for {name}: {error}"
        ))))
        .to_string()
    }

    fn evaluate(&self, name: &str, arguments: &str) -> serde_json::Result<Verdict> {
        Ok(Verdict::Value(match name {
            "default_compute_score" => {
                let (source, solution, truth): (String, String, Value) = parse(arguments)?;
                return Ok(self.score(&source, &solution, &truth));
            }
            "geo3k.compute_score" => {
                let (solution, truth, is_boxed, share): (String, Value, _, _) = parse(arguments)?;
                let score = |truth| geo3k::score(&solution, &truth, is_boxed, share);
                return Ok(Truth::read(&truth).map_or_else(Verdict::Unscorable, score));
            }
            "geo3k.format_reward" => {
                let [solution]: [String; 1] = parse(arguments)?;
                f64::from(geo3k::is_well_formed(&solution)).into()
            }
            "gsm8k.extract_solution" => {
                let (solution, method): (String, _) = parse(arguments)?;
                gsm8k::extract(&solution, method).into()
            }
            "gsm8k.compute_score" => {
                let (solution, truth, method): (String, Value, _) = parse(arguments)?;
                return Ok(against(&truth, |truth| gsm8k::grade(&solution, truth, method).into()));
            }
            "math_reward.compute_score" => {
                let (solution, truth): (String, Value) = parse(arguments)?;
                return Ok(against(&truth, |truth| {
                    f64::from(math::is_right(&solution, truth)).into()
                }));
            }
            "math_reward.is_equiv" => {
                let [answer, truth]: [Value; 2] = parse(arguments)?;
                let answers = truth::texts(&answer).unwrap_or_default();
                let is_right =
                    |truth: Truth| matches!(&answers[..], [only] if truth.accepts(&clean(only)));
                Truth::read(&truth).is_ok_and(is_right).into()
            }
            "math_reward.last_boxed_only_string" => {
                let [text]: [String; 1] = parse(arguments)?;
                find::last_box(&text).into()
            }
            "math_reward.remove_boxed" => {
                let [text]: [String; 1] = parse(arguments)?;
                find::box_content(&text).into()
            }
            "math_dapo.compute_score" => {
                let (solution, truth, box_only, pause): (String, Value, _, _) = parse(arguments)?;
                return Ok(against(&truth, |truth| {
                    math_dapo::score(&solution, truth, box_only, pause)
                }));
            }
            _ => {
                return Ok(Verdict::NoScorer(format!("there is no built-in function {name}")));
            }
        }))
    }
}

fn against(stored: &Value, score: impl FnOnce(&Truth) -> Value) -> Verdict {
    Truth::read(stored).map_or_else(Verdict::Unscorable, |truth| Verdict::Value(score(&truth)))
}
