//! A connection to a coordinator, up to its first answer and frame by frame after it.

use std::io;
use std::time::Duration;

use reknit_collectives::NotInherited;
use reknit_protocol::{Decoder, FrameError, Hello, MAX_TO_WORKER, ToCoordinator, ToWorker, encode, preamble};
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

pub(crate) struct Socket {
    _not_inherited: NotInherited,
    pub stream: TcpStream,
    decoder: Decoder,
}

impl Socket {
    /// Connects, says `hello`, and returns the answer with the connection.
    pub async fn open(address: &str, hello: Hello, patience: Duration) -> Result<(Socket, ToWorker), SocketError> {
        let open = async {
            let mut stream = TcpStream::connect(address).await?;
            stream.set_nodelay(true)?;
            let mut bytes = preamble();
            encode(&ToCoordinator::Hello(hello), &mut bytes);
            stream.write_all(&bytes).await?;
            let mut socket =
                Socket { _not_inherited: NotInherited::new(&stream), stream, decoder: Decoder::new(MAX_TO_WORKER) };
            let answer = socket.read().await?;
            Ok((socket, answer))
        };
        tokio::time::timeout(patience, open).await.map_err(|_| SocketError::Silent(patience))?
    }

    pub async fn read(&mut self) -> Result<ToWorker, SocketError> {
        let mut buffer = [0; 4096];
        loop {
            if let Some(message) = self.decoder.pop()? {
                return Ok(message);
            }
            match self.stream.read(&mut buffer).await? {
                0 => return Err(SocketError::Closed),
                size => self.decoder.push(&buffer[..size]),
            }
        }
    }
}
