//! One checkpoint: a folder with the state as safetensors, and a manifest.
//!
//! The manifest is `{"format": 1, "checksum": …, "checkpoint": {…}}`. Its checksum is the XXH3 of the inner object's
//! text, and that object has the XXH3 of the state's file. Dtypes that safetensors lacks are stored as bytes.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::path::Path;

use reknit_collectives::{DType, Descriptor, Tensor};
use safetensors::tensor::{Dtype, TensorView};
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;
use xxhash_rust::xxh3::{Xxh3, xxh3_64};

use super::origin::Origin;
use crate::state::tensors::Tensors;

const FORMAT: u32 = 1;
const MANIFEST: &str = "manifest.json";
const STATE: &str = "state.safetensors";
const LONGEST_MANIFEST: u64 = 64 << 20;

#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub struct Manifest {
    #[serde(flatten)]
    pub origin: Origin,
    bytes: u64,
    checksum: String,
    tensors: BTreeMap<String, Descriptor>,
}

#[derive(Serialize, Deserialize)]
struct Envelope<'a> {
    format: u32,
    checksum: String,
    #[serde(borrow)]
    checkpoint: &'a RawValue,
}

#[derive(Debug, thiserror::Error)]
pub enum Unreadable {
    #[error("it is damaged: {0}")]
    Damaged(String),
    /// An older checkpoint must not stand in for one of these.
    #[error("it has format {0}, and this version of Reknit reads {FORMAT}; upgrade Reknit")]
    Newer(u32),
    /// It may be whole, so an older checkpoint must not stand in for it.
    #[error("cannot read {0}: {1}")]
    Withheld(&'static str, io::Error),
}

fn damaged(file: &str, problem: impl std::fmt::Display) -> Unreadable {
    Unreadable::Damaged(format!("{file}: {problem}"))
}

fn unread(file: &'static str, error: io::Error) -> Unreadable {
    use io::ErrorKind::{IsADirectory, NotADirectory, NotFound};
    match error.kind() {
        NotFound | IsADirectory | NotADirectory => damaged(file, error),
        _ => Unreadable::Withheld(file, error),
    }
}

fn hex(checksum: u64) -> String {
    format!("{checksum:016x}")
}

fn stored_as(dtype: DType) -> Option<Dtype> {
    use DType::*;
    let floats = [(F16, Dtype::F16), (BF16, Dtype::BF16), (F32, Dtype::F32), (F64, Dtype::F64)];
    let signed = [(I8, Dtype::I8), (I16, Dtype::I16), (I32, Dtype::I32), (I64, Dtype::I64)];
    let unsigned = [(U8, Dtype::U8), (U16, Dtype::U16), (U32, Dtype::U32), (U64, Dtype::U64)];
    let others = [(Bool, Dtype::BOOL), (F8E4M3, Dtype::F8_E4M3), (F8E5M2, Dtype::F8_E5M2), (Complex64, Dtype::C64)];
    [floats, signed, unsigned, others].into_iter().flatten().find(|(own, _)| *own == dtype).map(|(_, stored)| stored)
}

/// A file's length and checksum.
fn measure(path: &Path) -> io::Result<(u64, String)> {
    let (mut file, mut buffer, mut hasher, mut bytes) = (File::open(path)?, vec![0; 1 << 18], Xxh3::new(), 0);
    while let read @ 1.. = file.read(&mut buffer)? {
        hasher.update(&buffer[..read]);
        bytes += read as u64;
    }
    Ok((bytes, hex(hasher.digest())))
}

/// Fills the empty `folder`, and syncs it. The tensors are contiguous and on the host.
pub fn write(folder: &Path, origin: Origin, tensors: &Tensors) -> io::Result<()> {
    let views = tensors.iter().map(|(name, tensor)| {
        let bytes = tensor.as_bytes().unwrap_or_default();
        let (dtype, shape) =
            stored_as(tensor.dtype()).map_or((Dtype::U8, vec![bytes.len()]), |dtype| (dtype, tensor.shape().into()));
        Ok((name, TensorView::new(dtype, shape, bytes).map_err(io::Error::other)?))
    });
    let state = folder.join(STATE);
    safetensors::serialize_to_file(views.collect::<io::Result<Vec<_>>>()?, None, &state).map_err(
        |error| match error {
            safetensors::SafeTensorError::IoError(error) => error,
            other => io::Error::other(other),
        },
    )?;
    File::open(&state)?.sync_all()?;

    let (bytes, checksum) = measure(&state)?;
    let tensors = tensors.iter().map(|(name, tensor)| (name.clone(), tensor.descriptor().clone())).collect();
    let checkpoint = serde_json::value::to_raw_value(&Manifest { origin, bytes, checksum, tensors })?;
    let envelope =
        Envelope { format: FORMAT, checksum: hex(xxh3_64(checkpoint.get().as_bytes())), checkpoint: &checkpoint };
    let mut file = File::create(folder.join(MANIFEST))?;
    file.write_all((serde_json::to_string(&envelope)? + "\n").as_bytes())?;
    file.sync_all()?;
    File::open(folder)?.sync_all()
}

impl Manifest {
    pub fn parse(text: &[u8]) -> Result<Manifest, Unreadable> {
        #[derive(Deserialize)]
        struct Versioned {
            format: u32,
        }
        let text = text.strip_prefix("\u{feff}".as_bytes()).unwrap_or(text);
        let invalid = |error| damaged(MANIFEST, error);
        match serde_json::from_slice::<Versioned>(text).map_err(invalid)?.format {
            FORMAT => {}
            0 => return Err(damaged(MANIFEST, "it has format 0")),
            newer => return Err(Unreadable::Newer(newer)),
        }
        let Envelope { checksum, checkpoint, .. } = serde_json::from_slice(text).map_err(invalid)?;
        if checksum != hex(xxh3_64(checkpoint.get().as_bytes())) {
            return Err(damaged(MANIFEST, "its checksum is wrong"));
        }
        serde_json::from_str(checkpoint.get()).map_err(invalid)
    }

