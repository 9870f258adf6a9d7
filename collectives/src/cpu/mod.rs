//! The CPU backend: links over shared memory or TCP, and the algorithms that run on them.

mod acceptor;
mod all_reduce;
mod broadcast;
mod cursor;
mod exchange;
mod fault;
mod greeting;
mod handshake;
mod headers;
mod link;
mod link_table;
mod loan_costs;
mod loans;
mod mesh;
mod outbox;
mod reduce;
mod ring;
mod transport;
mod wire;

pub(crate) use all_reduce::{all_reduce, send_first_terms};
pub(crate) use broadcast::Broadcast;
pub(crate) use cursor::Cursor;
pub(crate) use exchange::{HEAD_START, exchange, send_first_bytes};
pub use handshake::LinkRules;
pub(crate) use headers::{Headers, gather_headers};
pub use mesh::Mesh;
pub(crate) use reduce::reduce_scatter;
pub use transport::{Transport, read_header};
pub(crate) use wire::Wire;
