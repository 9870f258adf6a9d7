//! A connection to a coordinator, up to its first answer.

use std::io;
use std::time::Duration;

use reknit_collectives::NotInherited;
use reknit_protocol::{
    Channel, Decoder, FrameError, Hello, MAX_TO_WORKER, Purpose, Security, ToCoordinator, ToWorker, encode,
};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

#[derive(Debug, thiserror::Error)]
pub(crate) enum SocketError {
    #[error(transparent)]
    Io(#[from] io::Error),
    #[error(transparent)]
    Frame(#[from] FrameError),
    #[error("it closed the connection")]
    Closed,
    #[error("no answer within {0:?}")]
    Silent(Duration),
}

impl SocketError {
    /// Whether something has answered at that address, and it is not a live coordinator.
    pub fn is_refusal(&self) -> bool {
        use io::ErrorKind::{BrokenPipe, ConnectionRefused, ConnectionReset};
        match self {
            SocketError::Io(error) => matches!(error.kind(), ConnectionRefused | ConnectionReset | BrokenPipe),
            other => matches!(other, SocketError::Closed),
        }
    }
}

pub(crate) struct Socket {
    pub not_inherited: NotInherited,
    pub stream: TcpStream,
    pub channel: Channel,
    pub decoder: Decoder,
}

impl Socket {
    /// Connects, says `hello`, and returns the answer with the connection.
    pub async fn open(
        address: &str,
        security: &Security,
        hello: Hello,
        patience: Duration,
    ) -> Result<(Socket, ToWorker), SocketError> {
        let open = async {
            let stream = TcpStream::connect(address).await?;
            stream.set_nodelay(true)?;
            let (channel, decoder) = (Channel::dial(Purpose::Control, security), Decoder::new(MAX_TO_WORKER));
            let mut socket = Socket { not_inherited: NotInherited::new(&stream), stream, channel, decoder };
            while !socket.channel.is_open() {
                socket.flush().await?;
                socket.fetch().await?;
            }
            let mut frame = Vec::new();
            encode(&ToCoordinator::Hello(hello), &mut frame);
            socket.channel.send(&frame);
            socket.flush().await?;
            let answer = socket.read().await?;
            Ok((socket, answer))
        };
        tokio::time::timeout(patience, open).await.map_err(|_| SocketError::Silent(patience))?
    }

    async fn flush(&mut self) -> io::Result<()> {
        let bytes = std::mem::take(&mut self.channel.outgoing);
        self.stream.write_all(&bytes).await
    }

    async fn fetch(&mut self) -> Result<(), SocketError> {
        let mut buffer = [0; 4096];
        match self.stream.read(&mut buffer).await? {
            0 => Err(SocketError::Closed),
            size => Ok(self.channel.receive(&buffer[..size], |plain| self.decoder.push(plain))?),
        }
    }

    async fn read(&mut self) -> Result<ToWorker, SocketError> {
        loop {
            if let Some(message) = self.decoder.pop()? {
                return Ok(message);
            }
            self.fetch().await?;
        }
    }
}
