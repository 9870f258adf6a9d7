//! The versions of the protocol that this build speaks. New fields, variants and messages do not change them.

/// The newest version of the wire protocol that this build speaks.
pub const VERSION: u16 = 5;
pub(crate) const OLDEST_VERSION: u16 = 5;
