//! Device memory. It exists from its allocation to its release in the order of their streams.
#![allow(unsafe_code)]

use std::collections::BTreeMap;
use std::sync::LazyLock;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};

use parking_lot::Mutex;

use crate::{rule, setting};

const ALIGNMENT: usize = 512;
/// What new memory holds, so that code which expects zeros is found out.
const UNWRITTEN: u8 = 0xab;

/// The allocations that exist, by address.
static BLOCKS: Mutex<BTreeMap<u64, Block>> = Mutex::new(BTreeMap::new());

/// Whether device addresses are host pointers.
pub fn is_host_memory() -> bool {
    static CHOSEN: LazyLock<bool> = LazyLock::new(|| setting("REKNIT_DOUBLE_HOST_MEMORY") == Some(1));
    *CHOSEN
}

pub struct Block {
    address: u64,
    /// The block is the part of these from `padding` on.
    bytes: Vec<u8>,
    padding: usize,
}

impl Block {
    /// A block that has an address and cannot be used yet. Outside host memory, no address is given out twice.
    pub fn new(len: usize) -> Block {
        static NEXT: AtomicU64 = AtomicU64::new(1 << 56);
        let mut bytes = vec![UNWRITTEN; len + ALIGNMENT];
        let padding = bytes.as_ptr().align_offset(ALIGNMENT);
        let address = match is_host_memory() {
            true => bytes.as_mut_ptr() as u64 + padding as u64,
            false => NEXT.fetch_add(bytes.len().next_multiple_of(ALIGNMENT) as u64, SeqCst),
        };
        bytes.truncate(padding + len);
        Block { address, bytes, padding }
    }

    pub fn address(&self) -> u64 {
        self.address
    }

    pub fn make_usable(self) {
        BLOCKS.lock().insert(self.address, self);
    }
}

pub fn release(address: u64) {
    rule!(BLOCKS.lock().remove(&address).is_some(), "{address:#x} is freed before it exists");
}

pub fn with_memory<T>(address: u64, len: usize, action: impl FnOnce(&mut [u8]) -> T) -> T {
    let mut blocks = BLOCKS.lock();
    let block = blocks.range_mut(..=address).next_back();
    let rest = block.and_then(|(start, block)| block.bytes.get_mut(block.padding + (address - start) as usize..));
    if is_host_memory() && rest.as_ref().is_none_or(|rest| rest.is_empty()) {
        rule!(address != 0 || len == 0, "{len} bytes at the null address");
        return action(if len == 0 { &mut [] } else { unsafe { std::slice::from_raw_parts_mut(address as _, len) } });
    }
    let bytes = rest.and_then(|rest| rest.get_mut(..len));
    rule!(bytes.is_some(), "{len} bytes at {address:#x} are not allocated at this point of the stream");
    action(bytes.unwrap())
}

pub fn read(address: u64, len: usize) -> Vec<u8> {
    with_memory(address, len, |bytes| bytes.to_vec())
}

pub fn write(address: u64, bytes: &[u8]) {
    with_memory(address, bytes.len(), |memory| memory.copy_from_slice(bytes));
}
