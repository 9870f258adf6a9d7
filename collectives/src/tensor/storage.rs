//! Owned bytes, aligned for every dtype.

use std::ops::{Deref, DerefMut};

use crate::{Error, Result};

const WORD: usize = size_of::<u128>();

#[derive(Clone, Debug, Default)]
pub struct Storage {
    words: Vec<u128>,
    len: usize,
}

impl Storage {
    /// Fails, rather than ending the process, when the memory cannot be had.
    pub fn zeroed(len: usize) -> Result<Storage> {
        let mut words = bytemuck::try_zeroed_vec(len.div_ceil(WORD))
            .map_err(|()| Error::Invalid(format!("there is not enough memory for {len} bytes")))?;
        crate::os::prefer_huge_pages(bytemuck::cast_slice_mut(&mut words));
        Ok(Storage { words, len })
    }

    pub(crate) fn with_capacity(len: usize) -> Storage {
        Storage { words: Vec::with_capacity(len.div_ceil(WORD)), len: 0 }
    }

    pub(crate) fn extend(&mut self, bytes: &[u8]) {
        let start = self.len;
        self.len += bytes.len();
        self.words.resize(self.len.div_ceil(WORD), 0);
        self[start..].copy_from_slice(bytes);
    }

    /// Replaces the contents, and returns them.
    pub(crate) fn set(&mut self, bytes: &[u8]) -> &[u8] {
        self.len = 0;
        self.extend(bytes);
        self
    }

    /// Pads with zeros, so that what is appended next is aligned.
    pub(crate) fn align(&mut self) {
        self.len = self.words.len() * WORD;
    }
}

impl From<&[u8]> for Storage {
    fn from(bytes: &[u8]) -> Storage {
        let mut storage = Storage::default();
        storage.extend(bytes);
        storage
    }
}

impl Deref for Storage {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &bytemuck::cast_slice(&self.words)[..self.len]
    }
}

impl DerefMut for Storage {
    fn deref_mut(&mut self) -> &mut [u8] {
        &mut bytemuck::cast_slice_mut(&mut self.words)[..self.len]
    }
}

impl AsRef<[u8]> for Storage {
    fn as_ref(&self) -> &[u8] {
        self
    }
}
