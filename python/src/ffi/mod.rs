//! Memory that Python owns, and the C interfaces of NumPy, DLPack and libc. All of the crate's `unsafe` code is here.
//!
//! It trusts the addresses and lengths that the `reknit` package reads from arrays and tensors.
#![allow(unsafe_code)]

pub mod arguments;
pub mod array;
pub mod c_runtime;
pub mod dlpack;
pub mod homes;
pub mod numpy;
pub mod plain;
pub mod weights;
