//! Reward and tool processes on other nodes. A worker starts each one, and passes its lines on.
//!
//! Closing the connection kills the process.

use std::io::{self, BufReader};
use std::net::{Shutdown, SocketAddr, TcpStream};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, PoisonError, mpsc};

use ferl_base::Result;
use ferl_config::RewardSettings;
use ferl_plugins::{Ended, Launcher, Nodes, PluginFiles, Process};
use serde::{Deserialize, Serialize};

use super::wire::{self, Handshake};
use crate::spawn_thread;

#[derive(Serialize, Deserialize)]
enum ToProcess {
    Line(String),
    EndOfInput,
    /// The answer to the last [`ToDriver::Question`].
    Answer(String),
}

#[derive(Serialize, Deserialize)]
enum ToDriver {
    Line(String),
    /// A query of the driver's [`PluginFiles`], so that every node runs one version of a plug-in.
    Question(String),
    Ended(String),
}

/// The driver's side of the relays, which starts plug-in hosts on the nodes in turn.
pub struct Relays {
    /// One worker on each node but the driver's.
    workers: Vec<SocketAddr>,
    token: String,
    reward: RewardSettings,
    turn: AtomicUsize,
}

impl Relays {
    pub fn new(workers: Vec<SocketAddr>, token: &str, reward: &RewardSettings) -> Self {
        Self { workers, token: token.into(), reward: reward.clone(), turn: AtomicUsize::new(0) }
    }

    fn open(&self, worker: SocketAddr, module: &str, files: PluginFiles) -> io::Result<Process> {
        let reward = Box::new(self.reward.clone());
        let handshake = Handshake::Process { module: module.into(), reward };
        let stream = wire::connect(worker, &self.token, &handshake)?;
        let mut output = BufReader::new(stream.try_clone()?);
        let writer = Writer::new(stream.try_clone()?);
        let input = Input(writer.clone());
        let receive = move || loop {
            let lost = |_| ToDriver::Ended("was lost with its worker".into());
            match wire::read(&mut output).unwrap_or_else(lost) {
                ToDriver::Line(line) => return Ok(line),
                ToDriver::Question(question) => {
                    // If the connection has failed, the next read says so.
                    let _ = writer.send(&ToProcess::Answer(files.answer(&question)));
                }
                ToDriver::Ended(how) => return Err(Ended(format!("{how}, on {}", worker.ip()))),
            }
        };
        Ok(Process {
            send: Box::new(move |line: &str| input.send(line)),
            receive: Box::new(receive),
            guard: Box::new(CloseOnDrop(stream)),
        })
    }
}

impl Nodes for Relays {
    /// The driver's turn is the last, since it already has the process that proved the imports. It
    /// also stands in for a worker that cannot be reached, whose loss the monitor reports.
    fn launch(&self, module: &str, files: &PluginFiles) -> Option<Process> {
        let turn = self.turn.fetch_add(1, Ordering::Relaxed) % (self.workers.len() + 1);
        self.open(*self.workers.get(turn)?, module, files.clone()).ok()
    }
}

/// Lets several threads write whole messages.
struct Writer {
    stream: TcpStream,
    turn: Mutex<()>,
}

impl Writer {
    fn new(stream: TcpStream) -> Arc<Self> {
        Arc::new(Self { stream, turn: Mutex::default() })
    }

    fn send(&self, message: &impl Serialize) -> io::Result<()> {
        let _turn = self.turn.lock().unwrap_or_else(PoisonError::into_inner);
        wire::write(&self.stream, message)
    }
}

struct Input(Arc<Writer>);

impl Input {
    fn send(&self, line: &str) -> io::Result<()> {
        self.0.send(&ToProcess::Line(line.into()))
    }
}

impl Drop for Input {
    fn drop(&mut self) {
        // A process that has stopped reading must not hold up the thread that gives it up.
        let _ = self.0.stream.set_write_timeout(Some(std::time::Duration::from_secs(1)));
        let _ = self.0.send(&ToProcess::EndOfInput);
    }
}

struct CloseOnDrop(TcpStream);

impl Drop for CloseOnDrop {
    fn drop(&mut self) {
        let _ = self.0.shutdown(Shutdown::Both);
    }
}

