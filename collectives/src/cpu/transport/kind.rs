//! The choice between shared memory and TCP.

use std::fmt;
use std::str::FromStr;

/// How two workers exchange data.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Transport {
    /// Shared memory with each peer that a probe can reach that way, and TCP with the rest.
    #[default]
    Auto,
    Shm,
    Tcp,
}

impl FromStr for Transport {
    type Err = String;

    fn from_str(text: &str) -> Result<Transport, String> {
        let known = [Transport::Auto, Transport::Shm, Transport::Tcp].into_iter();
        known.into_iter().find(|known| known.to_string() == text).ok_or_else(|| "expected auto, shm or tcp".into())
    }
}

impl fmt::Display for Transport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Transport::Auto => "auto",
            Transport::Shm => "shm",
            Transport::Tcp => "tcp",
        })
    }
}
