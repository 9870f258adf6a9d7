//! The CPU backend: links over shared memory or TCP, and the algorithms that run on them.

mod acceptor;
mod fault;
mod greeting;
mod handshake;
mod headers;
mod link;
mod link_table;
mod mesh;
mod moves;
mod reduce;
mod transport;
mod wire;

pub use handshake::LinkRules;
pub(crate) use headers::{Headers, gather_headers};
pub use mesh::Mesh;
pub(crate) use moves::{Broadcast, Cursor, HEAD_START, exchange, send_first_bytes};
pub(crate) use reduce::{all_reduce, reduce_scatter, send_first_terms};
pub use transport::{Transport, read_header};
pub(crate) use wire::Wire;
