//! Users' functions that are called as verl calls them, or refused at the start.

use ferl_config::RewardManager;
use serde_json::json;

use super::*;

#[test]
fn a_function_gets_verls_arguments_and_may_print() {
    let mut plugin = Plugin::new(
        "from __future__ import annotations
import dataclasses, os, sys
import neighbour
@dataclasses.dataclass
class Grade:
    points: float
def compute_score(data_source, solution_str, ground_truth, extra_info=None, bonus=0):
    print('{\"scored\": 1}')
    os.system('echo from a child; cat')
    assert sys.stdin.read() == ''
    seen = [data_source, solution_str, ground_truth, extra_info]
    return {'score': Grade(neighbour.BASE + bonus).points, 'seen': seen}",
    );
    plugin.write("neighbour.py", "BASE = 1");
    plugin.settings.reward.custom_reward_function.reward_kwargs.insert("bonus".into(), json!(0.5));
    let mut given = sample("mine", "two\nlines \u{2028} 数", json!({"a": [1, null]}));
    given.extra_info.extend([("index".into(), json!(4)), ("num_turns".into(), json!(6))]);

    let reward = score(&mut plugin.start(), [given]).remove(0).unwrap();
    assert_eq!(reward.value, 1.5);
    let extra_info = json!({
        "index": 4, "num_turns": 6, "turn_scores": [], "tool_rewards": [], "rollout_reward_scores": {}
    });
    assert_eq!(
        reward.fields["seen"],
        json!(["mine", "two\nlines \u{2028} 数", {"a": [1, null]}, extra_info])
    );
}

#[test]
fn numbers_of_any_library_count() {
    let plugin = Plugin::evaluating("import asyncio, decimal, numpy as np");
    let ones = [
        "1",
        "True",
        "np.float32(1)",
        "np.bool_(True)",
        "np.int64(1)",
        "np.ones((1, 1))",
        "decimal.Decimal(1)",
        "{'score': np.float16(1)}",
        "asyncio.sleep(0, 1)",
        "__import__('torch').ones(1, requires_grad=True).bfloat16()",
    ];
    assert_eq!(values(&score_texts(&mut plugin.start(), &ones)), [Ok(1.0); 10]);
}

#[test]
fn any_field_becomes_json() {
    let plugin = Plugin::evaluating("import numpy as np\nloop = []\nloop.append(loop)");
    let returned = r"{'score': 0, 'acc': np.bool_(False), 'nan': np.nan, 3: np.arange(2),
        'set': {1}, 'half': '\ud83d', 'huge': 10**400, 'loop': loop}";
    let mut fields = score_texts(&mut plugin.start(), &[returned]).remove(0).unwrap().fields;
    assert!(fields.remove("loop").unwrap().is_array());
    assert_eq!(
        Value::Object(fields),
        json!({"score": 0, "acc": false, "nan": null, "3": [0, 1], "set": "{1}", "half": "?", "huge": null})
    );
}

#[test]
fn async_calls_overlap_in_one_process() {
    let mut plugin = Plugin::new(
        "import asyncio, signal
arrived, everyone = [], asyncio.Event()
async def compute_score(solution_str, **rest):
    signal.signal(signal.SIGALRM, signal.SIG_IGN)  # Only the main thread may.
    arrived.append(solution_str)
    if len(arrived) == 20:
        everyone.set()
    await everyone.wait()
    return len(arrived)",
    );
    plugin.settings.reward.num_workers = Some(1);
    assert_eq!(values(&score_texts(&mut plugin.start(), &[""; 20])), [Ok(20.0); 20]);
}

#[test]
fn the_rate_limited_manager_makes_one_call_at_a_time() {
    let mut plugin = Plugin::new(
        "import asyncio
calls = []
async def compute_score(**arguments):
    calls.append(1)
    await asyncio.sleep(0.01)
    return len(calls)",
    );
    plugin.settings.reward.reward_manager.name = RewardManager::RateLimited;
    assert_eq!(values(&score_texts(&mut plugin.start(), &[""; 3])), [Ok(1.0), Ok(2.0), Ok(3.0)]);
}

#[test]
fn the_batch_manager_makes_one_call_in_id_order() {
    let mut plugin = Plugin::new(
        "def compute_score(data_sources, solution_strs, ground_truths, extra_infos):
    if solution_strs[0] == 'short':
        return [1]
    return [None if text == 'b' else {'score': i, 'all': solution_strs}
            for i, text in enumerate(solution_strs)]",
    );
    assert_mentions(plugin.refusal(), &["reward.reward_manager.name=batch"]);
    plugin.settings.reward.reward_manager.name = RewardManager::Batch;
    let mut scorer = plugin.start();
    for (id, text) in [(9, "c"), (2, "a"), (5, "b")] {
        scorer.submit(id, sample("mine", text, ""));
    }
    assert_eq!(scorer.wait(Duration::ZERO).unwrap(), []);
    scorer.flush(|_| true);
    let outcomes = collect(&mut scorer, 3);
    assert_eq!(values(&outcomes), [Ok(0.0), Err(FailureKind::Skipped), Ok(2.0)]);
    assert_eq!(outcomes[0].as_ref().unwrap().fields["all"], json!(["a", "b", "c"]));
    assert_eq!(values(&score_texts(&mut scorer, &["short", "x"])), [Err(FailureKind::Invalid); 2]);
}

#[test]
fn a_cancelled_samples_id_can_be_used_again() {
    let plugin = Plugin::evaluating("");
    let mut scorer = plugin.start();
    for id in 0..50 {
        scorer.submit(id, sample("mine", "1", ""));
    }
    scorer.cancel_all();
    assert_eq!(values(&score_texts(&mut scorer, &["2"; 50])), [Ok(2.0); 50]);
    assert_eq!(scorer.wait(PATIENCE).unwrap(), []);
}

#[test]
fn a_file_that_was_left_open_is_flushed_at_the_end() {
    let plugin = Plugin::evaluating("log = open(__file__ + '.log', 'a')");
    score_texts(&mut plugin.start(), &["log.write('kept')"]);
    assert_eq!(fs::read_to_string(plugin.folder.path().join("my_reward.py.log")).unwrap(), "kept");
}

#[test]
fn an_unusable_file_is_refused_in_two_lines() {
    let cases: &[(&str, &[&str])] = &[
        ("x = 1\ndef f(:", &["my_reward.py, line 2", "SyntaxError"]),
        ("\n\nimport no_such_package", &["my_reward.py, line 3", "no_such_package", "install"]),
        ("import json\njson.loads('')", &["my_reward.py, line 2", "JSONDecodeError"]),
        ("raise SystemExit(2)", &["line 1", "SystemExit"]),
        ("from verl import DataProto", &["DataProto", "only a part of verl"]),
        ("import os\nos._exit(3)", &["exited with status 3"]),
        ("def my_score(**k): ...", &["no function `compute_score`", "my_score"]),
        ("compute_score = 3", &["not a function"]),
        (
            "\ndef compute_score(solution_str, ground_truth): ...",
            &["line 2", "compute_score(data_source, solution_str, ground_truth, extra_info)"],
        ),
        ("def compute_score(weight, **rest): ...", &["'weight'", "reward_kwargs"]),
    ];
    for (source, parts) in cases {
        let refusal = Plugin::new(source).refusal();
        assert_mentions(&refusal, parts);
        assert_eq!(refusal.lines().count(), 2, "{refusal}");
    }
    let plugin = Plugin::new("");
    fs::remove_file(plugin.folder.path().join("my_reward.py")).unwrap();
    assert_mentions(plugin.refusal(), &["my_reward.py", "no such file"]);
}
