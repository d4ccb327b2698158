use std::process::Command;

use serde_json::json;

use super::*;

fn vectors(name: &str) -> Vec<Value> {
    serde_json::from_slice(&fs::read(test_file("vectors").join(name)).unwrap()).unwrap()
}

/// Where verl rejects a right answer, and ferl accepts it.
#[rustfmt::skip]
const RIGHT_AFTER_ALL: [&str; 34] = [
    "gsm8k/window_301", "gsm8k/trailing_dot", "gsm8k/trailing_zeros", "gsm8k/leading_zero",
    "gsm8k/dollar", "gsm8k/no_space", "gsm8k/two_spaces", "gsm8k/next_line", "gsm8k/bold",
    "gsm8k/comma_in_truth", "gsm8k/numbered_heading",
    "math/comma", "math/trailing_dot", "math/decimal_for_fraction", "math/negative_slash",
    "math/reordered", "math/text_choice", "math/long_left_side", "math/spaced_sqrt",
    "math/space_before_brace", "math/space_form_wins", "math/fbox", "math/two_units",
    "math_dapo/window_301", "math_dapo/box_window_101", "math_dapo/box_not_normalised",
    "math_dapo/trailing_dot", "math_dapo/bold_label", "math_dapo/parenthesised_math",
    "math_dapo/display_box", "math_dapo/double_dollars", "math_dapo/leading_zero",
    "math_dapo/dfrac", "math_dapo/half_bare_frac",
];

/// Where verl accepts a wrong answer, and ferl rejects it.
#[rustfmt::skip]
const WRONG_AFTER_ALL: [&str; 6] = [
    "gsm8k/fraction", "gsm8k/list", "math/cut_at_text", "math/only_text", "math_dapo/list",
    "math_dapo/variable_a",
];

fn check_scorer_vectors(scorer: &mut Scorer) {
    let cases = vectors("scorers.json");
    assert_eq!(cases.len(), 136);
    let samples = cases.iter().map(|case| {
        let source = case["settings"]["data_source"].as_str().unwrap();
        let inputs = &case["inputs"];
        sample(source, inputs["response"].as_str().unwrap(), inputs["ground_truth"].clone())
    });
    for (case, outcome) in cases.iter().zip(score(scorer, samples)) {
        let (reward, verls) = (outcome.unwrap(), &case["expected"]);
        let name = case["name"].as_str().unwrap();
        let differs = RIGHT_AFTER_ALL.contains(&name) || WRONG_AFTER_ALL.contains(&name);
        assert_eq!(differs, case.get("quirk").is_some(), "{case}");
        assert_eq!(differs, Some(reward.value) != verls["score"].as_f64(), "{case}");
        if differs {
            assert_eq!(reward.value == 1.0, RIGHT_AFTER_ALL.contains(&name), "{case}");
            continue;
        }
        let acc = verls.get("acc").cloned().unwrap_or(reward.value.into());
        assert_eq!(reward.fields["acc"], acc, "{case}");
        assert_eq!(reward.fields.get("pred"), verls.get("pred"), "{case}");
    }
}

#[test]
fn scorers_give_verls_results_but_for_the_listed_differences() {
    check_scorer_vectors(&mut start(&Settings::default()).unwrap());
}

#[test]
fn so_does_a_plugin_that_imports_them_from_verl() {
    let plugin =
        Plugin::new("from verl.utils.reward_score import default_compute_score as compute_score");
    check_scorer_vectors(&mut plugin.start());
}

