//! The fuzz targets: everything that parses what a peer or a disk gives. None may panic, or allocate without bound.
//!
//! `fuzz/` runs them under libFuzzer, and a test runs them on mutations of valid inputs.

use reknit_protocol::{
    Channel, Decoder, Descriptor, Endpoint, MAX_TO_COORDINATOR, Profile, Purpose, Security, ToCoordinator, ToWorker,
    Token, ViewChange, WorkerId,
};
use reknit_worker::Manifest;

/// The first byte chooses the link's settings, and the size of the pieces in which the rest arrives.
pub fn frames(bytes: &[u8]) {
    let Some((&choice, bytes)) = bytes.split_first() else { return };
    let security =
        Security { token: Token::new(&b"secret"[..usize::from(choice & 1)]), tls: choice & 2 != 0, insecure: false };
    let mut channel = [Channel::accept, Channel::dial][usize::from(choice >> 2 & 1)](Purpose::Control, &security);
    let (mut up, mut down) = (Decoder::new(MAX_TO_COORDINATOR), Decoder::new(MAX_TO_COORDINATOR));
    for piece in bytes.chunks(1 + usize::from(choice >> 3).pow(2)) {
        if channel
            .receive(piece, |plain| [&mut up, &mut down].into_iter().for_each(|decoder| decoder.push(plain)))
            .is_err()
        {
            break;
        }
        while let Ok(Some(_)) = up.pop::<ToCoordinator>() {}
        while let Ok(Some(_)) = down.pop::<ToWorker>() {}
    }
    assert!(bytes.first_chunk().and_then(reknit_collectives::read_header).is_none_or(|size| size <= 129 << 10));
}

pub fn descriptors(bytes: &[u8]) {
    let one = postcard::from_bytes::<Descriptor>(bytes).ok().and_then(|descriptor| descriptor.checked_bytes().ok());
    assert!(one.max(reknit_collectives::read_outline(bytes)).is_none_or(|size| size <= Descriptor::MAX_BYTES));
}

/// A manifest's inner object, a line break, and a state's file. The object is given its right checksum.
pub fn manifests(bytes: &[u8]) {
    let _ = Manifest::parse(bytes);
    let (inner, state) = bytes.split_at(bytes.iter().position(|&byte| byte == b'\n').unwrap_or(0));
    for format in [1, 2] {
        let checksum = xxhash_rust::xxh3::xxh3_64(inner);
        let envelope = format!(r#"{{"format":{format},"checksum":"{checksum:016x}","checkpoint":"#);
        if let Ok(manifest) = Manifest::parse(&[envelope.as_bytes(), inner, b"}"].concat()) {
            let _ = manifest.unpack(state.get(1..).unwrap_or_default());
        }
    }
}

/// Valid inputs of the target `name`, to start from.
pub fn seeds(name: &str) -> Vec<Vec<u8>> {
    let opening = |flags: u8| [&[flags | 0x78][..], b"RKNT\x05\0\x05\0", &[flags], &[7; 32]].concat();
    match name {
        "frames" => {
            let mut plain = opening(0);
            reknit_protocol::encode(
                &ToCoordinator::Hello(reknit_protocol::Hello::new("job", reknit_protocol::Intent::Work)),
                &mut plain,
            );
            reknit_protocol::encode(&ToCoordinator::Probed(vec![(Default::default(), "refused".into())]), &mut plain);
            reknit_protocol::encode(&ToWorker::Plan(Default::default()), &mut plain);
            let endpoint = Endpoint { tcp: Some(([127, 0, 0, 1], 80).into()), local: None };
            let id = WorkerId { name: "w0".into(), incarnation: Default::default() };
            let added =
                vec![Profile { id, labels: [("zone".into(), "a".into())].into(), endpoint, replica: None }.into()];
            let change = ViewChange { id: Default::default(), removed: Default::default(), added };
            // Each decoder stops at its first error, so these follow no message that is meant for the other.
            let mut newer = opening(0);
            newer.extend(b"\x04\0\0\0\x82\x18\x63\x80"); // an unknown message
            newer.extend(b"\x08\0\0\0\x82\x04\x81\x9f\xa1\0\x60\xff"); // an unknown field, with nesting
            reknit_protocol::encode(&ToWorker::View(change.into()), &mut newer);
            let next = Some(Default::default());
            reknit_protocol::encode(
                &ToWorker::Verdict { attempt: Default::default(), committed: true, next },
                &mut newer,
            );
            let security = Security { token: Token::new(b"s"), tls: true, insecure: false };
            let mut dialer = Channel::dial(Purpose::Control, &security);
            dialer.receive(&opening(3)[1..], |_| {}).expect("that is an opening");
            vec![plain, newer, [opening(1), vec![0; 40]].concat(), [vec![0x7b], dialer.outgoing].concat()]
        }
        "descriptors" => {
            vec![b"\x02\x02\x03\x04".into(), b"\x03\x02\x02\0\x02\x02\x03\x04\0\x08\x01\x05\x02\0\0".into()]
        }
        _ => {
            let manifest = r#"{"job":"j","position":{"loop_number":0,"index":2},"settings":{},"bytes":68,"checksum":"0","tensors":{"w":{"dtype":"I16","shape":[2]}}}"#;
            let state =
                b"\n\x38\0\0\0\0\0\0\0{\"w\":{\"dtype\":\"I16\",\"shape\":[2],\"data_offsets\":[0,4]}}  \x01\0\x02\0";
            let entry =
                r#"{"name":"w","tensor":{"dtype":"I16","shape":[2]},"bytes":{"start":0,"end":4},"checksum":null}"#;
            let in_parts = format!(
                r#"{{"job":"j","position":{{"loop_number":0,"index":2}},"settings":{{}},"sharded":{{}},"parts":[{{"number":0,"bytes":68,"checksum":"0","entries":[{entry}]}}]}}"#
            );
            [manifest, &in_parts].map(|manifest| [manifest.as_bytes(), state].concat()).into()
        }
    }
}

/// Puts them where `cargo fuzz` looks, when it is run from the project's root.
pub fn write_seeds(name: &str) {
    for (number, seed) in seeds(name).into_iter().enumerate() {
        let _ = std::fs::write(format!("fuzz/corpus/{name}/seed-{number}"), seed);
    }
}