/// The worker's side of a relay. It returns when the driver closes the connection.
pub fn relay(stream: TcpStream, launcher: Result<Launcher>, module: &str) -> Result<()> {
    let writer = Writer::new(stream);
    let (answers, answered) = mpsc::channel::<String>();
    let (asker, answered) = (writer.clone(), Mutex::new(answered));
    let ask_driver = move |question: &str| {
        // One question at a time, so that each gets its own answer.
        let answered = answered.lock().unwrap_or_else(PoisonError::into_inner);
        let sent = asker.send(&ToDriver::Question(question.into()));
        sent.ok().and_then(|()| answered.recv().ok()).unwrap_or_default()
    };
    let process = launcher.and_then(|launcher| {
        launcher.plugin_files().defer_to(ask_driver);
        Ok((launcher.launch(module)?, launcher))
    });
    let (Process { mut send, mut receive, guard: _guard }, _launcher) = match process {
        Ok(process) => process,
        Err(error) => {
            let how = format!("could not start ({})", error.problems()[0].cause);
            let _ = writer.send(&ToDriver::Ended(how));
            return Err(error);
        }
    };
    let output = writer.clone();
    spawn_thread("relay-replies", move || {
        loop {
            let reply = receive().map_or_else(|Ended(how)| ToDriver::Ended(how), ToDriver::Line);
            if output.send(&reply).is_err() || matches!(reply, ToDriver::Ended(_)) {
                return;
            }
        }
    })?;
    // A stuck process blocks that thread, while this one still notices the connection close.
    let (lines, queue) = mpsc::channel::<Option<String>>();
    spawn_thread("relay-requests", move || {
        let _ = queue.iter().map_while(|line| line).try_for_each(|line| send(&line));
    })?;
    let mut input = BufReader::new(&writer.stream);
    while let Ok(message) = wire::read(&mut input) {
        match message {
            ToProcess::Line(line) => drop(lines.send(Some(line))),
            ToProcess::EndOfInput => drop(lines.send(None)),
            ToProcess::Answer(answer) => drop(answers.send(answer)),
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use std::net::TcpListener;
    use std::path::Path;
    use std::{env, fs, process, thread};

    use serde_json::{Value, json};

    use super::*;

    fn launcher() -> Launcher {
        let python = Path::new(env!("CARGO_MANIFEST_DIR")).join("../reward/tests/python");
        Launcher::new(&python, Arc::new(|_, _| unreachable!()), PluginFiles::default())
    }

    /// Starts a reward host for `file`, and returns its score for one sample.
    fn score(launcher: &Launcher, file: &Path) -> Value {
        let mut host = launcher.launch("ferl._host").unwrap();
        let mut exchange = |request: Value| {
            (host.send)(&request.to_string()).unwrap();
            serde_json::from_str::<Value>(&(host.receive)().unwrap()).unwrap()
        };
        let target = json!({"path": file, "name": "compute_score"});
        exchange(json!({"target": target, "batch": false, "kwargs": {}}));
        let sample =
            json!({"data_source": "", "solution_str": "", "ground_truth": "", "extra_info": {}});
        let mut reply = exchange(json!({"id": 0, "samples": [sample], "timeout_s": 120}));
        reply["finished"]["outcome"][0]["Ok"]["value"].take()
    }

    #[test]
    fn a_process_on_another_node_runs_the_drivers_version_of_a_file() {
        let file = env::temp_dir().join(format!("ferl_relayed_{}.py", process::id()));
        let driver = launcher();
        fs::write(&file, "def compute_score(**_): return 1").unwrap();
        score(&driver, &file);
        fs::write(&file, "def compute_score(**_): return 2").unwrap();

        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let nodes = Relays::new(vec![listener.local_addr().unwrap()], "token", &Default::default());
        driver.spread_over(Box::new(nodes));
        let worker = thread::spawn(move || {
            let stream = listener.accept().unwrap().0;
            let Ok(Handshake::Process { module, .. }) = wire::accept(&stream, "token") else {
                panic!("no process was asked for");
            };
            relay(stream, Ok(launcher()), &module).unwrap();
        });
        let value = score(&driver, &file);
        fs::remove_file(file).unwrap();
        assert_eq!(value, 1.0);
        worker.join().unwrap();
    }
}
