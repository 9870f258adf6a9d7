//! Where a program calls a top-level loop from, which is what joiners and resumed jobs know that loop by.

/// Where a loop or a map is called from.
#[derive(Clone, Debug, Default)]
pub struct Site {
    /// The call path, with the rounds of the program's own `for` statements around it.
    pub name: String,
    /// The call path alone.
    pub path: String,
    /// Names those rounds. It begins with the name of each round that is around them.
    pub round: String,
    pub is_named: bool,
    /// Whether a branch can lead past the call, if that is known.
    pub is_in_branch: Option<bool>,
    /// Whether none can, and nothing can end those `for` statements early either.
    pub is_exhaustive: bool,
}

impl Site {
    pub fn named(name: &str) -> Site {
        Site { name: name.into(), path: name.into(), is_named: true, ..Site::default() }
    }
}
