//! A Python process on this machine.
//!
//! The process that is started here forks the host, and stays as its subreaper: `ferl._host.reaper`.

use std::io::{self, BufRead, BufReader, Write};
use std::mem::MaybeUninit;
use std::net::Shutdown;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::path::Path;
use std::process::{Child, Command, ExitStatus, Stdio};
use std::ptr;
use std::sync::mpsc;
use std::thread::JoinHandle;

use ferl_base::{IoContext, Result, python_module};

use super::{Ended, Process, ReceiveLine, WORKERS_KEY};
use crate::util::spawn;

const STARTING: &str = "start a Python process";

pub fn launch(python: &Path, module: &str, server_socket: &str) -> Result<Process> {
    let _hangups = HangupsBlocked::new();
    let mut group = ProcessGroup::new()?;
    let (ours, theirs) = UnixStream::pair().at(python, STARTING)?;
    let duplicate = || ours.try_clone().at(python, STARTING);
    let (input, output) = (Input(duplicate()?), duplicate()?);
    group.socket = Some(duplicate()?);
    // Messages have a socket to themselves, so that nothing printed can be mistaken for one.
    let mut host = python_module(python, module)
        .env("FERL_BUILTINS_SOCKET", server_socket)
        .stdin(OwnedFd::from(theirs))
        .stdout(io::stderr())
        .process_group(group.id())
        .spawn()
        .at(python, STARTING)?;

    let (ended, status) = mpsc::channel();
    group.waiter = Some(spawn("host-waiter", WORKERS_KEY, move || {
        let _ = ended.send(host.wait());
        // A host whose reaper was killed still holds its end of the socket open.
        let _ = ours.shutdown(Shutdown::Both);
    })?);
    let send = Box::new(move |line: &str| input.write_line(line));
    Ok(Process { send, receive: receiver(output, status), guard: Box::new(group) })
}

/// The lines of `output`, and after the last of them the exit status.
fn receiver(output: UnixStream, status: mpsc::Receiver<io::Result<ExitStatus>>) -> ReceiveLine {
    let mut lines = BufReader::new(output).lines();
    Box::new(move || {
        lines.next().and_then(io::Result::ok).ok_or_else(|| {
            // The status is gone if the embedding program ignores SIGCHLD.
            Ended(status.recv().ok().and_then(io::Result::ok).map_or("ended".into(), describe))
        })
    })
}

/// Blocks SIGHUP in this thread, and so in a new process until that has set its handler.
struct HangupsBlocked(libc::sigset_t);

impl HangupsBlocked {
    fn new() -> Self {
        let (mut hangup, mut before) = (MaybeUninit::zeroed(), MaybeUninit::zeroed());
        // SAFETY: both pointers are to sets of signals, for which all zeros is a valid value.
        unsafe {
            libc::sigaddset(hangup.as_mut_ptr(), libc::SIGHUP);
            libc::pthread_sigmask(libc::SIG_BLOCK, hangup.as_ptr(), before.as_mut_ptr());
            Self(before.assume_init())
        }
    }
}

impl Drop for HangupsBlocked {
    fn drop(&mut self) {
        // SAFETY: the set is valid, and the old mask is not asked for.
        unsafe { libc::pthread_sigmask(libc::SIG_SETMASK, &self.0, ptr::null_mut()) };
    }
}

/// Dropping it ends the host's input.
struct Input(UnixStream);

impl Input {
    fn write_line(&self, line: &str) -> io::Result<()> {
        (&self.0).write_all(format!("{line}\n").as_bytes())
    }
}

impl Drop for Input {
    fn drop(&mut self) {
        let _ = self.0.shutdown(Shutdown::Write);
    }
}

fn describe(status: ExitStatus) -> String {
    match (status.code(), status.signal()) {
        (Some(code), _) => format!("exited with status {code}"),
        (_, Some(libc::SIGKILL)) => "was killed (SIGKILL), perhaps for lack of memory".into(),
        _ => format!("ended on {status}"),
    }
}

/// A process group for a host and all that it starts, out of the reach of Ctrl-C.
///
/// Its leader is a shell that waits on a pipe from this process, then kills the group. So the group
/// ends even if this process is killed while the host is deep in C code. The reaper, which is not in
/// the group, then kills the processes that have left it.
struct ProcessGroup {
    leader: Child,
    /// Our end of the host's socket.
    socket: Option<UnixStream>,
    /// The thread that waits for the reaper to exit.
    waiter: Option<JoinHandle<()>>,
}

impl ProcessGroup {
    fn new() -> Result<Self> {
        let shell = Path::new("/bin/sh");
        let leader = Command::new(shell)
            .args(["-c", "trap '' HUP INT TERM; read -r _; kill -s KILL 0"])
            .stdin(Stdio::piped())
            .stdout(Stdio::null())
            .stderr(Stdio::null())
            .process_group(0)
            .spawn()
            .at(shell, STARTING)?;
        Ok(Self { leader, socket: None, waiter: None })
    }

    fn id(&self) -> libc::pid_t {
        self.leader.id() as libc::pid_t
    }
}

impl Drop for ProcessGroup {
    fn drop(&mut self) {
        // SAFETY: `killpg` touches no memory. The leader is our child and has not been waited for,
        // so its id cannot have passed to another group.
        unsafe { libc::killpg(self.id(), libc::SIGKILL) };
        let _ = self.leader.wait();
        // This has the reaper kill a host that has itself left the group.
        if let Some(socket) = &self.socket {
            let _ = socket.shutdown(Shutdown::Both);
        }
        if let Some(waiter) = self.waiter.take() {
            let _ = waiter.join();
        }
    }
}
