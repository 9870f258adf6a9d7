//! What is stored about a job, and its format: one version byte, then the record in postcard. Format 2 is for a job
//! with replicas, and adds each member's place in its replica.

use std::collections::BTreeSet;
use std::sync::Arc;

use reknit_protocol::{Incarnation, Policy, Replica, RunId, Step, View};
use serde::{Deserialize, Serialize};

const WITHOUT_REPLICAS: u8 = 1;
const FORMAT: u8 = 2;

/// How far a job has come.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Fate {
    /// It has no members and has committed nothing.
    #[default]
    Unformed,
    Running,
    /// A member has finished its program.
    Complete,
    /// Every holder of the state is gone, for this reason. Workers with a checkpoint can restore it.
    Lost(String),
    /// It was stopped for this reason, and would only stop again if it were restored.
    Failed(String),
}

/// Everything that a new leader knows of a job before it hears from the workers. Steps are not in it.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Record {
    pub run: RunId,
    pub policy: Policy,
    pub fate: Fate,
    pub view: Arc<View>,
    /// The members that had been part of no commit when this was stored.
    pub joiners: BTreeSet<Incarnation>,
    /// How many steps had committed by then. Status shows it once the job has ended, and a restored run counts on.
    pub steps: Step,
    /// How the run before this one lost its state. This one must then begin from a checkpoint.
    pub after_loss: Option<String>,
    /// Whether the last holders were drained, and left a checkpoint of the last commit.
    pub suspended: bool,
}

impl Record {
    pub fn encode(&self) -> Vec<u8> {
        let replicas = Vec::from_iter(self.view.members.iter().map(|member| &member.profile.replica));
        let bytes = match replicas.iter().any(|replica| replica.is_some()) {
            true => postcard::to_extend(&(self, replicas), vec![FORMAT]),
            false => postcard::to_extend(self, vec![WITHOUT_REPLICAS]),
        };
        bytes.expect("a record always serialises into a vector")
    }

    pub fn decode(bytes: &[u8]) -> Result<Record, String> {
        let damaged = |error| format!("it is damaged ({error})");
        match bytes.split_first() {
            Some((&WITHOUT_REPLICAS, body)) => postcard::from_bytes(body).map_err(damaged),
            Some((&FORMAT, body)) => {
                let (mut record, replicas): (Record, Vec<Option<Replica>>) =
                    postcard::from_bytes(body).map_err(damaged)?;
                for (member, replica) in Arc::make_mut(&mut record.view).members.iter_mut().zip(replicas) {
                    replica
                        .iter()
                        .try_for_each(Replica::check)
                        .map_err(|problem| format!("it is damaged ({problem})"))?;
                    Arc::make_mut(&mut member.profile).replica = replica;
                }
                Ok(record)
            }
            Some((format, _)) => Err(format!("it has format {format}, and this version of Reknit reads {FORMAT}")),
            None => Err("it is empty".into()),
        }
    }
}

#[cfg(test)]
mod tests {
    use reknit_protocol::{Endpoint, LocalAddress, Member, Profile, ReplicaId, ViewId, WorkerId};

    use super::*;

    fn member(name: &str, incarnation: u64) -> Member {
        let profile = Profile {
            id: WorkerId { name: name.into(), incarnation: Incarnation(incarnation) },
            labels: [("zone".into(), "a".into())].into(),
            endpoint: Endpoint {
                tcp: Some("127.0.0.1:80".parse().unwrap()),
                local: Some(LocalAddress { host: 5, name: b"0a".to_vec() }),
            },
            replica: None,
        };
        Member { profile: Arc::new(profile), since: ViewId(2) }
    }

    /// These bytes are what users have in etcd. A change to a type inside `Record` needs a new format.
    #[test]
    fn format_1_opens() {
        let stored = b"\x01\x09\x02\x01\x04\x01\x03\x01\x02w0\x07\x01\x04zone\x01a\
                       \x01\0\x7f\0\0\x01\x50\x01\x05\x020a\x02\x01\x07\x0c\x01\x01x\0";
        let record = Record {
            run: RunId(9),
            policy: Policy { start: 2, min: 1, max: 4 },
            fate: Fate::Running,
            view: Arc::new(View { id: ViewId(3), members: vec![member("w0", 7)] }),
            joiners: [Incarnation(7)].into(),
            steps: Step(12),
            after_loss: Some("x".into()),
            suspended: false,
        };
        assert_eq!(Record::decode(stored).as_ref(), Ok(&record));
        assert_eq!(record.encode(), stored);
    }

    #[test]
    fn a_newer_format_is_named() {
        assert!(Record::decode(b"\x03").unwrap_err().contains("format 3"));
    }

    #[test]
    fn format_2_has_the_replicas() {
        let mut own = member("w0", 7);
        Arc::make_mut(&mut own.profile).replica =
            Some(Replica { name: "r0".into(), id: ReplicaId(9), rank: 1, size: 2 });
        let record = Record { view: Arc::new(View { id: ViewId(3), members: vec![own] }), ..Record::default() };
        let stored = record.encode();
        assert!(stored[0] == 2 && stored.ends_with(b"\x01\x01\x02r0\x09\x01\x02"), "{stored:?}");
        assert_eq!(Record::decode(&stored), Ok(record));
    }

    #[test]
    fn a_view_of_thousands_fits_one_etcd_request() {
        let members = (0..10_000).map(|i| member(&format!("training-workers-5d8f7c9b6d-{i:05}"), u64::MAX - i));
        let view = Arc::new(View { id: ViewId(1), members: members.collect() });
        assert!(Record { view, ..Record::default() }.encode().len() < 1 << 20);
    }
}
