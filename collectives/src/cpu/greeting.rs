//! A blocking socket with a channel on it, for as long as a link is being opened.

use std::collections::VecDeque;
use std::io::{self, Read, Write};
use std::time::{Duration, Instant};

use reknit_protocol::{Channel, Decoder, Message, encode};
use rustix::fd::AsFd;
use rustix::net::sockopt::{Timeout, set_socket_timeout};

const MAX_MESSAGE: usize = 1024;

pub(super) struct Greeting<S> {
    pub socket: S,
    pub channel: Channel,
    /// What has been decrypted and not read. Without TLS, nothing is taken from the socket before it is wanted.
    pub unread: VecDeque<u8>,
    patience: Duration,
    deadline: Instant,
}

impl<S: Read + Write + AsFd> Greeting<S> {
    /// Does the channel's handshake. All of the greeting must be over within `patience`.
    pub fn new(socket: S, channel: Channel, patience: Duration) -> io::Result<Greeting<S>> {
        let deadline = Instant::now() + patience;
        let mut greeting = Greeting { socket, channel, unread: VecDeque::new(), patience, deadline };
        greeting.flush()?;
        while !greeting.channel.is_open() {
            greeting.fetch(greeting.channel.handshake_needs())?;
        }
        Ok(greeting)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.socket.write_all(&std::mem::take(&mut self.channel.outgoing))
    }

    fn fetch(&mut self, wanted: usize) -> io::Result<()> {
        let silent = || io::Error::new(io::ErrorKind::TimedOut, format!("no answer within {:?}", self.patience));
        let left =
            self.deadline.checked_duration_since(Instant::now()).filter(|left| !left.is_zero()).ok_or_else(silent)?;
        set_socket_timeout(&self.socket, Timeout::Recv, Some(left))?;
        let mut buffer = [0; 4096];
        let buffer = if self.channel.is_encrypted() { &mut buffer[..] } else { &mut buffer[..wanted] };
        let read = match self.socket.read(buffer) {
            Ok(0) => return Err(io::Error::other("the peer hung up")),
            Err(error) if matches!(error.kind(), io::ErrorKind::Interrupted | io::ErrorKind::WouldBlock) => 0,
            read => read?,
        };
        let received = self.channel.receive(&buffer[..read], |plain| self.unread.extend(plain));
        let flushed = self.flush();
        received.map_err(io::Error::other).and(flushed)
    }

    pub fn send(&mut self, message: &impl Message) -> io::Result<()> {
        let mut bytes = Vec::new();
        encode(message, &mut bytes);
        self.channel.send(&bytes);
        self.flush()
    }

    pub fn receive<T: Message>(&mut self) -> io::Result<T> {
        let mut decoder = Decoder::new(MAX_MESSAGE);
        loop {
            match self.unread.pop_front() {
                Some(byte) => decoder.push(&[byte]),
                None => self.fetch(1)?,
            }
            if let Some(message) = decoder.pop().map_err(io::Error::other)? {
                return Ok(message);
            }
        }
    }
}
