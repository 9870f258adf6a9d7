//! The GPU of a process that has fixed groups.

use parking_lot::Mutex;
use reknit_collectives::{Gpu, Team};
use reknit_protocol::Member;
use reknit_worker::Result;

use crate::{allocator, exit};

/// The one GPU of this process. All groups share it, so that they have one launch order.
static GPU: Mutex<Option<&'static Gpu>> = Mutex::new(None);

pub fn open(index: u32) -> Result<&'static Gpu> {
    let mut slot = GPU.lock();
    if let Some(gpu) = *slot {
        return Ok(gpu);
    }
    let gpu: &Gpu = slot.insert(Box::leak(Box::new(Gpu::open(index)?)));
    allocator::install(gpu);
    exit::at_exit(|_| {
        gpu.close();
        Ok(())
    });
    Ok(gpu)
}

/// Stops the communicators of a group that has failed. An abort can wait for the idle ones of the node's other ranks.
pub fn stop_communicators(team: &Team) {
    let seats: Vec<_> = team.members().iter().map(Member::seat).collect();
    let own = seats[team.rank()];
    GPU.lock().iter().for_each(|gpu| gpu.retain(|seat| *seat == own || !seats.contains(seat)));
}
