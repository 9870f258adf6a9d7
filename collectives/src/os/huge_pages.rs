//! Transparent huge pages.
#![allow(unsafe_code)]

use rustix::mm::{Advice, madvise};

/// Asks for huge pages behind a large new buffer, which makes its first write several times faster.
pub(crate) fn prefer_huge_pages(buffer: &mut [u8]) {
    const HUGE: usize = 2 << 20;
    if buffer.len() >= 2 * HUGE {
        let skip = buffer.as_ptr().align_offset(HUGE);
        let aligned = &mut buffer[skip..];
        // SAFETY: the range is inside `buffer`, and the advice changes none of its contents.
        let _ = unsafe { madvise(aligned.as_mut_ptr().cast(), aligned.len() / HUGE * HUGE, Advice::LinuxHugepage) };
    }
}
