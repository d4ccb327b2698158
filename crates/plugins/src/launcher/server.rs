//! Lets Python code in a host call the built-in scorers, get its plug-in files and check YAML.
//!
//! A call is one connection: a line with the function's name, a line of JSON arguments, and the
//! reply. Users call scorers from threads and child processes, which could not share one pipe.

use std::hash::{BuildHasher, RandomState};
use std::io::{self, BufRead, BufReader, Write};
use std::os::fd::AsRawFd;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixListener, UnixStream};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use ferl_base::{Error, IoContext, Result};

use super::{PluginFiles, WORKERS_KEY};
use crate::util::spawn;

/// Takes a scorer's name and a JSON array of arguments, and returns its result as JSON.
pub type BuiltinScorers = Arc<dyn Fn(&str, &str) -> String + Send + Sync>;

pub struct Server {
    /// The address of its abstract socket.
    pub name: String,
    listener: Arc<UnixListener>,
}

impl Server {
    pub fn start(scorers: BuiltinScorers, files: PluginFiles) -> Result<Self> {
        // An abstract socket leaves no file behind, however this process ends.
        let name =
            format!("ferl-builtins-{:016x}", RandomState::new().hash_one(std::process::id()));
        let listener = SocketAddr::from_abstract_name(&name)
            .and_then(|address| UnixListener::bind_addr(&address))
            .map(Arc::new)
            .at(Path::new(&name), "open a local socket")?;
        let accepting = listener.clone();
        spawn("host-server", WORKERS_KEY, move || {
            for caller in accepting.incoming().map_while(io::Result::ok).filter(is_same_user) {
                let (scorers, files) = (scorers.clone(), files.clone());
                // On any failure the connection closes, and the caller raises an exception.
                let serve = move || drop(answer(&scorers, &files, &caller));
                let _ = spawn("host-request", WORKERS_KEY, serve);
            }
        })?;
        Ok(Self { name, listener })
    }
}

impl Drop for Server {
    /// Makes `accept` fail, which ends its thread.
    fn drop(&mut self) {
        // SAFETY: the descriptor is open for as long as `self.listener` lives.
        unsafe { libc::shutdown(self.listener.as_raw_fd(), libc::SHUT_RDWR) };
    }
}

fn answer(
    scorers: &BuiltinScorers,
    files: &PluginFiles,
    mut caller: &UnixStream,
) -> io::Result<()> {
    let mut reader = BufReader::new(caller);
    let (mut name, mut arguments) = (String::new(), String::new());
    reader.read_line(&mut name)?;
    reader.read_line(&mut arguments)?;
    let reply = match name.trim_end() {
        "sources" => files.answer(&arguments),
        "check_yaml" => check_yaml(&arguments)?,
        function => scorers(function, &arguments),
    };
    caller.write_all(reply.as_bytes())
}

/// Takes `[path, text]`, and returns the list of problems that a settings file with that text has.
fn check_yaml(arguments: &str) -> serde_json::Result<String> {
    let (path, text): (PathBuf, String) = serde_json::from_str(arguments)?;
    let error = ferl_config::read_yaml(&path, &text, &|_, _| false).err();
    serde_json::to_string(error.as_ref().map_or(&[][..], Error::problems))
}

/// Abstract sockets have no file permissions to keep other users out.
fn is_same_user(caller: &UnixStream) -> bool {
    let mut peer = libc::ucred { pid: 0, uid: 0, gid: 0 };
    let mut size = size_of::<libc::ucred>() as libc::socklen_t;
    // SAFETY: the descriptor is open, and `peer` has the `size` bytes that may be written.
    unsafe {
        let address = (&raw mut peer).cast();
        libc::getsockopt(
            caller.as_raw_fd(),
            libc::SOL_SOCKET,
            libc::SO_PEERCRED,
            address,
            &mut size,
        ) == 0
            && peer.uid == libc::geteuid()
    }
}
