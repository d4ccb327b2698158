//! Why a worker was lost, and the remedy, as the user and `faults.jsonl` are told.

use std::time::Duration;

use ferl_base::{Bytes, Problem};
use ferl_config::scrub;
use serde_json::{Value, json};

use super::process::Exit;
use super::worker_info::WorkerInfo;
use crate::transport::heartbeat::Memory;

#[derive(Debug, Clone)]
pub struct Fault {
    /// `None` if Ray itself was lost.
    pub worker: Option<WorkerInfo>,
    pub cause: Cause,
    /// The worker's memory at its last heartbeat.
    pub(crate) memory: Option<Memory>,
    /// The last lines that the worker printed.
    pub(crate) output: String,
}

#[derive(Debug, Clone, PartialEq)]
pub enum Cause {
    Signal(i32),
    Exited(i32),
    OutOfMemory {
        killer: &'static str,
    },
    /// The worker's actor died, with Ray's report of it.
    ActorDied(String),
    /// The worker's connection closed, and Ray reports nothing.
    Vanished,
    /// No heartbeat for this long, with the process's state if the worker's actor answered.
    Silent(Duration, Option<String>),
    /// Heartbeats, but no progress for this long.
    Stalled {
        limit: Duration,
        in_collective: bool,
    },
    /// Every worker is alive, and yet a collective failed.
    Collective(String),
    /// One of the worker's messages could not be decoded.
    Garbled(String),
    RayLost(String),
}

const CRASHES: [i32; 5] = [libc::SIGSEGV, libc::SIGBUS, libc::SIGABRT, libc::SIGILL, libc::SIGFPE];

impl Cause {
    /// The cause of an exit, and what the process printed last if that may explain it.
    pub(crate) fn of(exit: Exit) -> (Self, String) {
        let cause = match exit {
            Exit::Process { code: code @ 0.., output, .. } => {
                return (Self::Exited(code), output);
            }
            Exit::Process { code, output, .. } if CRASHES.contains(&-code) => {
                return (Self::Signal(-code), output);
            }
            Exit::Process { code, kernel_killed_for_memory: true, .. }
                if -code == libc::SIGKILL =>
            {
                Self::OutOfMemory { killer: "the kernel" }
            }
            Exit::Process { code, .. } => Self::Signal(-code),
            Exit::Evicted {} => Self::OutOfMemory { killer: "Ray" },
            Exit::Actor { report } => Self::ActorDied(summarise(&report)),
        };
        (cause, String::new())
    }

    /// Whether the work itself may be the cause, so that a restart would fail in the same way.
    pub fn may_repeat(&self) -> bool {
        match self {
            Self::Signal(signal) => CRASHES.contains(signal),
            Self::Exited(_) | Self::OutOfMemory { .. } | Self::Stalled { .. } => true,
            Self::Collective(_) | Self::Garbled(_) => true,
            _ => false,
        }
    }

    /// Completes "the worker ...".
    fn describe(&self) -> String {
        match self {
            Self::Signal(signal) if CRASHES.contains(signal) => {
                format!("crashed with {}", signal_name(*signal))
            }
            Self::Signal(signal) => format!("was killed by {}", signal_name(*signal)),
            Self::Exited(code) => format!("exited with status {code}"),
            Self::OutOfMemory { killer } => format!("was killed by {killer}, out of memory"),
            Self::ActorDied(report) => format!("lost its Ray actor ({report})"),
            Self::Vanished => "closed its connection, and its Ray actor does not answer".into(),
            Self::Silent(limit, state) => {
                let finding = match state.as_deref() {
                    Some("stopped" | "tracing-stop") => {
                        "its process is stopped, by SIGSTOP or a debugger".into()
                    }
                    Some(state) => format!("its host answers, and its process is {state}"),
                    None => "its host does not answer either, so that or the link is down".into(),
                };
                format!("sent no heartbeat for {} s: {finding}", limit.as_secs_f64())
            }
            Self::Stalled { limit, in_collective } => {
                let place = if *in_collective { "in a collective" } else { "on its own" };
                format!("hung {place}, with no progress for {} s", limit.as_secs_f64())
            }
            Self::Collective(text) => {
                format!("could not exchange tensors, though every worker is alive ({text})")
            }
            Self::Garbled(text) => format!("sent an unreadable message ({text})"),
            Self::RayLost(text) => format!("was lost ({text})"),
        }
    }

