//! A stand-in for `libcuda.so.1` and `libnccl.so.2`, for tests on machines without a GPU.
//!
//! It moves real data between processes, and is strict where the real ones would be silently wrong. Device addresses
//! are not valid on the host, streams run on threads of their own, and a kernel whose peer is gone hangs until it is
//! aborted. Nothing starts before the first call, so a process may fork until then.
//!
//! Breaking a rule prints `VIOLATION` and aborts the process. Among the rules: no context on a second GPU, no use of a
//! communicator during or after its abort, no revoke while a call is in progress, and no NCCL call after NCCL's exit
//! handler.
//!
//! # Host memory
//!
//! With `REKNIT_DOUBLE_HOST_MEMORY=1`, device addresses are host pointers, and an address that the double did not
//! allocate is taken to be the caller's own memory, such as a CPU tensor. The legacy stream (handle 1, or 0) then stands
//! for the CPU: its work is done before the call returns, so its events have passed at once, and making it wait for an
//! event blocks the caller. Created streams stay asynchronous.
//!
//! # Settings
//!
//! | variable | effect |
//! | --- | --- |
//! | `REKNIT_DOUBLE_HOST_MEMORY` | 1 for host memory, as above |
//! | `DOUBLE_REPORTS` | a folder for the counters, as below |
//! | `DOUBLE_GPUS` | how many GPUs there are; 8 by default |
//! | `DOUBLE_MEMORY` | how many bytes can be allocated at a time; 4 GiB by default |
//! | `DOUBLE_ALLOCATE_MS` | how long an allocation takes on its stream, before which its memory must not be used |
//! | `DOUBLE_KERNEL_MS` | how long each of NCCL's kernels waits before it moves any data |
//! | `DOUBLE_NCCL` | the version code; 22809 by default |
//! | `DOUBLE_FAIL_INIT` | every communicator fails to start |
//! | `DOUBLE_STALL_INIT` | a communicator does not connect to its other ranks |
//! | `DOUBLE_PROXY_MS` | how long an abort or a revoke waits for the proxy thread; 20 by default, and up to 500 in NCCL |
//! | `DOUBLE_HOLD_ABORTS_UNTIL` | aborts stop kernels, but return only once the process has made this many communicators |
//! | `DOUBLE_HANG_ONCE` | a path; in the process that removes that file, aborts and revokes never stop a kernel or return |
//! | `NCCL_HOSTID` | ranks with different values use the network, and ranks with the same value may not share a GPU |
//! | `NCCL_DEBUG`, `NCCL_DEBUG_FILE` | any level turns the log on. It goes to stdout, or to the file, in whose name `%h` and `%p` are replaced |
//!
//! Each group of NCCL calls is one kernel. These settings take the number of a kernel in its process, from 1.
//!
//! | variable | effect |
//! | --- | --- |
//! | `DOUBLE_DIE_IN_KERNEL` | the process is killed in it, having served every peer but the rank before its own |
//! | `DOUBLE_STALL_BEFORE_KERNEL` | its call stays in progress until an abort has begun, and then still launches it |
//! | `DOUBLE_STALL_IN_KERNEL` | it sends nothing until it is broken off |
//! | `DOUBLE_GARBAGE_IN_KERNEL` | it sends garbage, and then runs until it is broken off |
//! | `DOUBLE_FAIL_IN_KERNEL` | it meets a network error: it sends garbage, sets the async error, and ends |
//! | `DOUBLE_LOAD_BEFORE_KERNEL` | torch begins to load a kernel during its first call, which therefore blocks |
//! | `DOUBLE_LOAD_AFTER_KERNEL` | torch begins to load a kernel as soon as it is on the stream |
//!
//! # Counters
//!
//! A process appends a line `NAME VALUE` for each change to the file `$DOUBLE_REPORTS/$REKNIT_NAME.PID`, and a line
//! `VIOLATION: ...` for a broken rule. A counter without a line is 0.
//!
//! | counter | what it counts |
//! | --- | --- |
//! | `host_waits` | calls that wait for a stream |
//! | `torch_loads` | loads that stand for torch's, once they have the context's lock |
//! | `bytes_allocated`, `peak_bytes`, `allocations_refused` | the memory pool's use |
//! | `pool_remaps` | allocations that had to map memory which the pool had given back |
//! | `group_calls`, `groups_stalled` | groups of NCCL calls, each of which starts a thread, and those that a setting has stalled |
//! | `unaligned_calls` | NCCL calls with a buffer that is not aligned to 16 bytes |
//! | `communicators_made`, `aborts_begun`, `communicators_aborted`, `revokes` | each also by its workers, as in `communicators_made:w0,w2` |
//! | `communicators_alive` | those that have been begun, and whose abort has not returned |
//! | `async_errors` | communicators that have met an error |
//! | `kernels_ended` | the groups whose kernels have left the GPU |
//! | `kernels_broken_off` | NCCL kernels that the abort flag has ended |
//! | `kernels_given_garbage` | NCCL kernels that have ended as if well, with garbage from a peer |
//! | `mismatched_kernels` | NCCL kernels that have met another call than their own |
//! | `exit_handlers` | runs of NCCL's exit handler |
#![deny(unsafe_code)]
#![allow(non_snake_case, clippy::missing_safety_doc, clippy::too_many_arguments, clippy::macro_metavars_in_unsafe)]

mod communicator;
mod context;
mod cuda;
mod kernel;
mod links;
mod log;
mod memory;
mod nccl;
mod pool;
mod ptx;
mod report;
mod streams;
mod transfers;

use std::time::Duration;

fn setting(name: &str) -> Option<u64> {
    std::env::var(name).ok()?.parse().ok()
}

fn wait_until(mut holds: impl FnMut() -> bool) {
    let mut pause = Duration::from_micros(50);
    while !holds() {
        std::thread::sleep(pause);
        pause = (pause + pause / 8).min(Duration::from_millis(2));
    }
}

#[macro_export]
macro_rules! rule {
    ($holds:expr, $($text:tt)+) => {
        if !$holds {
            $crate::violation(&format!($($text)+));
        }
    };
}

pub use report::violation;

/// Exports functions that return 0 unless they say otherwise. Each begins with a call of `$first` with its name.
#[macro_export]
macro_rules! export {
    (first $first:expr; $($name:ident($($argument:ident: $type:ty),*) $body:block)+) => {
        $(#[unsafe(no_mangle)]
        #[allow(unused_unsafe, unreachable_code)]
        pub unsafe extern "C" fn $name($($argument: $type),*) -> i32 {
            $first(stringify!($name));
            unsafe { $body };
            0
        })+
    };
}
