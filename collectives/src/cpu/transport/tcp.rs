//! Frames through a TCP connection.

use std::collections::VecDeque;
use std::io::{self, IoSlice, Read};
use std::net::TcpStream;
use std::os::fd::{AsFd, BorrowedFd};
use std::time::{Duration, Instant};

use reknit_protocol::Channel;
use rustix::event::PollFlags;
use rustix::io::Errno;
use rustix::net::{RecvFlags, SendAncillaryBuffer, SendFlags, recv, sendmsg};

use super::{FrameHeader, HEADER, Label, MAX_PAYLOAD, Need, Pipe, closed};
use crate::Storage;
use crate::os::keepalive;

/// How far a read may run past the frame that it is for. That much may have to be moved to the buffer's front.
const READ_AHEAD: usize = 8 << 10;

pub(crate) struct TcpPipe {
    socket: TcpStream,
    /// A frame that is held, or the rest of one that the kernel took only part of. Owning it lets its call be broken
    /// off mid-frame.
    unsent: Vec<u8>,
    sent: usize,
    /// Starts with the next frame.
    inbox: Storage,
    filled: usize,
    /// The session, and what it has decrypted beyond the inbox.
    tls: Option<(Channel, VecDeque<u8>)>,
    timeout: Duration,
    /// When the path was last looked at, and whether it was cut.
    looked: Instant,
    cut: bool,
}

impl TcpPipe {
    pub fn new(socket: TcpStream, tls: Option<(Channel, VecDeque<u8>)>, timeout: Duration) -> io::Result<TcpPipe> {
        keepalive::keep_probing(&socket, timeout)?;
        let inbox = Storage::zeroed(HEADER + MAX_PAYLOAD + READ_AHEAD).map_err(io::Error::other)?;
        Ok(TcpPipe {
            socket,
            unsent: Vec::new(),
            sent: 0,
            inbox,
            filled: 0,
            tls,
            timeout,
            looked: Instant::now(),
            cut: false,
        })
    }

    /// The result of a read or a write that would block: no bytes, or an error if the path is cut.
    fn nothing_yet(&self) -> io::Result<usize> {
        if self.cut { Err(io::Error::other(format!("nothing has got through for {:?}", self.timeout))) } else { Ok(0) }
    }

    /// Reads into the inbox, up to `end`.
    fn read(&mut self, end: usize) -> io::Result<usize> {
        let room = &mut self.inbox[self.filled..end];
        loop {
            if let Some((_, plain)) = self.tls.as_mut().filter(|(_, plain)| !plain.is_empty()) {
                return plain.read(room);
            }
            match (recv(&self.socket, &mut *room, RecvFlags::DONTWAIT), &mut self.tls) {
                (Ok((0, _)), _) => return Err(closed()),
                (Ok((read, _)), None) => return Ok(read),
                (Ok((read, _)), Some((channel, plain))) => {
                    channel.receive(&room[..read], |bytes| plain.extend(bytes)).map_err(io::Error::other)?;
                }
                (Err(Errno::AGAIN | Errno::INTR), _) => return self.nothing_yet(),
                (Err(error), _) => return Err(error.into()),
            }
        }
    }

    fn write(&self, slices: &[IoSlice<'_>]) -> io::Result<usize> {
        let flags = SendFlags::DONTWAIT | SendFlags::NOSIGNAL;
        match sendmsg(&self.socket, slices, &mut SendAncillaryBuffer::default(), flags) {
            Err(Errno::AGAIN | Errno::INTR) => self.nothing_yet(),
            other => Ok(other?),
        }
    }

    /// Whether the inbox holds `len` bytes, after reading what has arrived.
    fn fill(&mut self, len: usize) -> io::Result<bool> {
        while self.filled < len {
            let read = self.read(len + READ_AHEAD)?;
            self.filled += read;
            // The socket does not announce what has been decrypted already.
            if read == 0 || self.tls.is_none() {
                break;
            }
        }
        Ok(self.filled >= len)
    }
}

impl Pipe for TcpPipe {
    fn send(&mut self, label: Label, parts: &[&[u8]]) -> io::Result<bool> {
        if self.tls.is_some() && !self.flush()? {
            return Ok(false);
        }
        let header = FrameHeader::new(label, parts);
        let bytes = header.encode();
        let slices = [&bytes[..]].into_iter().chain(parts.iter().copied()).chain([header.padding()]);
        if let Some((channel, _)) = &mut self.tls {
            channel.send_all(slices);
            std::mem::swap(&mut self.unsent, &mut channel.outgoing);
            return self.flush().map(|_| true);
        }
        let earlier = &self.unsent[self.sent..];
        let written = self.write(&[earlier].into_iter().chain(slices.clone()).map(IoSlice::new).collect::<Vec<_>>())?;
        let Some(mut gone @ 1..) = written.checked_sub(earlier.len()) else {
            self.sent += written;
            return Ok(false);
        };
        self.unsent.clear();
        self.sent = 0;
        for slice in slices {
            self.unsent.extend_from_slice(slice.get(gone..).unwrap_or_default());
            gone = gone.saturating_sub(slice.len());
        }
        Ok(true)
    }

    fn hold(&mut self, label: Label, parts: &[&[u8]]) -> io::Result<bool> {
        if self.tls.is_some() {
            return self.send(label, parts);
        }
        if !self.flush()? {
            return Ok(false);
        }
        let header = FrameHeader::new(label, parts);
        self.unsent.extend(header.encode());
        parts.iter().chain([&header.padding()]).for_each(|part| self.unsent.extend_from_slice(part));
        Ok(true)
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

    fn peek(&mut self) -> io::Result<Option<FrameHeader>> {
        if !self.fill(HEADER)? {
            return Ok(None);
        }
        let header = FrameHeader::decode(&self.inbox)?;
        Ok(self.fill(header.span())?.then_some(header))
    }

    fn payload(&self, header: &FrameHeader) -> &[u8] {
        &self.inbox[HEADER..][..header.len]
    }

    fn pop(&mut self, header: &FrameHeader) {
        self.inbox.copy_within(header.span()..self.filled, 0);
        self.filled -= header.span();
    }

    fn arm(&mut self, need: Need) -> PollFlags {
        match need {
            Need::Frame => PollFlags::IN,
            Need::Room => PollFlags::OUT,
        }
    }

    fn disarm(&mut self, ready: bool, _: bool) {
        if ready || self.looked.elapsed() > self.timeout / 20 {
            (self.looked, self.cut) = (Instant::now(), !ready && keepalive::is_cut(&self.socket, self.timeout));
        }
    }

    fn socket(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}
