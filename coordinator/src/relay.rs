//! A standby's request for the leader's status. It uses the control port, which is protected and which workers reach.

use std::time::Duration;

use reknit_protocol::{
    Channel, Decoder, Hello, Intent, MAX_TO_WORKER, Purpose, Security, ToCoordinator, ToWorker, encode,
};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

use crate::status::Status;

const PATIENCE: Duration = Duration::from_secs(2);

type Failure = Box<dyn std::error::Error>;

/// Fills a standby's `status` with the leader's jobs, or with the reason why it cannot.
pub async fn complete(status: &mut Status, security: &Security, history: &str) {
    let Some(leader) = status.follows.as_deref() else { return };
    let answer = tokio::time::timeout(PATIENCE, ask(leader, security, history)).await;
    match answer.unwrap_or_else(|_| Err(format!("no answer within {PATIENCE:?}").into())) {
        Ok(Status { jobs, time, reason, .. }) => {
            (status.jobs, status.time, status.reason) = (jobs, time, reason.or(status.reason.take()))
        }
        Err(error) => {
            let outlook = status.reason.as_deref().unwrap_or("if it is gone, a standby is about to take over");
            status.reason = Some(format!("cannot reach the leader at {leader} ({error}); {outlook}"));
        }
    }
}

async fn ask(leader: &str, security: &Security, history: &str) -> Result<Status, Failure> {
    let mut stream = TcpStream::connect(leader).await?;
    stream.set_nodelay(true)?;
    let (mut channel, mut decoder) = (Channel::dial(Purpose::Control, security), Decoder::new(MAX_TO_WORKER));
    let (mut hello, mut buffer) = (Some(Hello::new(history, Intent::Status)), vec![0; 1 << 16]);
    loop {
        if let Some(hello) = hello.take_if(|_| channel.is_open()) {
            let mut frame = Vec::new();
            encode(&ToCoordinator::Hello(hello), &mut frame);
            channel.send(&frame);
        }
        stream.write_all(&std::mem::take(&mut channel.outgoing)).await?;
        match stream.read(&mut buffer).await? {
            0 => return Err("it closed the connection".into()),
            size => channel.receive(&buffer[..size], |plain| decoder.push(plain))?,
        }
        match decoder.pop()? {
            Some(ToWorker::Status(json)) => return Ok(serde_json::from_str(&json)?),
            Some(_) => return Err("it does not lead".into()),
            None => {}
        }
    }
}
