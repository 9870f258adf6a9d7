//! The shared secret, and what one end of a link asks of the other.

use std::fmt;

use ring::hmac;

/// A secret that is proved and never sent. It prints as `Token(..)`.
#[derive(Clone, PartialEq, Eq)]
pub struct Token(Vec<u8>);

impl fmt::Debug for Token {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Token(..)")
    }
}

impl Token {
    /// The token in a file's contents, without a byte-order mark and surrounding white space. `None` if that is nothing.
    pub fn new(text: &[u8]) -> Option<Token> {
        let secret = text.strip_prefix("\u{feff}".as_bytes()).unwrap_or(text).trim_ascii();
        (!secret.is_empty()).then(|| Token(secret.into()))
    }

    /// Whether someone who has seen it proved could find it by guessing.
    pub fn is_short(&self) -> bool {
        self.0.len() < 16
    }

    pub(crate) fn key(&self) -> hmac::Key {
        hmac::Key::new(hmac::HMAC_SHA256, &self.0)
    }
}

/// How one end of a link is set up.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Security {
    /// Both ends must have the same one, or neither any.
    pub token: Option<Token>,
    /// The link is encrypted if either end asks for that. It needs a token.
    pub tls: bool,
    /// Whether the operator allows listeners beyond loopback without a token.
    pub insecure: bool,
}

impl Security {
    /// Whether something with these settings may listen on `ip`.
    pub fn check_listener(&self, ip: std::net::IpAddr) -> Result<(), String> {
        if ip.to_canonical().is_loopback() || self.token.is_some() || self.insecure {
            return Ok(());
        }
        Err(format!("{ip} is not loopback, so it needs a token: give --token-file, or --insecure on a trusted network"))
    }
}
