//! What a worker tells its leader for the status page alone.

use reknit_protocol::{MAX_SHOWN_GROUPS, ToCoordinator, Trouble};

use super::timers::Time;

/// The facts as the driver finds them.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct News {
    /// The names of the subgroups that this worker is in.
    pub groups: Vec<String>,
    /// When it last wrote a checkpoint.
    pub checkpoint_written: Option<Time>,
    /// Why its last write of a checkpoint has failed, if it has.
    pub checkpoint_failure: Option<String>,
}

#[derive(Debug, Default, PartialEq)]
struct Told {
    groups: Vec<String>,
    checkpoint_written: Option<Time>,
    trouble: Option<Trouble>,
}

#[derive(Debug, Default)]
pub struct Reporter {
    told: Told,
    /// The error for a checkpoint directory that hangs.
    hang: Option<String>,
}

impl Reporter {
    /// Gives the error if the directory was not hanging before.
    pub fn set_hang(&mut self, hang: Option<String>) -> Option<&str> {
        let is_new = std::mem::replace(&mut self.hang, hang).is_none();
        self.hang.as_deref().filter(|_| is_new)
    }

    /// A new leader has been told nothing.
    pub fn start_over(&mut self) {
        self.told = Told::default();
    }

    /// The message for the leader, if anything has changed since the last one.
    pub fn report(&mut self, news: News, now: Time) -> Option<ToCoordinator> {
        let News { mut groups, checkpoint_written, checkpoint_failure } = news;
        groups.truncate(MAX_SHOWN_GROUPS);
        let trouble = self.hang.clone().map(Trouble::Hung).or(checkpoint_failure.map(Trouble::Error));
        let latest = Told { groups, checkpoint_written, trouble };
        if latest == self.told {
            return None;
        }
        let checkpoint_age = checkpoint_written.map(|written| now.saturating_sub(written));
        let (groups, trouble) = (latest.groups.clone(), latest.trouble.clone());
        self.told = latest;
        Some(ToCoordinator::News { groups, checkpoint_age, trouble })
    }
}
