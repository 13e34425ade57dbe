//! Messages on a stream.

use std::io::{self, Read, Write};

use futures_util::{SinkExt, StreamExt};
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::net::UnixStream;
use tokio_util::codec::{Framed, LengthDelimitedCodec};

/// The largest message that is read.
pub const LARGEST_MESSAGE: usize = 20 << 20;

fn encode(message: &impl Serialize, buffer: &mut Vec<u8>) -> io::Result<()> {
    rmp_serde::encode::write_named(buffer, message).map_err(io::Error::other)
}

fn decode<T: DeserializeOwned>(bytes: &[u8]) -> io::Result<T> {
    rmp_serde::from_slice(bytes).map_err(|error| io::Error::new(io::ErrorKind::InvalidData, error))
}

/// Writes one message, blocking.
pub fn write(stream: &mut impl Write, message: &impl Serialize) -> io::Result<()> {
    let mut buffer = vec![0; 4];
    encode(message, &mut buffer)?;
    let length = checked_length(buffer.len() - 4)?;
    buffer[..4].copy_from_slice(&(length as u32).to_be_bytes());
    stream.write_all(&buffer)
}

/// Reads one message, blocking.
pub fn read<T: DeserializeOwned>(stream: &mut impl Read) -> io::Result<T> {
    let mut length = [0; 4];
    stream.read_exact(&mut length)?;
    let mut buffer = vec![0; checked_length(u32::from_be_bytes(length) as usize)?];
    stream.read_exact(&mut buffer)?;
    decode(&buffer)
}

fn checked_length(length: usize) -> io::Result<usize> {
    if length > LARGEST_MESSAGE {
        let message = format!("a message may be at most {}MiB", LARGEST_MESSAGE >> 20);
        return Err(io::Error::new(io::ErrorKind::InvalidData, message));
    }
    Ok(length)
}

/// An asynchronous connection.
#[derive(Debug)]
pub struct Link(Framed<UnixStream, LengthDelimitedCodec>);

impl Link {
    /// Takes over a stream.
    pub fn new(stream: UnixStream) -> Self {
        let mut codec = LengthDelimitedCodec::builder();
        let mut framed = codec.max_frame_length(LARGEST_MESSAGE).new_framed(stream);
        framed.set_backpressure_boundary(usize::MAX);
        Self(framed)
    }

    /// Queues a message, to go out during a later [`Self::receive`] or [`Self::send`].
    pub fn queue(&mut self, message: &impl Serialize) -> io::Result<()> {
        let mut buffer = Vec::with_capacity(256);
        encode(message, &mut buffer)?;
        self.0.start_send_unpin(bytes::Bytes::from(buffer))
    }

    /// Sends a message, and waits until the peer's socket has taken it.
    pub async fn send(&mut self, message: &impl Serialize) -> io::Result<()> {
        self.queue(message)?;
        SinkExt::<bytes::Bytes>::flush(&mut self.0).await
    }

    /// The next message. Queued ones are written meanwhile, so two peers that both have much to
    /// say cannot block each other. Safe to cancel.
    pub async fn receive<T: DeserializeOwned>(&mut self) -> io::Result<T> {
        let frame = std::future::poll_fn(|context| {
            let flushed = SinkExt::<bytes::Bytes>::poll_flush_unpin(&mut self.0, context);
            match flushed {
                std::task::Poll::Ready(Err(error)) => Some(Err(error)).into(),
                _ => self.0.poll_next_unpin(context),
            }
        });
        decode(&frame.await.unwrap_or_else(|| Err(io::ErrorKind::UnexpectedEof.into()))?)
    }
}
