//! Lets Python code in a host call the built-in scorers, and ask for its plug-in files.
//!
//! A call is one connection: a line with the function's name, a line of JSON arguments, and the
//! reply. Users call scorers from threads and child processes, which could not share one pipe.

use std::hash::{BuildHasher, RandomState};
use std::io::{self, BufRead, BufReader, Write};
use std::os::fd::AsRawFd;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixListener, UnixStream};
use std::path::Path;
use std::sync::Arc;

use ferl_base::{IoContext, Result};

use super::Sources;
use crate::builtin::Builtins;
use crate::pool::spawn;

pub struct BuiltinServer {
    name: String,
    listener: Arc<UnixListener>,
}

impl BuiltinServer {
    pub fn start(builtins: Arc<Builtins>, sources: Sources) -> Result<Self> {
        // An abstract socket leaves no file behind, however this process ends.
        let name =
            format!("ferl-builtins-{:016x}", RandomState::new().hash_one(std::process::id()));
        let listener = SocketAddr::from_abstract_name(&name)
            .and_then(|address| UnixListener::bind_addr(&address))
            .map(Arc::new)
            .at(Path::new(&name), "open a local socket")?;
        let accepting = listener.clone();
        spawn("reward-builtins", move || {
            for caller in accepting.incoming().map_while(io::Result::ok).filter(is_same_user) {
                let (builtins, sources) = (builtins.clone(), sources.clone());
                // On any failure the connection closes, and the caller raises an exception.
                let _ = spawn("reward-builtin", move || drop(answer(&builtins, &sources, &caller)));
            }
        })?;
        Ok(Self { name, listener })
    }

    pub fn name(&self) -> &str {
        &self.name
    }
}

impl Drop for BuiltinServer {
    /// Makes `accept` fail, which ends its thread.
    fn drop(&mut self) {
        // SAFETY: the descriptor is open for as long as `self.listener` lives.
        unsafe { libc::shutdown(self.listener.as_raw_fd(), libc::SHUT_RDWR) };
    }
}

fn answer(builtins: &Builtins, sources: &Sources, mut caller: &UnixStream) -> io::Result<()> {
    let mut reader = BufReader::new(caller);
    let (mut name, mut arguments) = (String::new(), String::new());
    reader.read_line(&mut name)?;
    reader.read_line(&mut arguments)?;
    let reply = match name.trim_end() {
        "sources" => sources.answer(&arguments),
        function => builtins.call(function, &arguments),
    };
    caller.write_all(reply.as_bytes())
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
