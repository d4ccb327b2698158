//! Plug-ins that share a process, and behave as if each had a Python to itself.

use std::process::Command;

use ferl_plugins::FileKind;

use super::faults::{project, run};
use super::*;

/// Run as a script, it prints what a game draws that has a Python to itself.
const GAMES: &str = r#"
import asyncio, random, threading
from random import randrange

def seed_all(seed):
    import numpy, torch
    random.seed(seed), numpy.random.seed(seed), torch.manual_seed(seed)

def draw():
    import numpy, torch
    legacy = numpy.random.mtrand._rand.rand()  # As SciPy draws.
    tensors = torch.rand(1).item(), torch.empty(1).normal_().item()
    return str([random.random(), randrange(10**9), numpy.random.rand(), legacy, *tensors])

everyone = threading.Barrier(4)

class Sync:
    def reset(self, seed, options):
        if not options:
            seed_all(seed)
        everyone.wait()
        return draw()

    def step(self, action):
        everyone.wait()
        drawn = []
        thread = threading.Thread(target=lambda: drawn.append(draw()))
        thread.start(), thread.join()
        return drawn[0], 0, False, False, {}

class Async:
    async def reset(self, seed, options):
        seed_all(seed)
        await asyncio.to_thread(everyone.wait)
        return draw()

    async def step(self, action):
        await asyncio.to_thread(everyone.wait)
        return await asyncio.to_thread(draw), 0, False, False, {}

if __name__ == "__main__":
    for seed in (7, 8):
        seed_all(seed)
        print(draw(), draw(), sep="\n")
"#;

#[test]
fn each_episode_draws_what_it_would_alone() {
    let mut project = Project::new();
    project.write("games.py", GAMES);
    let agents = "[{name: sync, _target_: games.Sync}, {name: async, _target_: games.Async}]";
    project.setup.agent_loop_config_path = Some(project.write("agents.yaml", agents));
    let alone = Command::new(project.path("python")).arg("games.py").output().unwrap().stdout;
    let alone = Vec::from_iter(str::from_utf8(&alone).unwrap().lines());

    let hosts = project.start();
    let play = async |(agent, seed, row)| {
        let episode = hosts.episode(object(row));
        [episode.reset(agent, seed).await.unwrap().content, episode.step("").await.unwrap().content]
            .map(text)
    };
    let games = [
        ("sync", 7, json!({})),
        ("sync", 7, json!({"ignores": "its seed"})),
        ("async", 7, json!({})),
        ("sync", 8, json!({})),
    ];
    let drawn = wait(join_all(games.map(play)));
    assert_eq!(drawn, [&alone[..2], &alone[..2], &alone[..2], &alone[2..]]);
}

#[test]
fn a_tool_draws_from_its_own_episodes_generator() {
    let project = Project::with_tools(
        "import random
@function_tool
def roll(seed: int = 0):
    '''Rolls.

    Args:
        seed: If not 0.
    '''
    return random.seed(seed) if seed else random.random()",
    );
    let hosts = project.start();
    let roll = |episode: &HostClient, seed: u32| {
        text(wait(episode.tool("roll", object(json!({"seed": seed})), &[])).unwrap().content)
    };
    let [one, same, other, meddler] = [1, 1, 2, 3].map(|s| hosts.episode(Map::new()).seeded(s));
    let first = roll(&one, 0);
    roll(&meddler, 5);
    assert_eq!(roll(&same, 0), first);
    assert_ne!(roll(&other, 0), first);
    assert_ne!(roll(&one, 0), first);
    // Python's first number after `random.seed(5)`.
    assert_eq!(roll(&meddler, 0), "0.6229016948897019");
}

