//! A stand-in for `libcuda.so.1` and `libnccl.so.2`, for tests on machines without a GPU.
//!
//! It moves real data between processes, and is strict where the real ones would be silently wrong. Device addresses
//! are not valid on the host, streams run on threads of their own, and a kernel whose peer is gone hangs until it is
//! aborted. Breaking a rule prints `VIOLATION` and aborts the process.
//!
//! With `REKNIT_DOUBLE_HOST_MEMORY=1`, device addresses are host pointers, and an address that the double did not
//! allocate is taken to be the caller's own memory, such as a CPU tensor. The legacy stream (handle 1, or 0) then stands
//! for the CPU: its work is done before the call returns, so its events have passed at once, and making it wait for an
//! event blocks the caller. Created streams stay asynchronous.
//!
//! Nothing starts before the first call, so a process may fork until then.
//!
//! | variable | effect |
//! | --- | --- |
//! | `REKNIT_DOUBLE_HOST_MEMORY` | 1 for host memory, as above |
//! | `DOUBLE_GPUS` | how many GPUs there are; 8 by default |
//! | `DOUBLE_NCCL` | the version code; 22809 by default |
//! | `DOUBLE_DIE_IN_KERNEL` | the process is killed in the middle of its NCCL kernel of this number, from 1 |
//! | `DOUBLE_HANG_ONCE` | a path; the first abort or revoke to remove that file never returns |
//! | `DOUBLE_FAIL_INIT` | every communicator fails to start |
#![allow(non_snake_case, clippy::missing_safety_doc, clippy::too_many_arguments, clippy::macro_metavars_in_unsafe)]

mod cuda;
mod memory;
mod nccl;
mod ptx;
mod transfers;

fn setting(name: &str) -> Option<i32> {
    std::env::var(name).ok()?.parse().ok()
}

#[macro_export]
macro_rules! rule {
    ($holds:expr, $($text:tt)+) => {
        if !$holds {
            eprintln!("VIOLATION: {}", format!($($text)+));
            std::process::abort();
        }
    };
}
