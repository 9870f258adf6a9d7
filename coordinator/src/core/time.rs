//! The core never reads a clock. It is told the time.

/// Time since any fixed moment.
pub type Time = std::time::Duration;