    fn remedy(&self) -> &'static str {
        match self {
            Self::Signal(signal) if !CRASHES.contains(signal) => {
                "find out what sent the signal: a person, a scheduler, or a limit of the host"
            }
            Self::Signal(_) | Self::Exited(_) => {
                "see its output, and check the host's installation and hardware; if they are sound, please report this with the command that you ran"
            }
            Self::OutOfMemory { .. } => {
                "put fewer workers on each node or add nodes, lower the tokens in a micro-batch (actor.ppo_max_token_len_per_gpu, or data.max_token_len_per_gpu in sft), or stop what else uses the host's memory"
            }
            Self::Garbled(_) => "install the same build of ferl on every node",
            Self::ActorDied(_) | Self::Vanished | Self::RayLost(_) => {
                "check the nodes with `ray status`, and read Ray's logs on that host"
            }
            Self::Silent(_, Some(_)) => {
                "find out what holds the process; to allow longer pauses, raise trainer.deadlines.heartbeat_s"
            }
            Self::Silent(_, None) => {
                "check the host and its network; to allow longer outages, raise trainer.deadlines.heartbeat_s"
            }
            Self::Stalled { in_collective: false, .. } => {
                "check the host's GPU and disks; if the work is only slow, raise trainer.deadlines.stall_s"
            }
            Self::Stalled { .. } | Self::Collective(_) => {
                "check the network between the workers; GLOO_SOCKET_IFNAME and NCCL_SOCKET_IFNAME choose its interface"
            }
        }
    }
}

impl Fault {
    /// `when` is as in "while sampling in step 3".
    pub fn problem(&self, when: &str) -> Problem {
        let mut cause = format!("{when}, it {}", self.cause.describe());
        if let Some(Memory { resident, peak, free_on_host, on_gpu }) = self.memory {
            let on_gpu =
                on_gpu.map_or(String::new(), |used| format!(", {} on its GPU", Bytes(used)));
            cause += &format!(
                ". Last known memory: {} (peak {}){on_gpu}, with {} free on the host",
                Bytes(resident),
                Bytes(peak),
                Bytes(free_on_host),
            );
        }
        if !self.output.trim().is_empty() {
            cause += &format!(". Its last output:\n{}", self.output.trim_end());
        }
        let subject = self.worker.as_ref().map_or("Ray".into(), WorkerInfo::to_string);
        Problem::new(subject, cause, self.cause.remedy())
    }

    pub fn record(&self) -> Value {
        let mut record = self.worker.as_ref().map_or(json!({}), WorkerInfo::record);
        record["cause"] = json!(scrub(&self.cause.describe()));
        record["memory"] = json!(self.memory);
        record["output"] = json!(scrub(&self.output));
        record["remedy"] = json!(self.cause.remedy());
        record
    }
}

fn signal_name(signal: i32) -> String {
    let name = match signal {
        libc::SIGHUP => "SIGHUP",
        libc::SIGINT => "SIGINT",
        libc::SIGQUIT => "SIGQUIT",
        libc::SIGILL => "SIGILL",
        libc::SIGABRT => "SIGABRT",
        libc::SIGBUS => "SIGBUS",
        libc::SIGFPE => "SIGFPE",
        libc::SIGKILL => "SIGKILL",
        libc::SIGSEGV => "SIGSEGV",
        libc::SIGTERM => "SIGTERM",
        libc::SIGXCPU => "SIGXCPU",
        _ => return format!("signal {signal}"),
    };
    name.into()
}

/// Ray's report without the lines that only identify the actor, and without its list of guesses.
fn summarise(report: &str) -> String {
    let lines = report.lines().skip(1).filter(|line| !line.starts_with(char::is_whitespace));
    let text = Vec::from_iter(lines).join(" ");
    let text = if text.is_empty() { report } else { &text };
    let guesses = ["There are some potential root causes", "Some common causes"];
    let end = guesses.iter().filter_map(|start| text.find(start)).min().unwrap_or(text.len());
    text[..end].trim().trim_end_matches('.').chars().take(400).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn ended(code: i32, kernel_killed_for_memory: bool) -> (String, bool, bool) {
        let output = "its last words".into();
        let (cause, output) = Cause::of(Exit::Process { code, kernel_killed_for_memory, output });
        (cause.describe(), cause.may_repeat(), !output.is_empty())
    }

    #[test]
    fn an_exit_is_told_from_a_crash_a_kill_and_a_lack_of_memory() {
        assert_eq!(ended(3, false), ("exited with status 3".into(), true, true));
        assert_eq!(ended(-11, true), ("crashed with SIGSEGV".into(), true, true));
        assert_eq!(ended(-9, false), ("was killed by SIGKILL".into(), false, false));
        assert_eq!(ended(-15, true), ("was killed by SIGTERM".into(), false, false));
        assert_eq!(
            ended(-9, true),
            ("was killed by the kernel, out of memory".into(), true, false)
        );
    }
}
