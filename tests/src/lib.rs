//! What Reknit's tests and benchmarks run on: real processes, real etcd, and a simulation of the cores.

pub mod chaos;
mod cluster;
mod etcd;
pub mod fuzz;
mod http;
mod meshes;
mod process;
pub mod sim;
mod threads;

pub use cluster::{Cluster, TEXT};
pub use etcd::{Etcd, Gateway};
pub use http::http_get;
pub use meshes::{meshes, on_each, patient};
pub use process::{PATIENCE, Process, eventually, is_running};
pub use threads::Threads;
