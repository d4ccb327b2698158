//! A callable from the Python API. A Python at the end of a pipe stands in for the bindings.

use std::io::{BufRead, BufReader, Write};
use std::process::{Child, ChildStdout, Command, Stdio};
use std::sync::{Arc, Barrier, Mutex};

use serde_json::json;

use super::*;
use crate::{RewardFunction, call_builtin};

struct Interpreter(Mutex<(Child, BufReader<ChildStdout>)>);

impl RewardFunction for Interpreter {
    fn call(&self, request: &str) -> Result<String> {
        let (child, replies) = &mut *self.0.lock().unwrap();
        writeln!(child.stdin.as_mut().unwrap(), "{request}").unwrap();
        Ok(replies.lines().next().unwrap().unwrap())
    }
}

impl Drop for Interpreter {
    fn drop(&mut self) {
        self.0.get_mut().unwrap().0.wait().unwrap();
    }
}

fn start_with(definition: &str, settings: &Settings) -> Result<Scorer> {
    let program = format!(
        "import asyncio, sys, ferl._host\n{definition}\ncaller = ferl._host.Caller(reward)
for line in sys.stdin: print(caller(line), flush=True)"
    );
    let python = test_file("python");
    let mut command = Command::new(&python);
    command.args(["-c", &program]).stdin(Stdio::piped()).stdout(Stdio::piped());
    let mut child = command.spawn().unwrap();
    let replies = BufReader::new(child.stdout.take().unwrap());
    super::start_with(settings, &python, Some(Arc::new(Interpreter(Mutex::new((child, replies))))))
}

#[test]
fn sync_and_async_callables_are_treated_as_in_a_host() {
    for keyword in ["def", "async def"] {
        let definition =
            format!("{keyword} reward(solution_str, **rest): return eval(solution_str)");
        let mut scorer = start_with(&definition, &Settings::default()).unwrap();
        assert_mentions(scorer.describe(), &["reward, in this process"]);
        assert_eq!(
            values(&score_texts(&mut scorer, &["{'score': 2}", "None", "1 / 0"])),
            [Ok(2.0), Err(FailureKind::Skipped), Err(FailureKind::Exception)]
        );
    }
    let refusal = start_with("def reward(text): ...", &Settings::default()).err().unwrap();
    assert_mentions(refusal, &["reward(data_source, solution_str"]);
}

#[test]
fn a_callables_timeout_ends_its_processes_and_its_fork_ends_by_itself() {
    let mut settings = Settings::default();
    settings.reward.timeout_s = 1.0;
    let definition = "import os, subprocess
def reward(solution_str, **rest): return eval(solution_str)";
    let mut scorer = start_with(definition, &settings).unwrap();
    let waits = "subprocess.run(['sleep', '600']).returncode";
    assert_eq!(values(&score_texts(&mut scorer, &[waits])), [Err(FailureKind::Timeout)]);
    // This interpreter takes no other call until the first has returned.
    let forks = "os.waitpid(pid, 0)[1] >> 8 if (pid := os.fork()) else 1 / 0";
    assert_eq!(values(&score_texts(&mut scorer, &[forks])), [Ok(1.0)]);
}

/// Gives 1 once two calls are under way.
struct Meeting {
    barrier: Barrier,
    is_async: bool,
}

impl RewardFunction for Meeting {
    fn call(&self, request: &str) -> Result<String> {
        let request: Value = serde_json::from_str(request).unwrap();
        if request["request"] == "set_up" {
            let function =
                json!({"name": "meet", "is_async": self.is_async, "takes_ground_truth": false});
            return Ok(json!({"ready": function}).to_string());
        }
        self.barrier.wait();
        let outcomes = json!([{"Ok": {"value": 1, "fields": {}}}]);
        Ok(json!({"finished": {"id": request["id"], "outcome": outcomes}}).to_string())
    }
}

#[test]
fn async_calls_overlap_and_a_stuck_sync_one_is_abandoned() {
    let mut settings = Settings::default();
    settings.reward.timeout_s = 1.0;
    for (is_async, first) in [(true, Ok(1.0)), (false, Err(FailureKind::Timeout))] {
        let function = Arc::new(Meeting { barrier: Barrier::new(2), is_async });
        let mut scorer = super::start_with(&settings, Path::new("unused"), Some(function)).unwrap();
        assert_eq!(values(&score_texts(&mut scorer, &["", ""])), [first, Ok(1.0)]);
    }
}

#[test]
fn builtins_can_be_called_without_a_scorer() {
    let reply = call_builtin("default_compute_score", r#"["math", "Answer: 3", "3"]"#);
    assert_eq!(reply, r#"{"value":{"score":1.0,"acc":true,"pred":"3"}}"#);
    assert_mentions(call_builtin("math_reward.is_equiv", "[1]"), &["invalid", "is_equiv"]);
}
