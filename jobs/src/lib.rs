//! The jobs that are built into the `reknit` command. They use only the public worker API, as any program would.

pub mod bench;
pub mod coco;
pub mod train;
