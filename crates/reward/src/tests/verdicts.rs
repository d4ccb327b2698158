//! What each scorer makes of an answer, in the forms that models write and that files store.
//!
//! `PROPTEST_CASES=100000` searches further.

use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use serde_json::json;

use super::*;
use crate::builtin::Builtins;

const GSM8K: &str = "openai/gsm8k";
const MATH: &str = "lighteval/MATH";
const DAPO: &str = "aime2024";
const NUMINA: &str = "numina_cn_k12";
const SIMPLE_RL: &str = "simplelr_qwen";
const SEARCH: &str = "searchR1_nq";

/// Each form of answer that a scorer asks for, with `@` in the answer's place.
const MATHS_FORMS: [(&str, &str); 7] = [
    (GSM8K, "First 3 + 4 = 7.\n#### @"),
    (MATH, r"First 3 + 4 = 7, so $\boxed{@}$."),
    (DAPO, "First 3 + 4 = 7.\nAnswer: @"),
    (DAPO, r"First 3 + 4 = 7, so $\boxed{@}$."),
    (NUMINA, r"First 3 + 4 = 7, so $\boxed{@}$."),
    (SIMPLE_RL, r"First 3 + 4 = 7, so $\boxed{@}$.<|im_end|>"),
    (SIMPLE_RL, "First 3 + 4 = 7. The answer is @"),
];

fn forms() -> impl Iterator<Item = (&'static str, &'static str)> {
    MATHS_FORMS.into_iter().chain([(SEARCH, "<answer> @ </answer>")])
}

#[derive(Debug, Clone, Copy, PartialEq)]
enum Grade {
    Right,
    Wrong,
    ByMathVerify,
    Unscorable,
}
use Grade::*;

fn grade(source: &str, response: &str, truth: &Value) -> Grade {
    let builtins = Builtins::new(&Settings::default().reward).unwrap();
    let reply =
        builtins.call("default_compute_score", &json!([source, response, truth]).to_string());
    let verdict: Map<String, Value> = serde_json::from_str(&reply).unwrap();
    match verdict.iter().next().map(|(kind, value)| (kind.as_str(), value)) {
        Some(("value", value)) if value.get("score").unwrap_or(value) == 1.0 => Right,
        Some(("value", _)) => Wrong,
        Some(("compare", _)) => ByMathVerify,
        Some(("unscorable", _)) => Unscorable,
        _ => panic!("{reply}"),
    }
}

/// Reports all the cases that fail.
#[track_caller]
fn check<'a>(cases: impl IntoIterator<Item = (&'a str, String, Value, Grade)>) {
    let wrong = cases.into_iter().filter_map(|(source, response, truth, expected)| {
        let found = grade(source, &response, &truth);
        (found != expected).then(|| format!("{source}: {response:?} against {truth} is {found:?}"))
    });
    let wrong = Vec::from_iter(wrong);
    assert!(wrong.is_empty(), "{}", wrong.join("\n"));
}

#[track_caller]
fn check_responses(source: &str, expected: Grade, cases: &[(&str, &str)]) {
    check(cases.iter().map(|&(response, truth)| (source, response.into(), truth.into(), expected)));
}

#[track_caller]
fn check_maths(expected: Grade, cases: &[(&str, &str)]) {
    check(cases.iter().flat_map(|&(answer, truth)| {
        MATHS_FORMS
            .map(|(source, form)| (source, form.replace('@', answer), truth.into(), expected))
    }));
}

#[test]
fn a_truth_is_the_same_however_it_was_stored() {
    let truths = [
        json!(1800),
        json!(1800.0),
        json!("1800.0"),
        json!("01800"),
        json!("1,800"),
        json!(" 1800\r\n"),
        json!("$1,800.00"),
        json!("1.8e3"),
        json!([1800]),
        json!(["", "1800", null]),
        json!("[\"1800\"]"),
        json!("['1800']"),
        json!("['1800', \"1,800\"]"),
        json!("{'target': array(['1800'], dtype=object)}"),
        json!({"target": ["1800"]}),
        json!("{\"target\": [1800]}"),
    ];
    check(forms().flat_map(|(source, form)| {
        let cases =
            [("1800", Right), ("1,800", Right), ("180", Wrong), ("18000", Wrong), ("-1800", Wrong)];
        truths.iter().flat_map(move |truth| {
            cases.map(|(answer, verdict)| {
                (source, form.replace('@', answer), truth.clone(), verdict)
            })
        })
    }));
    for worked in ["18 x 100 = <<18*100=1800>>1,800\n#### 1,800", r"Of 18, $\boxed{1800}$ remain."]
    {
        check_maths(Right, &[("1800", worked)]);
        check_maths(Wrong, &[("18", worked)]);
    }
}

