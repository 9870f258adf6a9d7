//! Telling a TCP path that is cut from a peer that is busy or frozen, whose kernel still answers.
#![allow(unsafe_code)]

use std::io;
use std::net::TcpStream;
use std::os::fd::AsRawFd;
use std::time::Duration;

use rustix::net::sockopt;

/// Has the kernel probe an idle connection a few times within `timeout`. The count of probes is so high that the
/// kernel does not close the connection before [`is_cut`] has said so.
pub(crate) fn keep_probing(socket: &TcpStream, timeout: Duration) -> io::Result<()> {
    let interval = Duration::from_secs((timeout.as_secs() / 3).clamp(1, 60));
    sockopt::set_tcp_keepidle(socket, interval)?;
    sockopt::set_tcp_keepintvl(socket, interval)?;
    sockopt::set_tcp_keepcnt(socket, 127)?;
    Ok(sockopt::set_socket_keepalive(socket, true)?)
}

/// Whether the kernel has sent at least two probes or retransmissions, and has had no answer for `timeout`.
pub(crate) fn is_cut(socket: &TcpStream, timeout: Duration) -> bool {
    let (mut info, mut len) = (std::mem::MaybeUninit::<libc::tcp_info>::zeroed(), size_of::<libc::tcp_info>() as u32);
    // SAFETY: the kernel writes at most `len` bytes, and any bytes make a valid `tcp_info`.
    let info = unsafe {
        libc::getsockopt(socket.as_raw_fd(), libc::IPPROTO_TCP, libc::TCP_INFO, info.as_mut_ptr().cast(), &mut len);
        info.assume_init()
    };
    let quiet = Duration::from_millis(info.tcpi_last_ack_recv.min(info.tcpi_last_data_recv).into());
    info.tcpi_probes.max(info.tcpi_retransmits) >= 2 && quiet >= timeout
}
