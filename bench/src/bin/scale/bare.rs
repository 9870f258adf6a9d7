//! The least that a step's agreement could cost: a few bytes in from every socket, and a few out to each.

use std::io::{Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::rc::Rc;

use rustix::event::epoll;
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use crate::light::Crowd;

const MESSAGE: [u8; 48] = [0; 48];

/// Serves `count` clients from one thread, until one of them closes.
pub fn serve(count: usize) -> std::io::Result<SocketAddr> {
    let listener = TcpListener::bind("127.0.0.1:0")?;
    rustix::net::listen(&listener, i32::MAX)?;
    let address = listener.local_addr()?;
    std::thread::spawn(move || -> std::io::Result<()> {
        let sockets: Vec<TcpStream> = listener.incoming().take(count).collect::<Result<_, _>>()?;
        let (poller, mut events) = (epoll::create(epoll::CreateFlags::CLOEXEC)?, Vec::with_capacity(1024));
        for (number, socket) in (0..).zip(&sockets) {
            socket.set_nodelay(true)?;
            epoll::add(&poller, socket, epoll::EventData::new_u64(number), epoll::EventFlags::IN)?;
        }
        loop {
            sockets.iter().try_for_each(|mut socket| socket.write_all(&MESSAGE))?;
            let mut heard = 0;
            while heard < count {
                epoll::wait(&poller, rustix::buffer::spare_capacity(&mut events), None)?;
                for event in events.drain(..) {
                    (&sockets[event.data.u64() as usize]).read_exact(&mut MESSAGE.clone())?;
                    heard += 1;
                }
            }
        }
    });
    Ok(address)
}

pub async fn echo(crowd: Rc<Crowd>, address: SocketAddr) -> std::io::Result<()> {
    let (mut stream, mut running) = (tokio::net::TcpStream::connect(address).await?, crowd.running.subscribe());
    stream.set_nodelay(true)?;
    for round in 1.. {
        // A buffer with room to spare tells the runtime that the socket is empty, which saves a call.
        assert_eq!(stream.read(&mut [0; 256]).await?, MESSAGE.len());
        if round > crowd.latest.get().0 {
            crowd.latest.set((round, 0, 0));
            crowd.changed.notify_one();
        }
        running.wait_for(|running| *running).await.map_err(std::io::Error::other)?;
        stream.write_all(&MESSAGE).await?;
    }
    Ok(())
}