#[test]
fn a_float_stands_for_the_number_that_was_rounded_to_it() {
    let cases = [
        ("1/3", json!(1.0 / 3.0), Right),
        ("0.3", json!(0.1 + 0.2), Right),
        ("0.33", json!(1.0 / 3.0), Wrong),
        (r"6.02 \times 10^{23}", json!(6.02e23), Right),
        ("0.0000001", json!(1e-7), Right),
        ("0.0000002", json!(1e-7), Wrong),
        ("12345678901234567890", json!(12345678901234567890.0), Right),
        ("1234567890123457", json!("1234567890123456.0"), Wrong),
        ("True", json!(true), Right),
    ];
    check(cases.iter().flat_map(|(answer, truth, verdict)| {
        MATHS_FORMS
            .map(|(source, form)| (source, form.replace('@', answer), truth.clone(), *verdict))
    }));
}

#[test]
fn a_row_with_an_empty_truth_cannot_be_scored() {
    let truths = [
        json!(""),
        json!(" \n"),
        json!(null),
        json!([]),
        json!([""]),
        json!("[]"),
        json!("nan"),
        json!({"target": []}),
    ];
    check(forms().flat_map(|(source, form)| {
        truths.iter().flat_map(move |truth| {
            ["", "7"].map(|answer| (source, form.replace('@', answer), truth.clone(), Unscorable))
        })
    }));
    check_maths(
        Unscorable,
        &[("", r"\boxed{}"), ("", "$$"), ("", "Work.\n####"), ("", r"\text{}")],
    );
    check_maths(Wrong, &[("", "0"), ("", "x")]);
}

#[test]
fn the_maths_scorers_agree_on_what_states_the_truth() {
    check_maths(
        Right,
        &[
            ("47", "047"),
            ("18.", "18.0"),
            ("**18**", "18"),
            (r"\$18.50", "18.5"),
            ("−4", "-4"),
            ("-0", "0"),
            (r"1\,000", "1000"),
            (r"10,\! 000", "10{,}000"),
            ("1.5 million", "1500000"),
            (r"\dfrac{6}{8}", "0.75"),
            ("2 1/2", r"\frac52"),
            (r"-2\frac{1}{2}", "-2.5"),
            (r"\frac{-\pi}{2}", r"-\pi/2"),
            (r"25\%", "25"),
            ("25%", "0.25"),
            (r"12 \text{ cm}^2", "12"),
            ("12", r"12\text{ inches}"),
            ("12 centimeters", "12cm"),
            ("x = 5", "5"),
            ("5", "x=5"),
            ("16 = x^{2} + y^2", "x^2+y^2=16"),
            (r"x=3 \text{ or } x=5", "5, 3"),
            (r"\{2, 1\}", r"\{1,2\}"),
            ("100, 200", "100,200"),
            ("2,500, 1,000", "1000, 2500"),
            ("20 °C", r"20^\circ"),
            ("[1, 2]", r"x \in [1,2]"),
            (r"\left(0.5, \infty\right)", r"(\frac12,\infty)"),
            ("1 - x + y", "y+1-x"),
            (r"2\sqrt 3", "2√3"),
            ("B", r"\text{(B)}"),
            (r"\textbf{(B)}\ 12", "12"),
            ("B", "(B) 12"),
            (r"(5,+\infty)", r"(5,\infty)"),
            ("12", r"12^{\text{th}}"),
            (r"3\text{ hours}", r"3\text{ h}"),
            (r"12\text{ square cm}", r"12\text{ cm}^2"),
            ("5 miles per hour", "5 mph"),
            ("East", r"\text{east}"),
            (r"\left\{ x \right.", r"\{x"),
        ],
    );
}

