//! What workers tell a standby of their leader. It lets the standby take over before the leader's lease has run out.
//!
//! Taking over is always safe, since the new term fences the old. These rules only keep it from being needless.

use std::collections::{BTreeSet, HashMap};
use std::time::{Duration, Instant};

use reknit_protocol::{Complaint, Incarnation, Term};

use crate::record::Record;

/// Workers repeat a complaint many times within this.
const LASTS: Duration = Duration::from_millis(500);
const MOST: usize = 1 << 16;

#[derive(Default)]
pub struct Complaints(HashMap<(String, Incarnation), (Complaint, Instant)>);

/// The complaints of one job's workers about one term.
pub struct Case {
    pub job: String,
    pub term: Term,
    gone: bool,
    workers: BTreeSet<Incarnation>,
}

impl Complaints {
    pub fn add(&mut self, job: String, complaint: Complaint) {
        if self.0.len() < MOST {
            self.0.insert((job, complaint.worker), (complaint, Instant::now()));
        }
    }

    pub fn cases(&mut self) -> Vec<Case> {
        self.0.retain(|_, (_, heard)| heard.elapsed() < LASTS);
        let mut cases = HashMap::new();
        for ((job, _), (Complaint { worker, term, gone }, _)) in &self.0 {
            let new = || Case { job: job.clone(), term: *term, gone: false, workers: BTreeSet::new() };
            let case = cases.entry((job, term)).or_insert_with(new);
            case.gone |= gone;
            case.workers.insert(*worker);
        }
        cases.into_values().collect()
    }
}

impl Case {
    /// One worker is believed that the leader's process is gone. Silence may be that worker's own network, so it takes
    /// most members of the job, whose `record` this is.
    pub fn is_proven(&self, record: Option<&Record>) -> bool {
        let members = record.map_or(&[][..], |record| &record.view.members);
        let complaining = members.iter().filter(|member| self.workers.contains(&member.incarnation()));
        self.gone || 2 * complaining.count() > members.len()
    }
}