#[test]
fn the_overlong_penalty_is_verls_and_leaves_the_fields_alone() {
    let numbers = |list: &Value| serde_json::from_value::<Vec<f64>>(list.clone()).unwrap();
    for case in vectors("overlong.json") {
        let mut plugin = Plugin::evaluating("");
        let options = &mut plugin.settings.reward.reward_kwargs;
        options.max_resp_len = case["settings"]["max_resp_len"].as_u64().unwrap() as usize;
        let buffer = &mut options.overlong_buffer_cfg;
        buffer.len = case["settings"]["len"].as_u64().unwrap() as usize;
        buffer.penalty_factor = case["settings"]["penalty_factor"].as_f64().unwrap();
        (buffer.enable, buffer.log) = (true, true);

        let scores = numbers(&case["inputs"]["score"]);
        let lengths = numbers(&case["inputs"]["response_length"]);
        let samples = scores.iter().map(|score| sample("mine", &score.to_string(), ""));
        let mut outcomes = score(&mut plugin.start(), samples);
        let overlong = crate::Overlong::new(&plugin.settings.reward).unwrap().unwrap();
        for (outcome, length) in outcomes.iter_mut().zip(lengths) {
            overlong.apply(outcome.as_mut().unwrap(), length as usize);
        }
        let expected = numbers(&case["expected"]["reward"]);
        for ((outcome, expected), score) in outcomes.into_iter().zip(expected).zip(scores) {
            let reward = outcome.unwrap();
            assert!((reward.value - expected).abs() < 1e-6, "{case}: {reward:?}");
            assert_eq!(reward.fields["acc"], score);
            assert_eq!(reward.fields["overlong"], expected < score);
            let penalty = reward.fields["overlong_reward"].as_f64().unwrap();
            assert!((score + penalty - expected).abs() < 1e-6);
        }
    }
}

#[test]
fn an_overlong_buffer_that_cannot_apply_is_refused() {
    let mut settings = Settings::default();
    let buffer = &mut settings.reward.reward_kwargs.overlong_buffer_cfg;
    (buffer.enable, buffer.len) = (true, 513);
    assert_mentions(start(&settings).err().unwrap(), &["from 1 to 512"]);
}

#[test]
fn verls_other_names_resolve() {
    let plugin = Plugin::evaluating(
        "import sys
from verl.utils.reward_score import default_compute_score, gsm8k, math, math_dapo, math_reward
def raises(kind, function, *arguments):
    try:
        function(*arguments)
    except kind:
        return True
    return False",
    );
    let claims = [
        "gsm8k.extract_solution('#### 1,200') == '1200'",
        "gsm8k.extract_solution('It is 1,200 .', method='flexible') == '1,200'",
        "gsm8k.compute_score('#### 3', '4', format_score=0.1) == 0.1",
        "gsm8k.compute_score('#### 3', '3', score=2) == 2",
        "gsm8k.compute_score('#### 18.', 18.0) == 1 and gsm8k.compute_score('#### 3/4', '3') == 0",
        "gsm8k.compute_score('So 1,200.', '1200', method='flexible') == 1",
        r"math.compute_score(r'\boxed{47}', 47) == 1 and math.is_equiv('47', '047')",
        "math_dapo.compute_score('Answer: 47', 47.0) == dict(score=1, acc=True, pred='47')",
        r"raises(ValueError, math.compute_score, r'\boxed{}', '') and not math.is_equiv('', '')",
        "gsm8k.compute_score('3', '3', format_score=0.1) == 0",
        r"math.compute_score(r'\boxed{1/2}', '0.5') == 1",
        r"math_reward.last_boxed_only_string(r'\boxed{1} \boxed{x^{2}}.') == r'\boxed{x^{2}}'",
        r"math_reward.remove_boxed(r'\boxed{7}') == '7'",
        "math_reward.is_equiv(None, None) and not math_reward.is_equiv('1', None)",
        "raises(AssertionError, math_reward.remove_boxed, '7')",
        "math_dapo.compute_score('Answer: 1', '1', True) == dict(score=-1, acc=False, pred=None)",
        "raises(NotImplementedError, default_compute_score, 'unknown', '', '')",
        "not {'torch', 'numpy', 'sympy'} & set(sys.modules)",
    ];
    for (claim, value) in claims.iter().zip(values(&score_texts(&mut plugin.start(), &claims))) {
        assert_eq!(value, Ok(1.0), "{claim}");
    }
}

#[test]
fn threads_and_child_processes_reach_the_scorers() {
    let plugin = Plugin::new(
        "import multiprocessing
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from verl.utils.reward_score import gsm8k
def grade(n):
    return gsm8k.compute_score(f'#### {n}', str(n))
def compute_score(solution_str, **rest):
    if solution_str == 'threads':
        pool = ThreadPoolExecutor(4)
    else:
        pool = ProcessPoolExecutor(2, multiprocessing.get_context(solution_str))
    with pool:
        return sum(pool.map(grade, range(20)))",
    );
    let outcomes = score_texts(&mut plugin.start(), &["threads", "fork", "spawn"]);
    assert_eq!(values(&outcomes), [Ok(20.0); 3], "{outcomes:?}");
}

