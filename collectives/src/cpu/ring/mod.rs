//! The all-reduce across hosts: inside each host first, and then round a ring of hosts.
//!
//! The buffer's pieces are dealt out to as many rings as the smallest host has workers. Each ring has one *leader* on
//! every host. A leader reduces its host's terms for a piece, with the partial result from the host before, and passes
//! that on. The last host finishes the piece. The result goes round the ring, and from each leader to its host's other
//! workers. So each of H hosts sends 2(H-1)/H of the buffer, and a worker uses two links that leave its host.
//!
//! One worker finishes each piece, so all get the same bytes. Partial results are never kept in the output.

mod pipeline;
mod schedule;
mod stages;

pub(super) use pipeline::{all_reduce, send_first_terms};
