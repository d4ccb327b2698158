//! Functions that raise, hang or die, and the processes that they leave.

use std::process::{Command, Stdio};
use std::time::Instant;
use std::{env, thread};

use FailureKind::*;

use super::*;

/// `hang()` starts a child, records both processes' ids, and holds the GIL for ever.
const HANG: &str = "import os, re, subprocess
def hang():
    child = subprocess.Popen(['sleep', '600'], start_new_session=True)
    with open(__file__ + '.pids', 'a') as log:
        log.write(f'{os.getpid()} {child.pid} ')
    re.match('(a*)*b', 'a' * 100)";

fn eventually(what: &str, condition: impl Fn() -> bool) {
    let start = Instant::now();
    while !condition() {
        assert!(start.elapsed() < PATIENCE, "never true: {what}");
        thread::sleep(Duration::from_millis(10));
    }
}

pub fn recorded_pids(plugin: &Plugin) -> Vec<String> {
    let text = fs::read_to_string(plugin.folder.path().join("my_reward.py.pids"));
    text.unwrap_or_default().split_whitespace().map(str::to_owned).collect()
}

pub fn assert_all_end(pids: &[String]) {
    // In a container nobody may be there to reap an orphan, which then stays a zombie.
    let runs = |pid| {
        fs::read_to_string(format!("/proc/{pid}/stat")).is_ok_and(|stat| !stat.contains(") Z"))
    };
    eventually("the processes have ended", || !pids.iter().any(runs));
}

#[test]
fn a_grader_may_use_alarm_signals() {
    let plugin = Plugin::evaluating("import signal");
    let text = "[signal.signal(signal.SIGALRM, print), signal.alarm(0), 1][-1]";
    assert_eq!(values(&score_texts(&mut plugin.start(), &[text])), [Ok(1.0)]);
}

#[test]
fn an_exception_comes_with_only_the_users_frames() {
    let plugin = Plugin::evaluating("import sys");
    let outcomes = score_texts(&mut plugin.start(), &["1 / 0", "sys.exit(1)", "1"]);
    assert_eq!(values(&outcomes), [Err(Exception), Err(Exception), Ok(1.0)]);
    let detail = &outcomes[0].as_ref().unwrap_err().detail;
    assert_mentions(detail, &["my_reward.py\", line 3", "eval(solution_str)", "ZeroDivisionError"]);
    assert!(!detail.contains("_host"), "{detail}");
}

#[test]
fn what_is_not_a_finite_number_is_never_a_zero() {
    let texts =
        ["float('nan')", "-float('inf')", "'1'", "{'acc': 1}", "[1]", "(1, 2)", "1j", "10**400"];
    let outcomes = score_texts(&mut Plugin::evaluating("").start(), &texts);
    assert_eq!(values(&outcomes), [Err(Invalid); 8]);
    assert_mentions(outcomes[3].as_ref().unwrap_err(), &["{'acc': 1}", "without 'score'"]);
    let outcomes = score_texts(&mut Plugin::evaluating("").start(), &["None", "{'score': None}"]);
    assert_eq!(values(&outcomes), [Err(Skipped); 2]);
}

#[test]
fn stuck_workers_are_killed_with_their_children_and_replaced() {
    let mut plugin = Plugin::evaluating(HANG);
    plugin.settings.reward.timeout_s = 1.0;
    let mut scorer = plugin.start();
    let outcomes = score_texts(&mut scorer, &["hang()", "hang()", "hang()", "1", "2"]);
    assert_eq!(values(&outcomes), [Err(Timeout), Err(Timeout), Err(Timeout), Ok(1.0), Ok(2.0)]);
    assert_eq!(recorded_pids(&plugin).len(), 6);
    assert_all_end(&recorded_pids(&plugin));
}

#[test]
fn a_crash_fails_one_sample_and_names_its_cause() {
    let plugin = Plugin::evaluating("import os, time");
    let orphaning = "os._exit(4) if os.fork() else time.sleep(600)";
    let outcomes = score_texts(&mut plugin.start(), &["os.kill(os.getpid(), 9)", orphaning, "1"]);
    assert_eq!(values(&outcomes), [Err(Crash), Err(Crash), Ok(1.0)]);
    assert_mentions(outcomes[0].as_ref().unwrap_err(), &["SIGKILL"]);
    assert_mentions(outcomes[1].as_ref().unwrap_err(), &["status 4"]);
}

#[test]
fn an_async_call_that_goes_wrong_does_not_fail_its_neighbours() {
    let mut plugin = Plugin::new(&format!(
        "{HANG}
import asyncio
async def compute_score(solution_str, **rest):
    await asyncio.sleep(600 if solution_str == 'slow' else 0.05)
    return eval(solution_str)"
    ));
    plugin.settings.reward.num_workers = Some(1);
    plugin.settings.reward.timeout_s = 1.0;
    let mut scorer = plugin.start();
    for (text, kind) in
        [("slow", Timeout), ("hang()", Timeout), ("os._exit(1)", Crash), ("1 / 0", Exception)]
    {
        let outcomes = score_texts(&mut scorer, &["1", text, "2", "3"]);
        assert_eq!(values(&outcomes), [Ok(1.0), Err(kind), Ok(2.0), Ok(3.0)], "{text}");
    }
}

#[test]
fn a_replacement_that_cannot_start_is_an_error() {
    let plugin = Plugin::evaluating("import os\nassert not os.path.exists(__file__ + '.broken')");
    let mut scorer = plugin.start();
    plugin.write("my_reward.py.broken", "");
    assert_eq!(values(&score_texts(&mut scorer, &["os._exit(1)"])), [Err(Crash)]);
    scorer.submit(0, sample("mine", "1", ""));
    assert_mentions(scorer.wait(PATIENCE).unwrap_err(), &["my_reward.py", "AssertionError"]);
}

#[test]
fn dropping_the_scorer_ends_a_busy_host() {
    let plugin = Plugin::evaluating(HANG);
    let mut scorer = plugin.start();
    let in_our_group = format!("os.getpgid(0) == os.getpgid({})", std::process::id());
    let group = values(&score_texts(&mut scorer, &[&in_our_group]));
    assert_eq!(group, [Ok(0.0)], "Ctrl-C would reach the host");
    scorer.submit(0, sample("mine", "hang()", ""));
    eventually("the host is busy", || recorded_pids(&plugin).len() == 2);
    drop(scorer);
    assert_all_end(&recorded_pids(&plugin));
}

#[test]
fn so_does_killing_the_driver() {
    const REWARD_FILE: &str = "FERL_TEST_REWARD_FILE";
    if let Some(path) = env::var_os(REWARD_FILE) {
        // This is the driver: a second run of this test, which the first one kills.
        let mut settings = Settings::default();
        settings.reward.custom_reward_function.path = Some(path.into());
        score_texts(&mut start(&settings).unwrap(), &["hang()"]);
        return;
    }
    let plugin = Plugin::evaluating(HANG);
    let mut driver = Command::new(env::current_exe().unwrap())
        .args(["--exact", thread::current().name().unwrap()])
        .env(REWARD_FILE, plugin.folder.path().join("my_reward.py"))
        .stdout(Stdio::null())
        .spawn()
        .unwrap();
    eventually("the host is busy", || recorded_pids(&plugin).len() == 2);
    driver.kill().unwrap();
    driver.wait().unwrap();
    assert_all_end(&recorded_pids(&plugin));
}