fn check_scores(source: &str, cases: &[(&str, Value, f64)]) -> Vec<Outcome> {
    let mut scorer = start(&Settings::default()).unwrap();
    scorer.check_source(source, "row 1").unwrap();
    let samples = cases.iter().map(|(text, truth, _)| sample(source, text, truth.clone()));
    let outcomes = score(&mut scorer, samples);
    for (case, value) in cases.iter().zip(values(&outcomes)) {
        assert_eq!(value, Ok(case.2), "{case:?}");
    }
    outcomes
}

#[test]
fn search_answers_match_up_to_case_articles_and_punctuation() {
    let truth = || json!({"target": ["Paris", "The City of Light"]});
    let padded = format!("{}<answer>Paris</answer>", "</answer>".repeat(10));
    check_scores(
        "searchR1_nq",
        &[
            ("<answer>\n city  of LIGHT! </answer>", truth(), 1.0),
            ("<answer>Paris</answer> no, <answer>Rome</answer>", truth(), 0.0),
            ("<answer>Paris, France</answer>", truth(), 0.0),
            ("Paris", truth(), 0.0),
            (&padded, truth(), 0.25),
            ("<answer>an apple</answer>", json!({"target": "Apple"}), 1.0),
        ],
    );
}

#[test]
fn numina_compares_symbolically() {
    check_scores(
        "numina_olympiads",
        &[
            (r"So $\boxed{1 + x}$.", json!("x+1"), 1.0),
            (r"Thus \boxed{\frac{\sqrt{2}}{2}}", json!(r"$\frac{1}{\sqrt2}$"), 1.0),
            ("The answer is 42.", json!(42), 1.0),
            ("We get y = 0.25", json!("1/4"), 1.0),
            (r"\boxed{41}", json!("42"), 0.0),
            (r"\boxed{x^2+y^2=16}", json!("x^2+y^2=16"), 1.0),
            (r"\boxed{x=3 \text{ or } x=5}", json!("5"), 0.0),
            (r"\boxed{x=2\sqrt2 \text{ or } x=5}", json!(r"5, \sqrt{8}"), 1.0),
            (r"\boxed{(x+1)^2}", json!(["7", "x^2+2x+1"]), 1.0),
            (r"\boxed{x \geq 5}", json!("5"), 0.0),
            (r"\boxed{y = 5}", json!("x = 5"), 0.0),
            (r"\boxed{5 \text{ or more}}", json!("5"), 0.0),
            (r"\boxed{2\text{ h }30\text{ min}}", json!("2"), 0.0),
            (r"\boxed{1 2}", json!("12"), 0.0),
            ("I give up", json!("42"), 0.0),
        ],
    );
}

#[test]
fn geometry3k_pays_for_the_answer_and_for_thinking_first() {
    check_scores(
        "hiyouga/geometry3k",
        &[
            ("<think>a\nb</think> So \\boxed{48}.", json!("48"), 1.0),
            (r"<think></think>\boxed{\sqrt{884}}", json!(r"2 \sqrt { 221 }"), 1.0),
            (r"<think></think>\boxed{0.6}", json!(r"\frac { 3 } { 5 }"), 1.0),
            (r"\boxed{60^\circ}", json!("60"), 0.9),
            (r"\boxed{12 \text{ cm}}", json!("12"), 0.9),
            (r" <think></think>\boxed{48}", json!("48"), 0.9),
            (r"<think>\boxed{48}</think>", json!("48"), 0.9),
            (r"<think></think>\boxed{48} or rather \boxed{47}", json!("48"), 0.1),
            (r"<think></think>\boxed{5.2}", json!(r"3 \sqrt { 3 }"), 0.1),
            (r"<think></think>\boxed{48", json!("48"), 0.0),
            ("<think></think>48", json!("48"), 0.0),
        ],
    );
}

