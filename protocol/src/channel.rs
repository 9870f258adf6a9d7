//! What every link begins with: versions, TLS if either end wants it, and the token's proof. Bytes go in and come out.
//!
//! 1. Each end sends `RKNT`, the lowest and highest version that it speaks as little-endian `u16`s, a byte of flags, and
//!    32 random bytes. The link uses the highest version that both speak.
//! 2. If either has the flag for it, TLS starts.
//! 3. With a token, the dialer sends an HMAC of the link's purpose, its role, both openings and a secret of the TLS
//!    session. The acceptor answers with its own, or with zeros if that one was wrong.

use std::io::{Read, Write};

use ring::hmac;
use ring::rand::SecureRandom;

use crate::version::{OLDEST_VERSION, VERSION};
use crate::{FrameError, Security, tls};

const MAGIC: [u8; 4] = *b"RKNT";
const OPENING: usize = 41;
const PROOF: usize = 32;

const HAS_TOKEN: u8 = 1;
const WANTS_TLS: u8 = 2;
const INSECURE: u8 = 4;

/// What a link is for. A proof that was made for one is no good for the other.
#[derive(Clone, Copy, Debug)]
pub enum Purpose {
    Control,
    Data,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Stage {
    Opening,
    Encrypting,
    Proving,
    Open,
}

/// One end of a link.
pub struct Channel {
    /// What is to be written to the socket. The owner takes it from the front.
    pub outgoing: Vec<u8>,
    purpose: Purpose,
    dials: bool,
    key: Option<hmac::Key>,
    stage: Stage,
    own: [u8; OPENING],
    /// The other end's opening, and then its proof.
    heard: Vec<u8>,
    tls: Option<Box<rustls::Connection>>,
}

impl Channel {
    pub fn dial(purpose: Purpose, security: &Security) -> Channel {
        Channel::new(purpose, true, security)
    }

    pub fn accept(purpose: Purpose, security: &Security) -> Channel {
        Channel::new(purpose, false, security)
    }

    fn new(purpose: Purpose, dials: bool, Security { token, tls, insecure }: &Security) -> Channel {
        let flags = [(HAS_TOKEN, token.is_some()), (WANTS_TLS, *tls && token.is_some()), (INSECURE, *insecure)];
        let flags = flags.into_iter().filter(|(_, set)| *set).map(|(flag, _)| flag).sum();
        let mut own = [0; OPENING];
        own[..9]
            .copy_from_slice(&[&MAGIC[..], &OLDEST_VERSION.to_le_bytes(), &VERSION.to_le_bytes(), &[flags]].concat());
        ring::rand::SystemRandom::new().fill(&mut own[9..]).expect("the system gives random bytes");
        let key = token.as_ref().map(|token| token.key());
        Channel { outgoing: own.into(), purpose, dials, key, stage: Stage::Opening, own, heard: Vec::new(), tls: None }
    }

    /// Whether messages may be sent.
    pub fn is_open(&self) -> bool {
        self.stage == Stage::Open
    }

    pub fn is_encrypted(&self) -> bool {
        self.tls.is_some()
    }

    /// Whether the other end's operator has allowed links without a token beyond loopback.
    pub fn peer_is_insecure(&self) -> bool {
        self.heard.get(8).is_some_and(|flags| flags & INSECURE != 0)
    }

    /// How many bytes may be read without taking any from after the handshake of a link that is not encrypted.
    pub fn handshake_needs(&self) -> usize {
        (if self.stage == Stage::Opening { OPENING } else { OPENING + PROOF }) - self.heard.len()
    }

    pub fn send(&mut self, bytes: &[u8]) {
        self.send_all([bytes]);
    }

    pub fn send_all<'a>(&mut self, parts: impl IntoIterator<Item = &'a [u8]>) {
        match &mut self.tls {
            None => parts.into_iter().for_each(|part| self.outgoing.extend_from_slice(part)),
            Some(tls) => {
                let parts: Vec<_> = parts.into_iter().map(std::io::IoSlice::new).collect();
                // With no limit on its buffer it takes everything.
                let _ = tls.writer().write_vectored(&parts);
                while tls.wants_write() && tls.write_tls(&mut self.outgoing).is_ok() {}
            }
        }
    }

