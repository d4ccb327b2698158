//! The messages between the driver and a worker: MessagePack, each message after its length.

use std::io::{self, Read, Write};
use std::net::{IpAddr, SocketAddr, TcpStream};
use std::path::PathBuf;
use std::time::Duration;

use ferl_base::Result;
use ferl_config::RewardSettings;
use ferl_protocol::{Failure, Reply, Request, WorkerSpec};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use subtle::ConstantTimeEq;

use super::heartbeat::Heartbeat;
use crate::Machine;

/// The time for a connection to open, and again for the caller to send the token.
const HANDSHAKE_LIMIT: Duration = Duration::from_secs(10);

/// The first message of a connection.
#[derive(Serialize, Deserialize)]
pub enum Handshake {
    /// The driver's own link. The worker lives as long as it does.
    Control { heartbeat_deadline: Duration },
    /// A relay to a new plug-in host on the worker's node.
    Process { module: String, reward: Box<RewardSettings> },
}

/// The driver's message to a worker. `R` lets the driver send a borrowed request.
#[derive(Serialize, Deserialize)]
pub enum ToWorker<R = Request> {
    Describe {
        on_gpu: bool,
    },
    /// Which of these files are here with these sizes, and whether `folder` can be written to.
    ProbeFiles {
        files: Vec<(PathBuf, u64)>,
        folder: Option<PathBuf>,
    },
    /// Opens torch's rendezvous store, at rank 0's address if the workers are on several nodes.
    OpenStore(Option<IpAddr>),
    /// Joins the process groups through `store`.
    Join {
        store: String,
        spec: Box<WorkerSpec>,
    },
    Serve(R),
}

/// A worker's message to the driver: a heartbeat, or the one reply to a [`ToWorker`].
#[derive(Debug, Serialize, Deserialize)]
pub enum FromWorker {
    Heartbeat(Heartbeat),
    Described(Result<Machine>),
    Probed { is_present: Vec<bool>, can_write: bool },
    Opened(String),
    Joined,
    Served(Box<Reply>),
    Failed(Failure),
}

pub fn encode(message: &impl Serialize) -> Vec<u8> {
    let mut frame = vec![0; 8];
    rmp_serde::encode::write_named(&mut frame, message).expect("messages are plain values");
    let length = frame.len() as u64 - 8;
    frame[..8].copy_from_slice(&length.to_le_bytes());
    frame
}

pub fn write(mut stream: &TcpStream, message: &impl Serialize) -> io::Result<()> {
    stream.write_all(&encode(message))
}

pub fn read<T: DeserializeOwned>(stream: &mut impl Read) -> io::Result<T> {
    let mut length = [0; 8];
    stream.read_exact(&mut length)?;
    let (length, mut body) = (u64::from_le_bytes(length), Vec::new());
    if stream.take(length).read_to_end(&mut body)? as u64 != length {
        return Err(io::ErrorKind::UnexpectedEof.into());
    }
    rmp_serde::from_slice(&body).map_err(|error| io::Error::new(io::ErrorKind::InvalidData, error))
}

pub fn connect(address: SocketAddr, token: &str, handshake: &Handshake) -> io::Result<TcpStream> {
    let mut stream = TcpStream::connect_timeout(&address, HANDSHAKE_LIMIT)?;
    stream.set_nodelay(true)?;
    stream.write_all(token.as_bytes())?;
    write(&stream, handshake)?;
    Ok(stream)
}

/// Reads a caller's handshake. Nothing is decoded unless it follows the token, which was handed
/// out only through Ray.
pub fn accept(mut stream: &TcpStream, token: &str) -> io::Result<Handshake> {
    stream.set_nodelay(true)?;
    stream.set_read_timeout(Some(HANDSHAKE_LIMIT))?;
    let mut shown = vec![0; token.len()];
    stream.read_exact(&mut shown)?;
    if !bool::from(shown.ct_eq(token.as_bytes())) {
        return Err(io::ErrorKind::PermissionDenied.into());
    }
    stream.set_read_timeout(None)?;
    read(&mut stream)
}

#[cfg(test)]
mod tests {
    use std::net::TcpListener;

    use ferl_media::testing::StandIn;
    use ferl_media::{Item, MediaStore, Source};
    use ferl_protocol::Scores;

    use super::*;

    #[test]
    fn numbers_keep_their_bits() {
        let values = vec![f32::NAN, f32::NEG_INFINITY, -0.0, 1e-42];
        let reply = Reply::Score(vec![Scores { values: values.clone(), ..Scores::default() }]);
        let Reply::Score(scores) = read(&mut &encode(&reply)[..]).unwrap() else { panic!() };
        let bits = |values: &[f32]| Vec::from_iter(values.iter().map(|value| value.to_bits()));
        assert_eq!(bits(&scores[0].values), bits(&values));
    }

    #[test]
    fn an_item_of_several_pieces_arrives_whole_and_no_larger() {
        let file = Vec::from_iter((0..2_500_000).map(|index| (index % 251) as u8));
        let store =
            MediaStore::new(Box::new(StandIn { placeholder: ("", 0), ..StandIn::default() }));
        let image = store.add(&Source::image(file)).unwrap();
        let frame = encode(image.item());
        assert!(frame.len() < 2_501_000);
        assert_eq!(read::<Item>(&mut &frame[..]).unwrap(), *image);
    }

    #[test]
    fn half_a_message_is_the_end_of_the_stream() {
        let frame = encode(&"a message");
        let error = read::<String>(&mut &frame[..frame.len() - 1]).unwrap_err();
        assert_eq!(error.kind(), io::ErrorKind::UnexpectedEof);
    }

    #[test]
    fn only_the_right_token_is_accepted() {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let handshake = Handshake::Control { heartbeat_deadline: Duration::ZERO };
        for (token, is_accepted) in [("right", true), ("wrong", false)] {
            let _caller = connect(listener.local_addr().unwrap(), token, &handshake).unwrap();
            assert_eq!(accept(&listener.accept().unwrap().0, "right").is_ok(), is_accepted);
        }
    }
}
