//! The names of a device and of a stream on it.

use std::fmt;
use std::str::FromStr;

/// Where a worker computes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Device {
    #[default]
    Cpu,
    Cuda(u32),
}

impl fmt::Display for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Device::Cpu => f.write_str("cpu"),
            Device::Cuda(index) => write!(f, "cuda:{index}"),
        }
    }
}

impl FromStr for Device {
    type Err = String;

    fn from_str(text: &str) -> Result<Device, String> {
        let cuda = text.strip_prefix("cuda:").and_then(|index| index.parse().ok()).map(Device::Cuda);
        cuda.or((text == "cpu").then_some(Device::Cpu)).ok_or_else(|| "expected cpu or cuda:N".into())
    }
}

/// A GPU's queue of work, by its raw CUDA handle. The default is the default stream.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Stream(pub usize);
