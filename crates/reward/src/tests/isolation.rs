//! A reward function behaves as in plain Python, whatever happens to its files and its streams.

use std::process::{Command, Stdio};
use std::{env, io, thread};

use FailureKind::*;

use super::faults::{assert_all_end, recorded_pids};
use super::*;

/// As [`Plugin::evaluating`], but the function is async, and awaits what it is given.
fn evaluating_async(preamble: &str) -> Plugin {
    let mut plugin = Plugin::new(&format!(
        "import inspect\n{preamble}
async def compute_score(solution_str, **rest):
    result = eval(solution_str)
    return await result if inspect.isawaitable(result) else result"
    ));
    plugin.settings.reward.num_workers = Some(1);
    plugin
}

#[test]
fn every_process_runs_the_files_as_they_were_at_the_start() {
    let source = "import importlib.util, multiprocessing, os
import early
spec = importlib.util.spec_from_file_location('by_path', os.path.dirname(__file__) + '/by_path.py')
spec.loader.exec_module(by_path := importlib.util.module_from_spec(spec))
def total():
    import late
    return 1000 + early.N + by_path.N + late.N
def in_new_python():
    with multiprocessing.get_context('spawn').Pool(1) as pool:
        return pool.apply(total)";
    let plugin = Plugin::evaluating(source);
    let helpers = [
        ("early.py", "N = 100"),
        ("by_path.py", "N = 10"),
        ("late.py", "from later import N"),
        ("later.py", "N = 1"),
    ];
    for (name, text) in helpers {
        plugin.write(name, text);
    }
    let launcher = launcher(&test_file("python"), &plugin.settings).unwrap();
    let mut scorer = Scorer::start(&plugin.settings, &launcher, None).unwrap();
    let kept = launcher.plugin_files().snapshot();
    assert_eq!(kept.len(), 5, "{:?}", kept.keys());
    assert_eq!(kept[&plugin.folder.path().join("later.py")].bytes, b"N = 1");

    for (name, _) in helpers {
        plugin.write(name, "N = 0");
    }
    plugin.write("my_reward.py", "half edited (");
    let texts = ["total()", "os._exit(1)", "os._exit(1)", "total()", "in_new_python()", "1 / 0"];
    let outcomes = score_texts(&mut scorer, &texts);
    let old = Ok(1111.0);
    assert_eq!(values(&outcomes), [old, Err(Crash), Err(Crash), old, old, Err(Exception)]);
    assert_mentions(outcomes[5].as_ref().unwrap_err(), &["eval(solution_str)"]);

    fs::remove_file(plugin.folder.path().join("my_reward.py")).unwrap();
    let outcomes = score_texts(&mut scorer, &["os._exit(1)", "os._exit(1)", "total()"]);
    assert_eq!(values(&outcomes)[2], old);
}

#[test]
fn a_module_that_the_function_writes_is_read_each_time() {
    let mut plugin = Plugin::evaluating(
        "import importlib, os, sys
sys.dont_write_bytecode = True
def grade(name, number):
    with open(f'{os.path.dirname(__file__)}/{name}.py', 'w') as file:
        file.write(f'N = {number}')
    importlib.invalidate_caches()
    import left_over
    return importlib.reload(importlib.import_module(name)).N",
    );
    plugin.write("left_over.py", "N = 0");
    plugin.settings.reward.num_workers = Some(1);
    let texts = ["grade('left_over', 1)", "grade('new', 2)", "grade('new', 3)"];
    assert_eq!(values(&score_texts(&mut plugin.start(), &texts)), [Ok(1.0), Ok(2.0), Ok(3.0)]);
}

#[test]
fn a_forked_child_ends_as_in_plain_python() {
    let preamble = "import atexit, os, sys
log = open(__file__ + '.log', 'a')
def status(child):
    if pid := os.fork():
        return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    return eval(child)";
    for plugin in [Plugin::evaluating(preamble), evaluating_async(preamble)] {
        let children =
            ["1 / 0", "7", "sys.exit(3)", "sys.exit(str)", "atexit.register(log.write, 'done')"];
        let texts = children.map(|child| format!("status({child:?})"));
        let outcomes = score_texts(&mut plugin.start(), &texts.each_ref().map(String::as_str));
        assert_eq!(values(&outcomes), [1.0, 0.0, 3.0, 1.0, 0.0].map(Ok));
        let log = fs::read_to_string(plugin.folder.path().join("my_reward.py.log"));
        assert_eq!(log.unwrap(), "done");
    }
}