#[test]
fn the_maths_scorers_agree_on_what_states_something_else() {
    check_maths(
        Wrong,
        &[
            ("3/4", "3"),
            ("3/4", "4"),
            ("2 1/2", "10.5"),
            ("1,2,3", "123"),
            ("1, 234", "1234"),
            ("5 million", "5"),
            (r"5 \quad 6", "11"),
            ("x = 3, y = 5", "3"),
            ("0.333", "1/3"),
            (r"x=3 \text{ or } x=5", "5"),
            ("3 or 5", "3"),
            ("3", "3, 5"),
            ("1, 1, 2", "1, 2"),
            ("0, 1", "1,000"),
            ("16", "x^2+y^2=16"),
            ("(2, 1)", "(1, 2)"),
            ("[1, 2)", "(1, 2)"),
            ("12 m", "12 cm"),
            ("200%", "2"),
            ("x-2y+1=0", "0"),
            (r"4 \text{ a.m.}", r"4 \text{ p.m.}"),
            (r"\text{seat}", r"\text{east}"),
        ],
    );
    let needs_algebra = [
        ("2x", "2"),
        (r"2\pi", "2"),
        ("2^3", "2"),
        ("2 sin(x)", "2"),
        ("47xy", "47"),
        ("18 ÷ 2 = 9", "18"),
        ("18 eggs * $2 = $36", "18"),
        ("18 and a half", "18"),
        ("18M", "18"),
        ("18⅓", "18"),
        ("18 | 19 | 20", "18"),
        ("18 eggs, 19 eggs, 20 eggs", "18"),
        ("2**3", "23"),
        ("3 + 4", "3"),
        ("3:30", "3"),
        ("1 2", "12"),
        ("5 squared", "5"),
        (r"5 \text{ or more}", "5"),
        ("2 hours 30 minutes", "2"),
        (r"x \geq 5", "5"),
        ("y = 5", "x = 5"),
        ("x - 1", "1 - x"),
        ("y+x<1", "x<1+y"),
        ("2020-02-01", "2020-01-02"),
    ];
    for (answer, truth) in needs_algebra {
        for (source, form) in MATHS_FORMS {
            let response = form.replace('@', answer);
            assert_ne!(grade(source, &response, &truth.into()), Right, "{source}: {response}");
        }
    }
}

#[test]
fn an_answer_may_be_followed_by_words_that_do_not_change_it() {
    let right =
        ["72.", "72 eggs (9 * 8).", "$72 a day", "72, as 9 * 8 = 72", "**72** in all", "72</s>"];
    let wrong = ["72 or 73", "72 eggs or maybe 73", "72-73", "72, 73", "72 to 80", "72k", "72.5"];
    for (source, label) in [(GSM8K, "####"), (DAPO, "**Answer:**"), (NUMINA, "The answer is")] {
        let graded = |answer| grade(source, &format!("{label} {answer}\nDone."), &json!("72"));
        right.into_iter().for_each(|answer| assert_eq!(graded(answer), Right, "{label} {answer}"));
        wrong.into_iter().for_each(|answer| assert_ne!(graded(answer), Right, "{label} {answer}"));
    }
}

#[test]
fn the_answer_is_found_however_it_is_dressed() {
    let draft = format!("Check the answer: 5 fails.\n{}\\boxed{{47}}", "Try again. ".repeat(40));
    let dapo = [
        "**Answer:** 47.",
        "**Final Answer**: **47**",
        "**Answer: 47**",
        "Answer: __47__",
        "Answer: n = 47, as shown",
        "Answer: 47\nLet me check the answer: it fits.",
        r"\textbf{Answer:} 47",
        "### Answer:\n$$\n47\n$$",
        "Answer: The sum is 47.",
        "Answer: The value of $m+n$ is $47$.",
        "Answer:\nThe least such number is\n\\[\\boxed{047}\\]",
        &draft,
        "Answer: The value of m+n is 47.",
        "<think>So the answer: 12\nNo.</think>The answer is \\boxed{47}.",
        "Answer: 12\nWait, that is wrong. It is \\boxed{47}",
        "Answer: 47\nLet me verify the answer:\n1. m = 40\n2. n = 7",
        "### Final Answer:\n\n$m+n = 40 + 7$\n\n$$\\boxed{47}$$",
    ];
    check_responses(DAPO, Right, &dapo.map(|response| (response, "047")));
    check_responses(
        GSM8K,
        Right,
        &[(r"#### \boxed{5}", "5"), ("#### 4\nNo.\n#### 5. That is it.", "5")],
    );
    check_responses(GSM8K, Wrong, &[("#### 5\nNo.\n#### 3/4", "5"), ("#### Step 5\nAdd.", "5")]);
    check_responses(
        MATH,
        Right,
        &[(r"$x=\boxed{2}$ or $x=\boxed{5}$", "2,5"), (r"\boxed{5}, \boxed{5}", "5")],
    );
    check_responses(MATH, Wrong, &[(r"$\boxed{2}$ or $\boxed{5}$", "5")]);
    check_responses(
        DAPO,
        Wrong,
        &[(r"Answer: 47 or \boxed{48}", "48"), ("Answer: 4\nAnswer: no such n", "4")],
    );
    let titled = ["#### Final Answer: 18", "#### Final Answer\n18", "#### 3. Final answer: 18"];
    check_responses(GSM8K, Right, &titled.map(|response| (response, "18")));
    let outline = "#### 1. Eggs laid\n16\n#### 2. Eggs sold in 1 day.\nSo \\boxed{18}.";
    check_responses(GSM8K, Wrong, &[(outline, "2"), ("#### 3. Money\nShe", "3"), (titled[2], "3")]);
    let minerva = "The final answer is $x+1$. I hope it is correct.";
    check_responses(
        SIMPLE_RL,
        Right,
        &[(minerva, "x+1"), ("It is 3/4.", "0.75"), ("So -2.", "-2")],
    );
    check_responses(SIMPLE_RL, Wrong, &[("It is 3/4.", "4")]);
    check_responses(NUMINA, Right, &[("Hence x = 4.", "4"), ("So 4 is the answer.", "4")]);
    check_responses(NUMINA, Wrong, &[("The answer is x = 3 or x = 5.", "5")]);
}

