//! Tests with real Python processes and real MCP servers.

mod agents;
mod faults;
mod images;
mod isolation;
mod loading;
mod mcp;
mod tools;

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::thread;
use std::time::{Duration, Instant};

use ferl_base::Result;
use ferl_config::Settings;
use ferl_plugins::{Failure, FailureKind, Launcher};
use futures_util::future::join_all;
use serde_json::{Map, Value, json};
use tempfile::TempDir;

use super::protocol::StepResult;
use super::*;
use crate::formats::host_functions;

/// Far more than anything here takes. It only turns a hang into a failure.
const PATIENCE: Duration = Duration::from_secs(180);

/// A user's working directory.
struct Project {
    folder: TempDir,
    setup: AgentSetup,
    limits: HostLimits,
}

impl Project {
    fn new() -> Self {
        let patience_s = PATIENCE.as_secs_f64() / 2.0;
        let project = Self {
            folder: tempfile::tempdir().unwrap(),
            setup: AgentSetup { settings: json!(Settings::default()), ..AgentSetup::default() },
            limits: HostLimits {
                processes: 1,
                call_timeout_s: patience_s,
                episode_timeout_s: patience_s,
            },
        };
        // The Python on PATH, in this folder, with this checkout's `ferl`, which need not be built.
        let checkout = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../python");
        let script = format!(
            "#!/bin/sh\ncd \"$(dirname \"$0\")\"\nPYTHONPATH='{}' exec python3 \"$@\"\n",
            checkout.display()
        );
        // Copied by another process: a file cannot be run while a fork of ours has it open to write.
        let (draft, python) = (project.write("python.txt", &script), project.path("python"));
        assert!(
            std::process::Command::new("cp").args([&draft, &python]).status().unwrap().success()
        );
        fs::set_permissions(python, fs::Permissions::from_mode(0o755)).unwrap();
        project
    }

    /// With function tools, and the usual imports.
    fn with_tools(source: &str) -> Self {
        let mut project = Self::new();
        let imports = "import asyncio, os, sys, threading, time\n\
                       from verl.tools.function_tool import function_tool";
        project.setup.function_tool_path =
            Some(project.write("my_tools.py", &format!("{imports}\n{source}")));
        project
    }

    fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    fn write(&self, name: &str, text: &str) -> PathBuf {
        let path = self.path(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(&path, text).unwrap();
        path
    }

    fn read(&self, name: &str) -> String {
        fs::read_to_string(self.path(name)).unwrap_or_default()
    }

    fn launcher(&self) -> Launcher {
        let scorers = host_functions(&Settings::default().reward).unwrap();
        Launcher::new(&self.path("python"), scorers, Default::default())
    }

    fn try_start(&self) -> Result<Arc<AgentHosts>> {
        AgentHosts::start(&self.launcher(), self.setup.clone(), self.limits)
    }

    fn start(&self) -> Arc<AgentHosts> {
        self.try_start().unwrap_or_else(|error| panic!("{error}"))
    }

    fn refusal(&self) -> ferl_base::Error {
        self.try_start().err().expect("a refusal")
    }
}

fn wait<T>(future: impl Future<Output = T>) -> T {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_time().build().unwrap();
    runtime.block_on(async { tokio::time::timeout(PATIENCE, future).await }).expect("no hang")
}

fn eventually(what: &str, condition: impl Fn() -> bool) {
    let start = Instant::now();
    while !condition() {
        assert!(start.elapsed() < PATIENCE, "never true: {what}");
        thread::sleep(Duration::from_millis(10));
    }
}

fn is_running(pid: &str) -> bool {
    // In a container nobody may be there to reap an orphan, which then stays a zombie.
    let status = fs::read_to_string(format!("/proc/{}/stat", pid.parse::<u32>().unwrap()));
    status.is_ok_and(|stat| !stat.contains(") Z"))
}

fn assert_ends(pid: &str) {
    eventually("the process has ended", || !is_running(pid));
}

fn object(value: Value) -> Map<String, Value> {
    serde_json::from_value(value).unwrap()
}

/// One call in an episode of its own.
async fn call(hosts: &Arc<AgentHosts>, name: &str, arguments: Value) -> Result<String, Failure> {
    Ok(text(hosts.episode(Map::new()).tool(name, object(arguments), &[]).await?.content))
}

fn text(content: Value) -> String {
    serde_json::from_value(content).unwrap()
}

/// What the model is told.
fn last_line(failure: &Failure) -> &str {
    failure.detail.lines().last().unwrap()
}

#[track_caller]
fn assert_mentions(text: impl ToString, parts: &[&str]) {
    let text = text.to_string();
    for part in parts {
        assert!(text.contains(part), "{part:?} is not in: {text}");
    }
}

fn tool_names(hosts: &Arc<AgentHosts>) -> Vec<Value> {
    hosts.catalogue().tools.iter().map(|schema| schema["function"]["name"].clone()).collect()
}
