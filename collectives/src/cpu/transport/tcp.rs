//! Frames through a TCP connection.

use std::io::{self, IoSlice};
use std::net::TcpStream;
use std::os::fd::{AsFd, BorrowedFd};

use rustix::event::PollFlags;
use rustix::io::Errno;
use rustix::net::{RecvFlags, SendAncillaryBuffer, SendFlags, recv, sendmsg};

use super::{HEADER, Header, Label, MAX_PAYLOAD, Need, Pipe, closed};
use crate::Storage;

/// How far a read may run past the frame that it is for. That much may have to be moved to the buffer's front.
const READ_AHEAD: usize = 8 << 10;

pub(crate) struct TcpPipe {
    socket: TcpStream,
    /// The rest of a frame that the kernel took only part of. Owning it lets its call be broken off mid-frame.
    unsent: Vec<u8>,
    sent: usize,
    /// Starts with the next frame.
    inbox: Storage,
    filled: usize,
}

impl TcpPipe {
    pub fn new(socket: TcpStream) -> io::Result<TcpPipe> {
        socket.set_nodelay(true)?;
        let inbox = Storage::zeroed(HEADER + MAX_PAYLOAD + READ_AHEAD).map_err(io::Error::other)?;
        Ok(TcpPipe { socket, unsent: Vec::new(), sent: 0, inbox, filled: 0 })
    }

    fn write(&self, slices: &[IoSlice<'_>]) -> io::Result<usize> {
        let flags = SendFlags::DONTWAIT | SendFlags::NOSIGNAL;
        match sendmsg(&self.socket, slices, &mut SendAncillaryBuffer::default(), flags) {
            Err(Errno::AGAIN | Errno::INTR) => Ok(0),
            other => Ok(other?),
        }
    }

    /// Whether the inbox holds `len` bytes, after reading what has arrived.
    fn fill(&mut self, len: usize) -> io::Result<bool> {
        if self.filled < len {
            match recv(&self.socket, &mut self.inbox[self.filled..len + READ_AHEAD], RecvFlags::DONTWAIT) {
                Ok((0, _)) => return Err(closed()),
                Ok((read, _)) => self.filled += read,
                Err(Errno::AGAIN | Errno::INTR) => {}
                Err(error) => return Err(error.into()),
            }
        }
        Ok(self.filled >= len)
    }
}

impl Pipe for TcpPipe {
    fn send(&mut self, label: Label, parts: &[&[u8]]) -> io::Result<bool> {
        if !self.flush()? {
            return Ok(false);
        }
        let header = Header::new(label, parts);
        let (bytes, padding) = (header.encode(), &[0; HEADER][..header.span() - HEADER - header.len]);
        let slices = [&bytes[..]].into_iter().chain(parts.iter().copied()).chain([padding]);
        let mut slices: Vec<_> = slices.map(IoSlice::new).collect();
        let written = self.write(&slices)?;
        if written > 0 {
            let mut rest = &mut slices[..];
            IoSlice::advance_slices(&mut rest, written);
            rest.iter().for_each(|slice| self.unsent.extend_from_slice(slice));
        }
        Ok(written > 0)
    }

    fn flush(&mut self) -> io::Result<bool> {
        if self.sent < self.unsent.len() {
            self.sent += self.write(&[IoSlice::new(&self.unsent[self.sent..])])?;
        }
        if self.sent == self.unsent.len() {
            self.unsent.clear();
            self.sent = 0;
        }
        Ok(self.unsent.is_empty())
    }

    fn peek(&mut self) -> io::Result<Option<Header>> {
        if !self.fill(HEADER)? {
            return Ok(None);
        }
        let header = Header::decode(&self.inbox)?;
        Ok(self.fill(header.span())?.then_some(header))
    }

    fn payload(&self, header: &Header) -> &[u8] {
        &self.inbox[HEADER..][..header.len]
    }

    fn pop(&mut self, header: &Header) {
        self.inbox.copy_within(header.span()..self.filled, 0);
        self.filled -= header.span();
    }

    fn arm(&mut self, need: Need) -> PollFlags {
        match need {
            Need::Frame => PollFlags::IN,
            Need::Room => PollFlags::OUT,
        }
    }

    fn disarm(&mut self, _: bool, _: bool) {}

    fn socket(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}