#[test]
fn a_redirect_catches_only_its_own_calls_output() {
    let project = Project::with_tools(
        "import contextlib, io
everyone = threading.Barrier(3)
@function_tool
def echo(text: str):
    '''Prints.

    Args:
        text: What.
    '''
    with contextlib.redirect_stdout(io.StringIO()) as caught:
        sys.stdin, sys.stderr = io.StringIO(text), sys.stdout
        everyone.wait()
        print(input(), end='')
        sys.stderr.write('!')
        everyone.wait()
    return caught.getvalue()",
    );
    let hosts = project.start();
    let calls = ["a", "b", "c"].map(|text| call(&hosts, "echo", json!({"text": text})));
    assert_eq!(wait(join_all(calls)), ["a!", "b!", "c!"].map(|text| Ok(text.to_owned())));
}

#[test]
fn an_episodes_working_directory_is_its_own() {
    let project = Project::with_tools(
        "everyone = threading.Barrier(3)
SCHEMA = {'description': '', 'parameters': {'type': 'object', 'properties': {}}}
def go(folder):
    if folder:
        os.makedirs(folder), os.chdir(folder)

@function_tool(schema={'type': 'function', 'function': SCHEMA | {'name': 'in_thread'}})
def in_thread(folder):
    go(folder), everyone.wait()
    return os.getcwd()

@function_tool(schema={'type': 'function', 'function': SCHEMA | {'name': 'on_loop'}})
async def on_loop(folder):
    go(folder), await asyncio.to_thread(everyone.wait)
    return os.getcwd()",
    );
    let hosts = project.start();
    let episodes = [(); 3].map(|()| hosts.episode(Map::new()));
    let visit = |tool, folders: [&str; 3]| {
        let calls = (episodes.iter().zip(folders))
            .map(|(episode, folder)| episode.tool(tool, object(json!({"folder": folder})), &[]));
        Vec::from_iter(
            wait(join_all(calls)).into_iter().map(|r| PathBuf::from(text(r.unwrap().content))),
        )
    };
    let at = |names: [&str; 3]| names.map(|name| project.path(name));
    assert_eq!(visit("in_thread", ["a", "b", ""]), at(["a", "b", ""]));
    assert_eq!(visit("on_loop", ["c", "", ""]), at(["a/c", "b", ""]));
    assert_eq!(visit("in_thread", ["", "", ""]), at(["a/c", "b", ""]));
}

#[test]
fn a_forked_child_ends_where_it_leaves_the_tool() {
    let project = project(60.0);
    let hosts = project.start();
    let same = run(&hosts, &[("on_loop", "0")]).remove(0);
    for tool in ["on_loop", "in_thread"] {
        for (child, status) in [("0", 0), ("1 / 0", 1), ("sys.exit(3)", 3)] {
            let code = format!("expect(pid, {status}) if (pid := os.fork()) else {child}");
            assert_eq!(run(&hosts, &[(tool, &code)]).remove(0), same, "{tool}: {child}");
        }
        assert_eq!(run(&hosts, &[(tool, "with_multiprocessing()")]).remove(0), same, "{tool}");
    }
    let waits = "expect(pid, 0) if (pid := os.fork()) else asyncio.sleep(0)";
    assert_eq!(run(&hosts, &[("on_loop", waits)]).remove(0), same);
}

#[test]
fn a_timeout_ends_the_processes_of_its_call_and_the_run_ends_the_rest() {
    let project = project(2.0);
    let hosts = project.start();
    let pids = |name| Vec::from_iter(project.read(name).split_whitespace().map(str::to_owned));
    let same = run(&hosts, &[("in_thread", "leave('kept')")]).remove(0);
    let outcomes = run(
        &hosts,
        &[
            ("on_loop", "(leave('ended'), asyncio.sleep(600))[1]"),
            ("on_loop", "run_async('echo $$ >> ended; exec sleep 600')"),
            ("in_thread", "os.system('echo $$ >> ended; exec sleep 600')"),
            ("in_thread", "leave('ended'), subprocess.run(['sleep', '600'])"),
            ("on_loop", "asyncio.wrap_future(shared_pool.submit(time.sleep, 2.5))"),
        ],
    );
    assert_eq!(outcomes, vec![Err(FailureKind::Timeout); 5]);
    assert_eq!((pids("kept").len(), pids("ended").len()), (3, 8));
    pids("ended").iter().for_each(|pid| assert_ends(pid));
    assert!(pids("kept").iter().all(|pid| is_running(pid)));
    assert_eq!(run(&hosts, &[("in_thread", "shared_pool.submit(int).result()")]), [same]);
    drop(hosts);
    assert!(!pids("kept").iter().any(|pid| is_running(pid)));
}