#[test]
fn simple_rl_reads_only_the_assistants_turn() {
    let chat = |reply| {
        format!(
            "<|im_start|>user\nPut it in \\boxed{{}}: 7?<|im_end|>\n<|im_start|>assistant\n{reply}"
        )
    };
    let outcomes = check_scores(
        "simplelr_qwen",
        &[
            (&chat(r"\boxed{0.5}<|im_end|>\boxed{3}"), json!(r"\frac12"), 1.0),
            (&chat("No idea.<|endoftext|>"), json!("7"), 0.0),
            (&chat("The answer is: $x = 2\\sqrt2$."), json!(r"\sqrt{8}"), 1.0),
            (&chat("The answer is 18 miles.</s>"), json!("18"), 1.0),
            (&chat("First 3, then 1,200 in all."), json!("1200"), 1.0),
            (&chat(r"\boxed{\left(1, -\infty\right)}"), json!(r"(1,-\infty)"), 1.0),
            (&chat(r"\boxed{\text{east}}"), json!(r"\text{east}"), 1.0),
            (
                &chat(r"\boxed{\begin{pmatrix} 1 \\ 2 \end{pmatrix}}"),
                json!(r"\begin{pmatrix}1\\2\end{pmatrix}"),
                1.0,
            ),
            (&chat(r"\boxed{8}"), json!("7"), 0.0),
        ],
    );
    let fields = Value::Object(outcomes[0].clone().unwrap().fields);
    assert_eq!(fields, json!({"score": 1.0, "correctness": true}));
}

#[test]
fn simple_rl_follows_its_environment_variables() {
    const KIND: &str = "REWORD_FUNCTION_TYPE";
    if std::env::var_os(KIND).is_none() {
        let name = std::thread::current().name().unwrap().to_owned();
        let rerun = Command::new(std::env::current_exe().unwrap())
            .args(["--exact", &name])
            .envs([(KIND, "independent"), ("FORMAT_PENALTY_VALUE", "-2")])
            .output();
        return assert_mentions(String::from_utf8_lossy(&rerun.unwrap().stdout), &["1 passed"]);
    }
    let cases = [(r"\boxed{7}", 1.0), ("It is 7", 0.5), (r"\boxed{8}", -0.5), ("It is 8", -2.0)];
    check_scores("simplelr_abel", &cases.map(|(text, score)| (text, json!("7"), score)));
}

#[test]
fn sources_that_cannot_be_scored_are_refused() {
    let python = test_file("python-without-packages");
    let scorer = super::start_with(&Settings::default(), &python, None).unwrap();
    let refusal = |source| scorer.check_source(source, "a.parquet, row 3").unwrap_err();
    assert_mentions(refusal("gsm8k"), &["row 3", "\"gsm8k\"", "openai/gsm8k", "custom_reward"]);
    assert_mentions(refusal("codeforces"), &["sandbox"]);
    assert_mentions(refusal("hiyouga/geometry3k"), &["ferl[math]"]);
    assert_mentions(refusal("numina_cn_k12"), &["numina_cn_k12", "ferl[math]"]);
    assert_mentions(refusal("synsql"), &["reward.sql.database_dir"]);
    scorer.check_source("aime2024", "").unwrap();
    Plugin::evaluating("").start().check_source("anything", "").unwrap();
}

#[test]
fn a_ground_truth_that_is_a_number_is_compared_by_its_digits() {
    let samples = [
        sample("openai/gsm8k", "#### 18", 18),
        sample("openai/gsm8k", "#### 18", 18.0),
        sample("lighteval/MATH", r"\boxed{-0.25}", -0.25),
        sample("aime2024", "Answer: 18446744073709551615", u64::MAX),
        sample("openai/gsm8k", "#### 18", 180),
    ];
    let outcomes = score(&mut start(&Settings::default()).unwrap(), samples);
    assert_eq!(values(&outcomes), [1.0, 1.0, 1.0, 1.0, 0.0].map(Ok));
}

#[test]
fn gsm8ks_own_worked_answer_serves_as_a_ground_truth() {
    let truth = "12 x 100 = 1,200\n#### 1,200";
    let samples = ["#### 1200", "#### 12"].map(|response| sample("openai/gsm8k", response, truth));
    let outcomes = score(&mut start(&Settings::default()).unwrap(), samples);
    assert_eq!(values(&outcomes), [1.0, 0.0].map(Ok));
}

#[test]
fn an_unusable_ground_truth_is_not_a_zero() {
    let samples = [
        sample("openai/gsm8k", "#### 7", json!({"number": 7})),
        sample("lighteval/MATH", r"\boxed{}", ""),
        sample("numina_cn_k12", r"\boxed{}", " "),
        sample("math_dapo", "Answer: 7", Value::Null),
        sample("searchR1_nq", "<answer></answer>", json!({"target": [""]})),
        sample("unknown", "7", "7"),
    ];
    let outcomes = score(&mut start(&Settings::default()).unwrap(), samples);
    assert_eq!(values(&outcomes), [Err(FailureKind::Skipped); 6]);
}
