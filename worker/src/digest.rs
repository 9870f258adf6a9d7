//! The hash by which workers compare plain data.

/// A hash of `value` that is the same on every worker.
pub(crate) fn digest(value: &impl serde::Serialize) -> u64 {
    xxhash_rust::xxh3::xxh3_64(&postcard::to_stdvec(value).expect("plain data always serialises into a vector"))
}
