//! The scorers on generated responses. `PROPTEST_CASES=100000` searches further.

use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use serde_json::json;

use super::*;
use crate::builtin::Builtins;

const RESPONSE: &str = concat!(
    r"(\\boxed|\\boxed\{|\\fbox|\\frac|\\sqrt|\\text\{ ?|#### |[Aa]nswer:|answer is|答案是|",
    r"</?answer>|</?think>|```sql|```|final answer is \$|[{}$\\=/.,: \nİé²🙂017x-]){0,12}",
);

fn verdict(source: &str, response: &str, truth: Value) -> Value {
    let builtins = Builtins::new(&Settings::default().reward).unwrap();
    let arguments = json!([source, response, truth]).to_string();
    serde_json::from_str(&builtins.call("default_compute_score", &arguments)).unwrap()
}

#[test]
fn a_scorer_that_compares_formulas_takes_any_number() {
    for source in ["numina_cn_k12", "simplelr"] {
        let verdict = verdict(source, r"\boxed{602 \cdot 10^{20} \cdot 10}", json!(6.02e23));
        assert!(verdict.get("compare").is_some(), "{verdict}");
    }
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(0), failure_persistence: None, ..Default::default() })]

    #[test]
    fn every_response_gets_a_verdict(response in RESPONSE, truth in RESPONSE) {
        for source in ["openai/gsm8k", "lighteval/MATH", "math_dapo", "numina_cn_k12", "simplelr", "searchR1_nq"] {
            let truth = if source == "searchR1_nq" { json!({"target": [truth]}) } else { json!(truth) };
            let verdict = verdict(source, &response, truth);
            let kinds = ["value", "compare", "unscorable"];
            prop_assert!(kinds.iter().any(|kind| verdict.get(kind).is_some()), "{}", verdict);
        }
    }

    #[test]
    fn nothing_before_a_final_answer_hides_it(before in RESPONSE, answer: u32) {
        let truth = json!(answer.to_string());
        let gsm8k = verdict("openai/gsm8k", &format!("{before}\n#### {answer}"), truth.clone());
        prop_assert_eq!(&gsm8k["value"], 1.0);
        let math = verdict("lighteval/MATH", &format!("{before}.\\boxed{{{answer}}}"), truth.clone());
        prop_assert_eq!(&math["value"], 1.0);
        let dapo = verdict("math_dapo", &format!("{before}.\nAnswer: {answer}"), truth);
        prop_assert_eq!(&dapo["value"]["score"], 1.0);
    }
}
