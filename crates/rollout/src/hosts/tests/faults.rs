//! Code that hangs or dies, and what that costs the episodes beside it.

use FailureKind::*;

use super::*;

const TOOLS: &str = r#"
import inspect, multiprocessing, re, subprocess
from concurrent.futures import ProcessPoolExecutor

assert not os.path.exists("broken")
shared_pool = ProcessPoolExecutor(2)

def spin():
    while True:
        pass

def defy():
    while True:
        try:
            time.sleep(3600)
        except BaseException:
            pass

def hold_gil():
    re.match("(a*)*b", "a" * 100)

def note(name):
    with open(name, "a") as log:
        log.write(f"{os.getpid()} ")

def once(name):
    """Sleeps for ever the first time."""
    first = not os.path.exists(name)
    note(name)
    return asyncio.sleep(3600 if first else 0)

def expect(pid, status):
    assert os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) == status

def with_multiprocessing():
    child = multiprocessing.get_context("fork").Process(target=print)
    child.start(), child.join()
    assert child.exitcode == 0

def leave(name):
    """Starts a child, an orphan in a session of its own, and a fork."""
    script = f"sleep 600 & echo $! >> {name}"
    subprocess.run(script, shell=True, start_new_session=True, env={})
    child = subprocess.Popen(["sleep", "600"])
    fork = os.fork() or time.sleep(600)
    with open(name, "a") as log:
        log.write(f"{child.pid} {fork} ")

async def run_async(script):
    await (await asyncio.create_subprocess_shell(script)).wait()

SCHEMA = {"name": "", "description": "", "parameters": {"type": "object", "properties": {}}}

@function_tool(schema={"type": "function", "function": SCHEMA | {"name": "on_loop"}})
async def on_loop(code):
    result = eval(code)
    if inspect.isawaitable(result):
        await result
    return os.getpid()

@function_tool(schema={"type": "function", "function": SCHEMA | {"name": "in_thread"}})
def in_thread(code):
    eval(code)
    return os.getpid()

@function_tool(schema={"type": "function", "function": SCHEMA | {"name": "idempotent"}})
async def idempotent(code):
    return await on_loop(code)

idempotent.idempotent = True
"#;

pub fn project(call_timeout_s: f64) -> Project {
    let mut project = Project::with_tools(TOOLS);
    project.limits.call_timeout_s = call_timeout_s;
    project
}

/// Runs all at once. Each gives its process's id.
pub fn run(hosts: &Arc<AgentHosts>, calls: &[(&str, &str)]) -> Vec<Result<String, FailureKind>> {
    let calls = calls.iter().map(|(tool, code)| call(hosts, tool, json!({"code": code})));
    wait(join_all(calls)).into_iter().map(|outcome| outcome.map_err(|f| f.kind)).collect()
}

fn pid(hosts: &Arc<AgentHosts>) -> String {
    run(hosts, &[("on_loop", "0")]).remove(0).unwrap()
}

#[test]
fn overdue_code_is_interrupted_and_costs_no_other_call() {
    let project = project(1.0);
    let hosts = project.start();
    let same = Ok(pid(&hosts));
    // The first waits through both of those that block the loop, longer than its own limit.
    let outcomes = run(
        &hosts,
        &[
            ("on_loop", "asyncio.sleep(0.1)"),
            ("on_loop", "time.sleep(3600)"),
            ("on_loop", "spin()"),
            ("on_loop", "asyncio.sleep(3600)"),
            ("in_thread", "spin()"),
            ("on_loop", "0"),
        ],
    );
    let mut expected = vec![Err(Timeout); 6];
    (expected[0], expected[5]) = (same.clone(), same.clone());
    assert_eq!(outcomes, expected);
    let only_ours =
        "all(f.f_code.co_name != 'spin' for f in sys._current_frames().values()) or 1/0";
    eventually("no thread spins", || run(&hosts, &[("on_loop", only_ours)]) == [same.clone()]);

    let failure = wait(call(&hosts, "on_loop", json!({"code": "asyncio.sleep(9)"}))).unwrap_err();
    assert_mentions(&failure, &["rollout.multi_turn.tool_timeout_s"]);
    assert_eq!(last_line(&failure), "no result within 1 s");
}

#[test]
fn a_process_with_a_thread_that_cannot_be_stopped_is_retired() {
    let project = project(0.5);
    let hosts = project.start();
    let first = pid(&hosts);
    assert_eq!(run(&hosts, &[("in_thread", "time.sleep(3600)")]), [Err(Timeout)]);
    eventually("another process takes over", || pid(&hosts) != first);
    assert_ends(&first);
}