#[test]
fn a_grader_works_as_in_plain_python() {
    let plugin = Plugin::evaluating(
        "import multiprocessing, os, pickle, shutil, socket, sys
HERE = os.path.dirname(__file__)
def sandboxed(problem):
    shutil.copy2(f'{HERE}/{problem}.txt', f'{HERE}/checks.py')
    if os.fork() == 0:
        socket.socket = os.getcwd = None
        os.environ.clear()
        sys.dont_write_bytecode = True
        sys.path.append('lib')
        import colorsys, checks
        os._exit(checks.N)
    return os.waitstatus_to_exitcode(os.wait()[1])
def copied(problem):
    shutil.copy2(f'{HERE}/{problem}.txt', f'{HERE}/copy_of.py')
    sys.dont_write_bytecode = True
    sys.modules.pop('copy_of', None)
    return __import__('copy' + '_of').N",
    );
    let folder = plugin.settings.reward.custom_reward_function.path.clone().unwrap();
    for (name, text) in [("a.txt", "N = 7"), ("b.txt", "N = 42")] {
        std::fs::write(folder.with_file_name(name), text).unwrap();
    }
    let mut scorer = plugin.start();
    for (code, expected) in [
        ("sandboxed('a')", 7.0),
        ("copied('a')", 7.0),
        ("copied('b')", 42.0),
        ("pickle.loads(pickle.dumps(os.system))('true')", 0.0),
    ] {
        assert_eq!(values(&score_texts(&mut scorer, &[code])), [Ok(expected)], "{code}");
    }
}

#[test]
fn one_calls_seed_does_not_reach_another() {
    let plugin = evaluating_async(
        "import asyncio, random
async def draw(seed):
    random.seed(seed)
    await asyncio.sleep(0.05)
    return random.random()",
    );
    let mut scorer = plugin.start();
    // Python's first number after `random.seed(5)`.
    assert_eq!(values(&score_texts(&mut scorer, &["draw(5)"; 3])), [Ok(0.6229016948897019); 3]);
    let mut after_seeding = || {
        score_texts(&mut scorer, &["draw(5)"]);
        values(&score_texts(&mut scorer, &["random.random()"]))
    };
    assert_ne!(after_seeding(), after_seeding());
}

#[test]
fn a_timeout_ends_processes_that_have_left_the_group() {
    let preamble = "import asyncio, subprocess, time
def leave():
    script = f'sleep 600 & echo $! >> {__file__}.pids'
    subprocess.run(script, shell=True, start_new_session=True, env={})";
    let cases = [
        (Plugin::evaluating(preamble), "leave() or time.sleep(600)"),
        (evaluating_async(preamble), "leave() or asyncio.sleep(600)"),
    ];
    for (mut plugin, text) in cases {
        plugin.settings.reward.timeout_s = 1.0;
        let mut scorer = plugin.start();
        assert_eq!(values(&score_texts(&mut scorer, &[text])), [Err(Timeout)]);
        assert_eq!(recorded_pids(&plugin).len(), 1);
        assert_all_end(&recorded_pids(&plugin));
    }
}

#[test]
fn a_dead_stream_and_a_hangup_end_nothing() {
    const IS_DRIVER: &str = "FERL_TEST_DEAD_STREAM";
    if env::var_os(IS_DRIVER).is_none() {
        // The driver is a second run of this test, whose standard error has no reader.
        let (_, dead) = io::pipe().unwrap();
        let driver = Command::new(env::current_exe().unwrap())
            .args(["--exact", thread::current().name().unwrap()])
            .env(IS_DRIVER, "1")
            .stdout(Stdio::piped())
            .stderr(dead)
            .output()
            .unwrap();
        return assert!(driver.status.success(), "{}", String::from_utf8_lossy(&driver.stdout));
    }
    let plugin = Plugin::evaluating("import os, signal, sys\nprint('loading')");
    let texts = [
        "print('x' * 200_000) or print('y', file=sys.stderr) or 0",
        "os.system('echo from a child')",
        "os.kill(os.getpid(), signal.SIGHUP) or os.kill(os.getppid(), signal.SIGHUP) or 0",
        "os.system('kill -HUP $$') - signal.SIGHUP",
    ];
    assert_eq!(values(&score_texts(&mut plugin.start(), &texts)), [Ok(0.0); 4]);
}