    pub fn read(folder: &Path) -> Result<Manifest, Unreadable> {
        let mut text = Vec::new();
        let read =
            File::open(folder.join(MANIFEST)).and_then(|file| file.take(LONGEST_MANIFEST).read_to_end(&mut text));
        read.map_err(|error| unread(MANIFEST, error)).and_then(|_| Manifest::parse(&text))
    }

    pub fn is_in(folder: &Path) -> bool {
        folder.join(MANIFEST).exists()
    }

    fn compare(&self, (bytes, checksum): (u64, String)) -> Result<(), Unreadable> {
        match (bytes == self.bytes, checksum == self.checksum) {
            (false, _) => Err(damaged(STATE, format!("it has {bytes} bytes, and should have {}", self.bytes))),
            (_, false) => Err(damaged(STATE, "its checksum is wrong")),
            _ => Ok(()),
        }
    }

    /// Checks the state's file without keeping it.
    pub fn verify(&self, folder: &Path) -> Result<(), Unreadable> {
        self.compare(measure(&folder.join(STATE)).map_err(|error| unread(STATE, error))?)
    }

    pub fn load(&self, folder: &Path) -> Result<Tensors, Unreadable> {
        let bytes = fs::read(folder.join(STATE)).map_err(|error| unread(STATE, error))?;
        self.compare((bytes.len() as u64, hex(xxh3_64(&bytes))))?;
        self.unpack(&bytes)
    }

    pub fn unpack(&self, bytes: &[u8]) -> Result<Tensors, Unreadable> {
        let file = safetensors::SafeTensors::deserialize(bytes).map_err(|error| damaged(STATE, error))?;
        let unpack = |(name, descriptor): (&String, &Descriptor)| {
            let data = file.tensor(name).map_err(|error| damaged(STATE, error))?.data();
            if descriptor.checked_bytes() != Ok(data.len()) {
                return Err(damaged(STATE, format!("{name} is not {descriptor}")));
            }
            let tensor = Tensor::from(data).copied().and_then(|aligned| aligned.part(0, descriptor.clone()));
            Ok((name.clone(), tensor.map_err(|error| damaged(STATE, error))?))
        };
        self.tensors.iter().map(unpack).collect()
    }
}

#[cfg(test)]
mod tests {
    use reknit_protocol::Position;

    use super::*;

    /// These bytes are what users have on their disks.
    #[test]
    fn format_1_opens() {
        let manifest = concat!(
            r#"{"format":1,"checksum":"d62479639b5349da","checkpoint":"#,
            r#"{"job":"lm","position":{"loop_number":1,"index":20},"settings":{"seed":"0"},"#,
            r#""bytes":68,"checksum":"a828acf4926f8754","tensors":{"w":{"dtype":"I16","shape":[2]}}}}"#
        );
        let state = b"\x38\0\0\0\0\0\0\0{\"w\":{\"dtype\":\"I16\",\"shape\":[2],\"data_offsets\":[0,4]}}  \x01\0\x02\0";
        let manifest = Manifest::parse(manifest.as_bytes()).unwrap();
        manifest.compare((state.len() as u64, hex(xxh3_64(state)))).unwrap();
        assert_eq!(manifest.origin.position, Position { loop_number: 1, index: 20 });
        assert_eq!(manifest.unpack(state).unwrap()["w"].to_vec::<i16>().unwrap(), [1, 2]);
    }

    #[test]
    fn a_newer_format_is_not_taken_for_damage() {
        assert!(matches!(Manifest::parse(br#"{"format": 2}"#), Err(Unreadable::Newer(2))));
    }
}
