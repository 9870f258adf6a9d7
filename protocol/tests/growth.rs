//! The rules for adding to the protocol. This build's messages are the older ones, and `newer` has a later release's.

use std::time::Duration;

use minicbor::{Decode, Encode};
use reknit_protocol::*;

mod newer {
    use super::*;

    #[derive(Debug, PartialEq, Encode, Decode)]
    pub enum ToWorker {
        #[n(0)]
        Welcome {
            #[n(0)]
            term: Term,
            #[n(1)]
            timeouts: Timeouts,
            #[cbor(n(2), default)]
            understands_pause: bool,
        },
        #[n(1)]
        Standby {
            #[n(0)]
            leader: Option<String>,
        },
        #[n(10)]
        Verdict {
            #[n(0)]
            attempt: Attempt,
            #[n(1)]
            committed: bool,
            #[n(2)]
            next: Option<Plan>,
        },
        #[n(11)]
        Dismiss(#[n(0)] Dismissal),
        #[n(1000)]
        Advice(#[n(0)] Vec<String>),
    }

    #[derive(Debug, PartialEq, Encode, Decode)]
    pub enum ToCoordinator {
        #[n(13)]
        News {
            #[n(0)]
            groups: Vec<String>,
            #[n(1)]
            checkpoint_age: Option<Duration>,
            #[n(2)]
            trouble: Option<Trouble>,
        },
    }

    #[derive(Debug, Default, PartialEq, Encode, Decode)]
    pub struct Timeouts {
        #[n(0)]
        pub silence: Duration,
        #[n(1)]
        pub step: Duration,
        #[n(2)]
        pub transfer: Option<Duration>,
    }

    #[derive(Debug, Default, PartialEq, Encode, Decode)]
    pub struct Attempt {
        #[n(0)]
        pub term: Term,
        #[n(1)]
        pub step: Step,
        #[n(2)]
        pub number: u32,
        #[cbor(n(3), default)]
        pub replicas: Vec<Vec<String>>,
    }

    #[derive(Debug, Default, PartialEq, Encode, Decode)]
    pub struct Plan {
        #[n(0)]
        pub attempt: Attempt,
        #[n(1)]
        pub view: ViewId,
        #[n(3)]
        pub position: Position,
        #[n(4)]
        pub share: Share,
        #[n(5)]
        pub uneven_parts: Vec<(u32, u32)>,
        #[n(6)]
        pub transfer: Transfer,
        #[n(7)]
        pub shapes: Vec<ShapeRow>,
        #[n(8)]
        pub audit: bool,
        #[n(9)]
        pub watched: bool,
        #[n(12)]
        pub paths_differ: bool,
    }

    #[derive(Debug, Default, PartialEq, Encode, Decode)]
    pub enum Transfer {
        #[default]
        #[n(0)]
        None,
        #[n(100)]
        Reshard,
    }

    #[derive(Debug, PartialEq, Encode, Decode)]
    pub enum Dismissal {
        #[n(100)]
        Preempted,
    }

    #[derive(Debug, PartialEq, Encode, Decode)]
    pub enum Trouble {
        #[n(100)]
        Full(#[n(0)] u64),
    }
}

/// What a reader of `T` makes of `messages`.
fn read<T: Message>(messages: &[impl Message]) -> Result<Vec<T>, FrameError> {
    let (mut bytes, mut decoder) = (Vec::new(), Decoder::new(1000));
    messages.iter().for_each(|message| encode(message, &mut bytes));
    decoder.push(&bytes);
    std::iter::from_fn(|| decoder.pop().transpose()).collect()
}

const ATTEMPT: Attempt = Attempt { term: Term(1), step: Step(2), number: 3 };

fn verdict() -> ToWorker {
    let plan = Plan { attempt: ATTEMPT, view: ViewId(4), paths_differ: true, ..Plan::default() };
    ToWorker::Verdict { attempt: ATTEMPT, committed: true, next: Some(plan) }
}

fn newer_verdict(replicas: &[Vec<String>], transfer: newer::Transfer) -> newer::ToWorker {
    let attempt = || newer::Attempt { term: Term(1), step: Step(2), number: 3, replicas: replicas.into() };
    let plan = newer::Plan { attempt: attempt(), view: ViewId(4), transfer, paths_differ: true, ..Default::default() };
    newer::ToWorker::Verdict { attempt: attempt(), committed: true, next: Some(plan) }
}

#[test]
fn an_older_reader_ignores_new_fields_at_any_depth() {
    let (silence, step) = (Duration::from_secs(1), Duration::from_secs(2));
    let timeouts = newer::Timeouts { silence, step, transfer: Some(step) };
    let sent = [
        newer::ToWorker::Welcome { term: Term(7), timeouts, understands_pause: true },
        newer::ToWorker::Standby { leader: Some("there".into()) },
        newer_verdict(&[vec!["w0".into(), "w1".into()], vec![]], newer::Transfer::None),
    ];
    let welcome = ToWorker::Welcome { term: Term(7), timeouts: Timeouts { silence, step } };
    assert_eq!(read(&sent), Ok(vec![welcome, ToWorker::Standby, verdict()]));
}

#[test]
fn a_newer_reader_gives_missing_fields_their_defaults() {
    let expected = vec![newer::ToWorker::Standby { leader: None }, newer_verdict(&[], newer::Transfer::None)];
    assert_eq!(read(&[ToWorker::Standby, verdict()]), Ok(expected));
}

#[test]
fn an_older_reader_skips_new_messages_and_reads_on() {
    let advice = || newer::ToWorker::Advice(vec!["rest".into()]);
    let sent = [advice(), advice(), newer::ToWorker::Standby { leader: None }, advice()];
    assert_eq!(read(&sent), Ok(vec![ToWorker::Standby]));
}

#[test]
fn a_new_variant_inside_a_known_message_is_an_error_that_says_to_upgrade() {
    let dismissal = newer::ToWorker::Dismiss(newer::Dismissal::Preempted);
    // The plan is an optional field of the verdict, and must not be taken for absent.
    for message in [dismissal, newer_verdict(&[], newer::Transfer::Reshard)] {
        let error = read::<ToWorker>(&[message]).unwrap_err();
        assert!(matches!(error, FrameError::UnknownVariant(_)), "{error}");
        assert!(error.to_string().contains("variant 100") && error.to_string().contains("upgrade"), "{error}");
    }
}

#[test]
fn a_new_variant_of_an_optional_enum_reads_as_absent() {
    let groups = vec!["even".to_owned()];
    let trouble = Some(newer::Trouble::Full(9));
    let sent = newer::ToCoordinator::News { groups: groups.clone(), checkpoint_age: None, trouble };
    assert_eq!(read(&[sent]), Ok(vec![ToCoordinator::News { groups, checkpoint_age: None, trouble: None }]));
}

#[test]
fn a_peer_understands_an_addition_only_if_its_greeting_says_so() {
    let understands_pause = |welcome: Vec<newer::ToWorker>| match welcome[..] {
        [newer::ToWorker::Welcome { understands_pause, .. }] => understands_pause,
        _ => panic!("{welcome:?}"),
    };
    let older = ToWorker::Welcome { term: Term(7), timeouts: Timeouts::default() };
    let newer = newer::ToWorker::Welcome { term: Term(7), timeouts: Default::default(), understands_pause: true };
    assert!(!understands_pause(read(&[older]).unwrap()));
    assert!(understands_pause(read(&[newer]).unwrap()));
}