#[test]
fn a_search_answer_keeps_what_tells_it_from_another() {
    let tagged = |cases: &[(&str, &str)], verdict| {
        let tag = |&(answer, truth): &(&str, &str)| {
            (SEARCH, format!("<answer>{answer}</answer>"), json!({"target": [truth]}), verdict)
        };
        check(cases.iter().map(tag));
    };
    tagged(
        &[("a", "A"), ("O’Neil", "O'Neil"), ("1990–1995", "1990-1995"), ("1,000 km", "1000 km")],
        Right,
    );
    tagged(&[("", "A"), ("the", "A"), ("35 m", "3.5 m"), ("1/2", "12"), ("C", "C++")], Wrong);
}

/// Answers as datasets have them, with `#` in the place of a number.
#[rustfmt::skip]
const SHAPES: [&str; 28] = [
    "#", "-#", "#.5", "0.#", "0.000000#", "#,000", "0#", "#/7", r"\frac{#}{7}", r"-\dfrac{1}{#}",
    r"#\sqrt{2}", r"\sqrt{#}", r"#\pi", r"#^\circ", r"#\%", r"\$#", r"#\text{ cm}", "x=#",
    "x^2+y^2=#", "y = #x + 1", r"x=0 \text{ or } x=#", r"x \leq #", "(0, #]", r"\{0, #\}", "#:15",
    r"2\text{ h }#\text{ min}", r"\begin{pmatrix} 1 \\ # \end{pmatrix}", r"#\times10^{-9}",
];

/// Pieces of LaTeX and prose in any order, with their braces closed.
const JUMBLE: &str = concat!(
    r"(\\frac|\\sqrt|\\pi|\\text\{ ?(or|cm|yes)\}|\{[0-9x]\}|\\left|\\,| or | is |the |",
    r"[$=/.,:;()^_%*+<é²√0-9abxy -]){1,10}",
);

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(0), failure_persistence: None, ..Default::default() })]

    #[test]
    fn every_truth_scores_itself_and_a_changed_number_does_not(
        shape in prop::sample::select(&SHAPES[..]),
        number in prop_oneof![1..999u64, 1..u64::MAX / 2],
        change in 1..9u64,
    ) {
        let [truth, changed] = [number, number + change].map(|n| shape.replace('#', &n.to_string()));
        for (source, form) in forms() {
            let graded = |answer| grade(source, &form.replace('@', answer), &json!(truth));
            prop_assert_eq!(graded(&truth), Right, "{} with {} in {}", source, truth, form);
            prop_assert_eq!(graded(&changed), Wrong, "{} with {} in {}", source, changed, form);
        }
    }

    #[test]
    fn so_does_every_truth_that_is_stored_as_a_number(integer: i64, float in prop_oneof![-1e6..-1f64, 1.0..1e6f64], power in -30..30) {
        let float = float * 10f64.powi(power);
        for (truth, changed) in [(json!(integer), json!(integer ^ 1)), (json!(float), json!(float * 1.000001))] {
            for (source, form) in forms() {
                let graded = |answer: &Value| grade(source, &form.replace('@', &answer.to_string()), &truth);
                prop_assert_eq!((graded(&truth), graded(&changed)), (Right, Wrong), "{} with {}", source, truth);
            }
        }
    }

    #[test]
    fn even_a_jumble_scores_itself_if_it_can_be_scored(truth in JUMBLE) {
        for (source, form) in forms() {
            let graded = grade(source, &form.replace('@', &truth), &json!(truth));
            prop_assert!([Right, Unscorable].contains(&graded), "{} in {}", source, form);
        }
    }
}
