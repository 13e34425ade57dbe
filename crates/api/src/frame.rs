//! Messages on a stream.

use std::io::{self, Read, Write};
use std::time::Duration;

use futures_util::{SinkExt, StreamExt};
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio_util::codec::{Framed, LengthDelimitedCodec};

/// The largest message that is read.
pub const LARGEST_MESSAGE: usize = 20 << 20;

const USUAL_BUFFER: usize = 8 << 10;
const LONGEST_FAREWELL: Duration = Duration::from_secs(2);

fn encode(message: &impl Serialize, buffer: &mut Vec<u8>) -> io::Result<()> {
    rmp_serde::encode::write_named(buffer, message).map_err(io::Error::other)
}

fn decode<T: DeserializeOwned>(bytes: &[u8]) -> io::Result<T> {
    rmp_serde::from_slice(bytes).map_err(|error| {
        io::Error::new(io::ErrorKind::InvalidData, format!("a message is garbled: {error}"))
    })
}

/// For long listings, of which the names of fields would be most. Their order is then part of
/// [`crate::VERSION`], and none may be skipped.
pub(crate) mod nameless {
    use serde::de::DeserializeOwned;
    use serde::{Deserialize, Deserializer, Serialize, Serializer, de, ser};

    pub(crate) fn serialize<S: Serializer>(
        rows: &impl Serialize,
        to: S,
    ) -> Result<S::Ok, S::Error> {
        to.serialize_bytes(&rmp_serde::to_vec(rows).map_err(ser::Error::custom)?)
    }

    pub(crate) fn deserialize<'de, T: DeserializeOwned, D: Deserializer<'de>>(
        from: D,
    ) -> Result<T, D::Error> {
        super::decode(<&[u8]>::deserialize(from)?).map_err(de::Error::custom)
    }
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

/// What a [`Link`] can run over.
pub trait Stream: AsyncRead + AsyncWrite + Send + Unpin + std::fmt::Debug {}

impl<T: AsyncRead + AsyncWrite + Send + Unpin + std::fmt::Debug> Stream for T {}

/// An asynchronous connection.
#[derive(Debug)]
pub struct Link {
    framed: Framed<Box<dyn Stream>, LengthDelimitedCodec>,
    /// Its buffer for writing has grown, which over thousands of links is most of a server's memory.
    is_swollen: bool,
}

impl Link {
    /// Takes over a stream.
    pub fn new(stream: impl Stream + 'static) -> Self {
        let mut codec = LengthDelimitedCodec::builder();
        let stream: Box<dyn Stream> = Box::new(stream);
        let mut framed = codec.max_frame_length(LARGEST_MESSAGE).new_framed(stream);
        framed.set_backpressure_boundary(usize::MAX);
        Self { framed, is_swollen: false }
    }

    /// Takes only smaller messages, from a peer that has not shown who it is.
    pub fn limit(&mut self, bytes: usize) {
        self.framed.codec_mut().set_max_frame_length(bytes);
    }

    /// Gives the stream back. Nothing may have been received.
    pub fn into_stream(self) -> Box<dyn Stream> {
        self.framed.into_inner()
    }

    /// Queues a message, to go out during a later [`Self::receive`] or [`Self::send`].
    pub fn queue(&mut self, message: &impl Serialize) -> io::Result<()> {
        let mut buffer = Vec::with_capacity(256);
        encode(message, &mut buffer)?;
        self.is_swollen |= self.framed.write_buffer().len() + buffer.len() > USUAL_BUFFER;
        self.framed.start_send_unpin(bytes::Bytes::from(buffer))
    }

    /// Sends a message, and waits until the peer's socket has taken it.
    pub async fn send(&mut self, message: &impl Serialize) -> io::Result<()> {
        self.queue(message)?;
        SinkExt::<bytes::Bytes>::flush(&mut self.framed).await
    }

    /// Sends a message and hangs up. Closing with something unread would reset the connection, and
    /// the peer might never see the message.
    pub async fn send_last(mut self, message: &impl Serialize) -> io::Result<()> {
        self.queue(message)?;
        let finish = async {
            SinkExt::<bytes::Bytes>::close(&mut self.framed).await?;
            tokio::io::copy(self.framed.get_mut(), &mut tokio::io::sink()).await.map(drop)
        };
        tokio::time::timeout(LONGEST_FAREWELL, finish).await?
    }

    /// The next message. Queued ones are written meanwhile, so two peers that both have much to
    /// say cannot block each other. Safe to cancel.
    pub async fn receive<T: DeserializeOwned>(&mut self) -> io::Result<T> {
        let frame = std::future::poll_fn(|context| {
            let flushed = SinkExt::<bytes::Bytes>::poll_flush_unpin(&mut self.framed, context);
            if flushed.is_ready() && std::mem::take(&mut self.is_swollen) {
                *self.framed.write_buffer_mut() = bytes::BytesMut::new();
            }
            match flushed {
                std::task::Poll::Ready(Err(error)) => Some(Err(error)).into(),
                _ => self.framed.poll_next_unpin(context),
            }
        });
        decode(&frame.await.unwrap_or_else(|| Err(io::ErrorKind::UnexpectedEof.into()))?)
    }
}