#[test]
fn a_stuck_process_is_killed_and_only_the_cause_is_blamed() {
    for stuck in [("on_loop", "defy()"), ("idempotent", "asyncio.to_thread(hold_gil)")] {
        let project = project(1.0);
        let hosts = project.start();
        let first = pid(&hosts);
        let outcomes = run(&hosts, &[("idempotent", "once('log')"), stuck, ("idempotent", "0")]);
        assert!(matches!(outcomes[..], [Ok(_), Err(Timeout), Ok(_)]), "{stuck:?}: {outcomes:?}");
        assert_ends(&first);
    }
}

#[test]
fn a_crash_is_traced_to_its_call() {
    let project = project(60.0);
    let hosts = project.start();
    let failure = wait(call(&hosts, "in_thread", json!({"code": "note('alone'), os._exit(3)"})));
    assert_eq!(failure.unwrap_err().to_string(), "crash: the tool process exited with status 3");
    assert_eq!(project.read("alone").split_whitespace().count(), 1, "it is not made again");

    let calls = ["once('a')", "once('b')", "os._exit(3)", "note('queued')"];
    let outcomes = run(&hosts, &calls.map(|code| ("idempotent", code)));
    assert!(matches!(outcomes[..], [Ok(_), Ok(_), Err(Crash), Ok(_)]), "{outcomes:?}");
    assert_eq!(project.read("queued").split_whitespace().count(), 1);
}

#[test]
fn a_call_that_has_begun_is_counted_and_not_repeated() {
    for (cause, kinds) in [("os._exit(3)", [Crash, Crash]), ("defy()", [Skipped, Timeout])] {
        let project = project(1.0);
        let hosts = project.start();
        let episode = hosts.episode(Map::new());
        let calls = ["once('a')", "once('b')", "once('c')", &format!("note('d'), {cause}")]
            .map(|code| episode.tool("on_loop", object(json!({"code": code})), &[]));
        let outcomes = wait(join_all(calls)).into_iter().map(|outcome| outcome.unwrap_err().kind);
        assert_eq!(Vec::from_iter(outcomes), [kinds[0], kinds[0], kinds[0], kinds[1]]);
        assert_eq!(episode.lost_calls(), 4);
        for name in ["a", "b", "c", "d"] {
            assert_eq!(project.read(name).split_whitespace().count(), 1, "{cause}: {name}");
        }
        assert!(wait(episode.tool("on_loop", object(json!({"code": "0"})), &[])).is_ok());
    }
}

#[test]
fn an_environment_is_rebuilt_after_a_crash_if_it_may_be_and_repeats_itself() {
    let mut project = project(60.0);
    project.write(
        "game.py",
        r#"
import os

class Game:
    idempotent = True

    def reset(self, seed, options):
        self.seen = str(os.getpid() if options else seed)
        return self.seen

    def step(self, action):
        self.seen += action
        return self.seen, 0, False, False, {"pid": os.getpid()}

class Shop(Game):
    idempotent = False

    def step(self, action):
        open("bought", "a").write(action)
        return super().step(action)
"#,
    );
    project.setup.environment = Some("game:Game".into());
    project.setup.agent_loop_config_path =
        Some(project.write("agents.yaml", "- {name: shop, _target_: game.Shop}"));
    let hosts = project.start();
    let shop = hosts.episode(Map::new());
    wait(shop.reset("shop", 7)).unwrap();
    wait(shop.step("a")).unwrap();
    let (steady, fickle) = (hosts.episode(Map::new()), hosts.episode(object(json!({"a": 1}))));
    for episode in [&steady, &fickle] {
        wait(episode.reset("environment", 7)).unwrap();
        wait(episode.step("a")).unwrap();
    }
    assert_eq!(run(&hosts, &[("on_loop", "os._exit(3)")]), [Err(Crash)]);
    assert_eq!(wait(steady.step("b")).unwrap().content, "7ab");
    assert_eq!(wait(steady.step("c")).unwrap().content, "7abc");
    assert_mentions(wait(fickle.step("b")).unwrap_err(), &["skipped", "went differently"]);
    assert_mentions(wait(shop.step("b")).unwrap_err(), &["skipped", "was lost"]);
    assert_eq!((project.read("bought").as_str(), shop.lost_calls()), ("a", 1));
}

#[test]
fn a_process_that_can_no_longer_start_fails_its_calls_with_the_reason() {
    let project = project(60.0);
    let hosts = project.start();
    project.write("broken", "");
    assert_eq!(run(&hosts, &[("on_loop", "os._exit(3)")]), [Err(Crash)]);
    let failure = wait(call(&hosts, "on_loop", json!({"code": "0"}))).unwrap_err();
    assert_mentions(failure, &["my_tools.py, line 7", "AssertionError", "could not be started"]);
}
