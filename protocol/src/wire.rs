//! Encodings of the field types that `minicbor` does not cover, or encodes in a way that does not suit the protocol.
//!
//! A field names one in its `#[cbor(with = "…")]`. An `Arc` leaves no trace in the bytes.

use std::sync::Arc;

use minicbor::decode::Error;
use minicbor::encode::Write;
use minicbor::{Decode, Decoder, Encode, Encoder};

type Written<W> = Result<(), minicbor::encode::Error<<W as Write>::Error>>;

/// For an `Option` of a type that has an enum somewhere inside. Without this, `minicbor` answers an unknown variant at
/// any depth by making the whole field `None`.
pub fn strictly<'b, C, T: Decode<'b, C>>(input: &mut Decoder<'b>, context: &mut C) -> Result<T, Error> {
    T::decode(input, context).map_err(|error| if error.is_unknown_variant() { Error::custom(error) } else { error })
}

/// The error that names an unknown variant, if that is why decoding failed. [`strictly`] wraps it in another.
pub fn unknown_variant(error: &Error) -> Option<&Error> {
    let cause = std::error::Error::source(error).and_then(|cause| cause.downcast_ref::<Error>());
    Some(cause.unwrap_or(error)).filter(|error| error.is_unknown_variant())
}

pub mod arc {
    use super::*;

    pub fn encode<C, T: Encode<C>, W: Write>(value: &Arc<T>, out: &mut Encoder<W>, context: &mut C) -> Written<W> {
        T::encode(value, out, context)
    }

    pub fn decode<'b, C, T: Decode<'b, C>>(input: &mut Decoder<'b>, context: &mut C) -> Result<Arc<T>, Error> {
        T::decode(input, context).map(Arc::new)
    }
}

pub mod optional_arc {
    use super::*;

    pub fn encode<C, T: Encode<C>, W: Write>(
        value: &Option<Arc<T>>,
        out: &mut Encoder<W>,
        context: &mut C,
    ) -> Written<W> {
        value.as_deref().encode(out, context)
    }

    pub fn decode<'b, C, T: Decode<'b, C>>(input: &mut Decoder<'b>, context: &mut C) -> Result<Option<Arc<T>>, Error> {
        strictly(input, context).map(|value: Option<T>| value.map(Arc::new))
    }
}

pub mod arcs {
    use super::*;

    pub fn encode<C, T: Encode<C>, W: Write>(values: &[Arc<T>], out: &mut Encoder<W>, context: &mut C) -> Written<W> {
        out.array(values.len() as u64)?;
        values.iter().try_for_each(|value| T::encode(value, out, context))
    }

    pub fn decode<'b, C, T: Decode<'b, C>>(input: &mut Decoder<'b>, context: &mut C) -> Result<Vec<Arc<T>>, Error> {
        input.array_iter_with(context)?.map(|value| value.map(Arc::new)).collect()
    }
}

pub mod arc_str {
    use super::*;

    pub fn encode<C, W: Write>(text: &str, out: &mut Encoder<W>, _: &mut C) -> Written<W> {
        out.str(text)?.ok()
    }

    pub fn decode<C>(input: &mut Decoder<'_>, _: &mut C) -> Result<Arc<str>, Error> {
        input.str().map(Arc::from)
    }
}

pub mod optional_arc_str {
    use super::*;

    pub fn encode<C, W: Write>(text: &Option<Arc<str>>, out: &mut Encoder<W>, context: &mut C) -> Written<W> {
        text.as_deref().encode(out, context)
    }

    pub fn decode<C>(input: &mut Decoder<'_>, _: &mut C) -> Result<Option<Arc<str>>, Error> {
        input.decode().map(|text: Option<&str>| text.map(Arc::from))
    }
}

/// A duration as one number, where `minicbor` writes an array of two. Every vote has four of them.
pub mod nanoseconds {
    use std::time::Duration;

    use super::*;

    pub fn encode<C, W: Write>(time: &Duration, out: &mut Encoder<W>, _: &mut C) -> Written<W> {
        out.u64(time.as_nanos().try_into().unwrap_or(u64::MAX))?.ok()
    }

    pub fn decode<C>(input: &mut Decoder<'_>, _: &mut C) -> Result<Duration, Error> {
        input.u64().map(Duration::from_nanos)
    }
}

/// One byte string: the 4 or 16 bytes of the IP address, and the port in big-endian. `minicbor`'s own form is four bytes
/// longer, and every founder of a job is sent the address of every other.
pub mod optional_address {
    use std::net::{IpAddr, SocketAddr};

    use minicbor::bytes::ByteSlice;

    use super::*;

    pub fn encode<C, W: Write>(address: &Option<SocketAddr>, out: &mut Encoder<W>, _: &mut C) -> Written<W> {
        let Some(address) = address else { return out.null()?.ok() };
        let ip: &[u8] = match address.ip() {
            IpAddr::V4(ip) => &ip.octets(),
            IpAddr::V6(ip) => &ip.octets(),
        };
        let mut bytes = [0; 18];
        bytes[..ip.len()].copy_from_slice(ip);
        bytes[ip.len()..][..2].copy_from_slice(&address.port().to_be_bytes());
        out.bytes(&bytes[..ip.len() + 2])?.ok()
    }

    pub fn decode<C>(input: &mut Decoder<'_>, _: &mut C) -> Result<Option<SocketAddr>, Error> {
        let parse = |bytes: &ByteSlice| {
            let (ip, port) = bytes.split_last_chunk()?;
            let ip = <[u8; 4]>::try_from(ip).map(IpAddr::from).or(<[u8; 16]>::try_from(ip).map(IpAddr::from)).ok()?;
            Some(SocketAddr::new(ip, u16::from_be_bytes(*port)))
        };
        let bytes: Option<&ByteSlice> = input.decode()?;
        bytes.map(|bytes| parse(bytes).ok_or_else(|| Error::message("an address has 6 or 18 bytes"))).transpose()
    }
}