    /// Takes bytes from the socket, and gives `deliver` those that are messages. After an error, write what is
    /// `outgoing` and close the link.
    pub fn receive(&mut self, mut bytes: &[u8], mut deliver: impl FnMut(&[u8])) -> Result<(), FrameError> {
        if self.stage == Stage::Opening {
            bytes = self.hear(bytes);
            self.read_opening()?;
        }
        if self.tls.is_none() {
            return self.take_plain(bytes, &mut deliver);
        }
        let mut plain = Vec::new();
        while let Some(tls) = self.tls.as_mut().filter(|_| !bytes.is_empty()) {
            let read = tls.read_tls(&mut bytes).map_err(|error| FrameError::Tls(error.to_string()))?;
            let state = tls.process_new_packets().map_err(|error| FrameError::Tls(error.to_string()))?;
            plain.resize(state.plaintext_bytes_to_read(), 0);
            if read == 0 || tls.reader().read_exact(&mut plain).is_err() {
                return Err(FrameError::Tls("the session has been closed".into()));
            }
            if self.stage == Stage::Encrypting && !tls.is_handshaking() {
                self.start_proving()?;
            }
            self.send(&[]);
            self.take_plain(&plain, &mut deliver)?;
        }
        Ok(())
    }

    fn hear<'a>(&mut self, bytes: &'a [u8]) -> &'a [u8] {
        let (own, rest) = bytes.split_at(bytes.len().min(self.handshake_needs()));
        self.heard.extend(own);
        rest
    }

    fn read_opening(&mut self) -> Result<(), FrameError> {
        if self.heard.iter().zip(MAGIC).any(|(&got, want)| got != want) {
            return Err(FrameError::Stranger);
        }
        if let Some(&[.., a, b, c, d]) = self.heard.first_chunk::<8>() {
            let (oldest, newest) = (u16::from_le_bytes([a, b]), u16::from_le_bytes([c, d]));
            if oldest > VERSION || newest < OLDEST_VERSION {
                return Err(FrameError::Version(oldest, newest));
            }
        }
        if self.heard.len() < OPENING {
            return Ok(());
        }
        match (self.key.is_some(), self.heard[8] & HAS_TOKEN != 0) {
            (true, false) => return Err(FrameError::PeerHasNoToken),
            (false, true) => return Err(FrameError::TokenNeeded),
            (false, false) => self.stage = Stage::Open,
            _ if (self.own[8] | self.heard[8]) & WANTS_TLS == 0 => self.start_proving()?,
            _ => {
                let tls = tls::start(self.dials).map_err(|error| FrameError::Tls(error.to_string()))?;
                (self.tls, self.stage) = (Some(Box::new(tls)), Stage::Encrypting);
                self.send(&[]);
            }
        }
        Ok(())
    }

    /// What the dialer's proof, or the acceptor's, is made of.
    fn transcript(&self, of_dialer: bool) -> Result<Vec<u8>, FrameError> {
        let (own, heard) = (&self.own[..], &self.heard[..OPENING]);
        let openings = if self.dials { [own, heard] } else { [heard, own] };
        let session =
            self.tls.as_ref().map(|tls| tls.export_keying_material([0; 32], b"EXPORTER-Channel-Binding", None));
        let session = session.transpose().map_err(|error| FrameError::Tls(error.to_string()))?.unwrap_or_default();
        Ok([&[self.purpose as u8, of_dialer.into()], openings[0], openings[1], &session].concat())
    }

    fn prove(&mut self) -> Result<(), FrameError> {
        let transcript = self.transcript(self.dials)?;
        self.key.as_ref().map(|key| hmac::sign(key, &transcript)).iter().for_each(|proof| self.send(proof.as_ref()));
        Ok(())
    }

    fn start_proving(&mut self) -> Result<(), FrameError> {
        self.stage = Stage::Proving;
        if self.dials { self.prove() } else { Ok(()) }
    }

    fn take_plain(&mut self, mut bytes: &[u8], deliver: &mut impl FnMut(&[u8])) -> Result<(), FrameError> {
        if self.stage == Stage::Proving {
            bytes = self.hear(bytes);
            if self.handshake_needs() == 0 {
                let transcript = self.transcript(!self.dials)?;
                if self.key.as_ref().is_none_or(|key| hmac::verify(key, &transcript, &self.heard[OPENING..]).is_err()) {
                    self.send(&[0; PROOF]);
                    return Err(FrameError::WrongToken);
                }
                if !self.dials {
                    self.prove()?;
                }
                self.stage = Stage::Open;
            }
        }
        if self.is_open() && !bytes.is_empty() {
            deliver(bytes);
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Token;

    fn security(token: &str, tls: bool) -> Security {
        Security { token: Token::new(token.as_bytes()), tls, insecure: false }
    }

    /// Each end's outcome after the dialer has tried to send "message", and all bytes that have travelled.
    fn talk(mut ends: [Channel; 2], piece: usize) -> ([Result<Vec<u8>, FrameError>; 2], Vec<u8>) {
        let (mut outcomes, mut seen, mut said) = ([Ok(Vec::new()), Ok(Vec::new())], Vec::new(), false);
        for from in [0, 1].repeat(6) {
            if ends[0].is_open() && !std::mem::replace(&mut said, true) {
                ends[0].send(b"message");
            }
            let bytes = std::mem::take(&mut ends[from].outgoing);
            for piece in bytes.chunks(piece) {
                if let Ok(got) = &mut outcomes[1 - from]
                    && let Err(error) = ends[1 - from].receive(piece, |plain| got.extend(plain))
                {
                    outcomes[1 - from] = Err(error);
                }
            }
            seen.extend(bytes);
        }
        (outcomes, seen)
    }

    fn pair(dialer: &Security, acceptor: &Security) -> [Channel; 2] {
        [Channel::dial(Purpose::Control, dialer), Channel::accept(Purpose::Control, acceptor)]
    }

    #[test]
    fn the_token_never_travels_and_either_end_can_ask_for_tls() {
        for (token, tls) in
            [("", [false; 2]), ("secret", [false; 2]), ("secret", [true, false]), ("secret", [false, true])]
        {
            for piece in [1, 7, 10_000] {
                let (outcomes, seen) =
                    talk(pair(&security(token, tls[0]), &security(&format!(" {token}\r\n"), tls[1])), piece);
                let shows = |text: &[u8]| seen.windows(text.len()).any(|window| window == text);
                assert_eq!(outcomes, [Ok(vec![]), Ok(b"message".into())]);
                assert_eq!((shows(b"secret"), shows(b"message")), (false, tls == [false; 2]));
                assert_eq!(seen[..8], *b"RKNT\x05\0\x05\0");
            }
        }
    }

    #[test]
    fn both_ends_learn_of_a_wrong_or_missing_token() {
        for tls in [false, true] {
            let outcomes = |dialer, acceptor| talk(pair(&security(dialer, tls), &security(acceptor, tls)), 64).0;
            assert_eq!(outcomes("a", "b"), [Err(FrameError::WrongToken), Err(FrameError::WrongToken)]);
            assert_eq!(outcomes("", "b"), [Err(FrameError::TokenNeeded), Err(FrameError::PeerHasNoToken)]);
        }
    }

    #[test]
    fn a_proof_serves_no_other_link_and_tls_cannot_be_switched_off_on_the_way() {
        let (plain, encrypted) = (security("secret", false), security("secret", true));
        let [mut dialer, mut acceptor] = pair(&plain, &plain);
        dialer.receive(&std::mem::take(&mut acceptor.outgoing), |_| {}).unwrap();
        assert_eq!(
            Channel::accept(Purpose::Control, &plain).receive(&dialer.outgoing, |_| {}),
            Err(FrameError::WrongToken)
        );

        let crossed = [Channel::dial(Purpose::Data, &plain), Channel::accept(Purpose::Control, &plain)];
        assert_eq!(talk(crossed, 64).0[1], Err(FrameError::WrongToken));

        let mut downgraded = pair(&plain, &encrypted);
        downgraded[1].outgoing[8] &= !WANTS_TLS;
        assert!(talk(downgraded, 64).0[1].is_err());
    }

    #[test]
    fn strangers_and_other_versions_are_told_from_their_first_bytes() {
        let hear = |bytes: &[u8]| Channel::accept(Purpose::Control, &Security::default()).receive(bytes, |_| {});
        assert_eq!(hear(b"G"), Err(FrameError::Stranger));
        assert_eq!(hear(b"RKNT\x07\0\x09\0"), Err(FrameError::Version(7, 9)));
        assert_eq!(hear(b"RKNT\x01\0\x09\0"), Ok(()));
        let refusal = hear(b"RKNT\x01\0\x01\0").unwrap_err().to_string();
        assert!(refusal.contains("versions 1 to 1, and this one 5 to 5"), "{refusal}");
        let refusal = hear(b"RKNT\x03\0\x03\0").unwrap_err().to_string();
        assert!(refusal.contains("versions 3 to 3, and this one 5 to 5"), "{refusal}");
    }
}