#[test]
fn an_episode_that_runs_out_of_time_takes_its_processes_with_it() {
    let mut project = Project::new();
    let source = "import subprocess\ndef solve(row, base_url):\n    \
                  subprocess.run('echo -n $$ > pid; exec sleep 600', shell=True)\n    return 1";
    project.write("agent.py", source);
    project.setup.function = Some("agent:solve".into());
    project.limits.episode_timeout_s = 1.0;
    let hosts = project.start();
    let outcome = wait(hosts.episode(Map::new()).run_function("function", ""));
    assert_eq!(outcome.unwrap_err().kind, FailureKind::Timeout);
    assert_ends(&project.read("pid"));
}

#[test]
fn a_later_process_loads_the_files_of_the_first() {
    let mut project = Project::new();
    let tool = "import os
from verl.tools.base_tool import BaseTool
class Version(BaseTool):
    async def execute(self, instance_id, parameters, **rest):
        if parameters:
            os._exit(1)
        from . import late
        return f'tool 1, {late.TEXT}, {self.config[\"text\"]}', 0, {}";
    let entry = "tools: [{class_name: my.tool.Version, config: {text: config 1}, \
                 tool_schema: {type: function, function: {name: version, description: Tells.}}}]";
    project.write("my/tool.py", tool);
    project.write("my/late.py", "TEXT = 'helper 1'");
    project.write("my/unused.py", "");
    project.write("tools.yaml", entry);
    project.setup.tool_config_path = Some("tools.yaml".into());
    let launcher = project.launcher();
    let hosts = AgentHosts::start(&launcher, project.setup.clone(), project.limits).unwrap();
    let kinds =
        Vec::from_iter(launcher.plugin_files().snapshot().into_iter().map(|(p, s)| (p, s.kind)));
    let (code, config) = (FileKind::Code, FileKind::Config);
    let expected = [("my/late.py", code), ("my/tool.py", code), ("tools.yaml", config)];
    assert_eq!(kinds, expected.map(|(path, kind)| (PathBuf::from(path), kind)));

    project.write("my/tool.py", &tool.replace("tool 1", "tool 2"));
    project.write("tools.yaml", &entry.replace("config 1", "config 2"));
    fs::remove_file(project.path("my/late.py")).unwrap();
    wait(call(&hosts, "version", json!({"die": true}))).unwrap_err();
    assert_eq!(wait(call(&hosts, "version", json!({}))).unwrap(), "tool 1, helper 1, config 1");
}

#[test]
fn no_secret_of_a_tool_file_is_in_an_error() {
    let mut project = Project::new();
    project.setup.tool_config_path = Some("tools.yaml".into());
    project.write("mine.py", "def Tool(config, tool_schema): raise ValueError(config['key'])");
    for entry in [
        "{class_name: mine.Tool, config: {key: '${oc.env:PATH}'}}",
        "{mcp: {env: {KEY: canary-1234: }}}",
        "{mcp: {env: {KEY: \u{201c}canary-1234\u{201d}}}}",
    ] {
        project.write("tools.yaml", &format!("tools: [{entry}]"));
        let refusal = project.refusal().to_string();
        let path = std::env::var("PATH").unwrap();
        assert!(!refusal.contains("canary") && !refusal.contains(&path), "{refusal}");
    }
}
