//! Why a link cannot be used.

use crate::version::{OLDEST_VERSION, VERSION};

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum FrameError {
    #[error("the other side does not speak Reknit's protocol; check the address and the port")]
    Stranger,
    #[error(
        "the other side speaks protocol versions {0} to {1}, and this one {OLDEST_VERSION} to {VERSION}; \
         upgrade the older of the two"
    )]
    Version(u16, u16),
    #[error("a frame of {size} bytes is over the limit of {limit}")]
    TooLarge { size: usize, limit: usize },
    #[error("a malformed frame: {0}")]
    Malformed(String),
    #[error("the other side has sent a value that only a newer release knows ({0}); upgrade this one")]
    UnknownVariant(String),
    #[error("the other side needs a token; give the same one with --token-file")]
    TokenNeeded,
    #[error("the other side has no token, and this one has; give both the same --token-file")]
    PeerHasNoToken,
    #[error("the other side has another token; give both the same --token-file")]
    WrongToken,
    #[error("TLS has failed: {0}")]
    Tls(String),
}
