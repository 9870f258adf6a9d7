//! Every message as the first build of version 5 wrote it. Any later build of that version must read the same from it.
//!
//! The files have one message on each line, in hexadecimal. A new message adds a line, and no line ever changes.

use std::fmt::Debug;
use std::sync::Arc;
use std::time::Duration;

use reknit_protocol::*;

const ATTEMPT: Attempt = Attempt { term: Term(1), step: Step(300), number: 2 };
const EARLIER: Attempt = Attempt { term: Term(1), step: Step(299), number: 0 };
const POSITION: Position = Position { loop_number: 3, index: 4 };
const SCOPE: Scope = Scope { attempt: ATTEMPT, after: true };
const CALL: CallId = CallId { scope: SCOPE, lane: Lane(5), sequence: 6 };
const RETRY: Retry = Retry { term: Term(7), number: 8 };
const WORKER: Incarnation = Incarnation(u64::MAX - 1);

fn check<T: Message + Debug + PartialEq>(file: &str, messages: &[T]) {
    let lines: Vec<_> = file.lines().collect();
    let mut missing = String::new();
    for (number, message) in messages.iter().enumerate() {
        let mut frame = Vec::new();
        encode(message, &mut frame);
        assert_eq!(decode(&frame[4..]).unwrap().as_ref(), Some(message));
        match lines.get(number) {
            Some(line) => {
                let byte = |at| u8::from_str_radix(&line[at..at + 2], 16).unwrap();
                let pinned: Vec<_> = (0..line.len()).step_by(2).map(byte).collect();
                assert_eq!(decode(&pinned).unwrap().as_ref(), Some(message));
            }
            None => missing.extend(frame[4..].iter().map(|byte| format!("{byte:02x}")).chain(["\n".into()])),
        }
    }
    assert_eq!(lines.len(), messages.len(), "add these lines:\n{missing}");
}

fn profile(address: &str) -> Arc<Profile> {
    let local = Some(LocalAddress { host: 9, name: b"\0\xff".into() });
    Arc::new(Profile {
        id: WorkerId { name: "w0".into(), incarnation: WORKER },
        labels: [("zone".into(), "a".into())].into(),
        endpoint: Endpoint { tcp: address.parse().ok(), local },
        replica: None,
    })
}

fn trail() -> Arc<Trail> {
    let place = |visit| Place { site: "train.py".into(), visit };
    Arc::new(Trail {
        stop: Stop { place: place(1), is_map: true },
        round: "epoch 2".into(),
        is_detour: true,
        is_named: false,
        is_in_branch: true,
        paths_differ: false,
        before: vec![Stop { place: place(2), is_map: false }],
        tallies: [("main".into(), Tally { loops: 1, steps: 2, left_early: true, is_unconditional: false })].into(),
        saved_at: Some(place(3)),
    })
}

fn declaration(dtype: DType) -> (ShapeKey, Descriptor) {
    (ShapeKey { group: "world".into(), name: "x".into() }, Descriptor { dtype, shape: vec![2, 1000] })
}

fn plan(transfer: Transfer) -> Plan {
    let (key, descriptor) = declaration(DType::F32);
    Plan {
        attempt: ATTEMPT,
        view: ViewId(10),
        last_commit: Some(EARLIER),
        position: POSITION,
        share: Share { start: 1, end: 2, total: 3 },
        uneven_parts: Arc::new(vec![(0, 2)]),
        transfer,
        shapes: Arc::new(vec![ShapeRow { key, worker: WORKER, descriptor }]),
        audit: true,
        watched: false,
        checkpoint_writer: Some(WORKER),
        newcomers_since: Some(ViewId(9)),
        paths_differ: true,
        ..Plan::default()
    }
}

#[test]
fn messages_to_a_coordinator() {
    use DType::*;
    use ToCoordinator as To;
    let time = Duration::from_millis;
    let hello = |intent| To::Hello(Hello::new("job", intent));
    let vote = |ballot| To::Vote { attempt: ATTEMPT, ballot };
    let unresolved = |holding| To::UnresolvedCall { call: CALL, members: vec![WORKER], holding };
    let news = |trouble| To::News { groups: vec!["even".into()], checkpoint_age: Some(time(1500)), trouble };
    let blocked = |awaited| {
        let (members, entered) = (Some([WORKER].into()), Some([((SCOPE, Lane(5)), 6)].into()));
        To::Blocked(Some(Blocked { what: "barrier".into(), awaited, members, entered, since: Scope::default() }))
    };
    let spent = Spent { compute: time(1), communication: time(2), waiting: time(3) };
    let effort =
        Effort { batches: 4, samples: 5, compute: time(6), audit: Some((7, time(8))), spent, site: 9, disk: None };
    let (last_commit, open_yes) = (Some(EARLIER), Some(ATTEMPT));
    let memory = Memory { run: Some(RunId(1)), since: Some(ViewId(2)), last_commit, open_yes, begun: None };
    let complaint = Some(Complaint { worker: WORKER, term: Term(1), gone: true });
    let numbers = [F16, BF16, F32, F64, I8, I16, I32, I64, U8, U16, U32, U64, Bool, Complex64, Complex128];
    let dtypes = numbers.into_iter().chain([F8E4M3, F8E5M2, Opaque { code: 1, size: 2 }]);
    let (keeping, disk) = (
        Keeping(vec![Kept::new(2, &[true, false, true])]),
        Some(Disk { identity: Some(1), is_behind: true, has_failed_lately: false }),
    );
    let messages = [
        To::Hello(Hello { complaint, ..Hello::new("job", Intent::Work) }),
        hello(Intent::Died(WORKER)),
        hello(Intent::Forget),
        hello(Intent::Drain("w0".into())),
        hello(Intent::Status),
        To::Report(Report {
            profile: profile("127.0.0.1:7470"),
            policy: Policy { start: 2, min: 1, max: 3 },
            memory,
            draining: true,
            checkpoints: Some(false),
            first_state: Some(4),
            keeping: Keeping::default(),
            offered: None,
        }),
        To::Heartbeat,
        To::Enter {
            entry: Entry { position: POSITION, settings: Arc::new([("seed".into(), "0".into())].into()) },
            since: Some(ViewId(1)),
            saved: Some(Bookmark { position: POSITION, trail: Some(trail()) }),
            trail: Arc::default(),
            first_state: Some(2),
            prepares: false,
        },
        vote(Ballot::Yes { position: POSITION, settings: 10, effort }),
        vote(Ballot::No),
        vote(Ballot::LinkFailed { peer: WORKER, error: "reset".into() }),
        To::Drain,
        To::Finish,
        To::Leave,
        To::Blocked(None),
        blocked(Awaited::Call(CALL)),
        blocked(Awaited::End(SCOPE)),
        unresolved(Holding::Returned),
        unresolved(Holding::Result),
        unresolved(Holding::Nothing { retry: RETRY, failed_link: Some((WORKER, "reset".into())) }),
        To::Declare(dtypes.map(declaration).collect()),
        To::Taking(Some((1, 2))),
        To::Probed(vec![(WORKER, "refused".into())]),
        news(Some(Trouble::Error("full".into()))),
        news(Some(Trouble::Hung("slow".into()))),
        To::Busy(Some("once".into())),
        To::Itemized([("w".into(), 1)].into()),
        To::Offer(ATTEMPT, keeping.clone()),
        To::PieceDigests(ATTEMPT, [(1, 2)].into()),
        vote(Ballot::Yes { position: POSITION, settings: 10, effort: Effort { disk, ..effort } }),
        To::Report(Report {
            profile: profile(""),
            policy: Policy::default(),
            memory,
            draining: false,
            checkpoints: None,
            first_state: None,
            offered: Some(Keeping::default()),
            keeping,
        }),
        To::Part(reknit_protocol::WrittenPart { digest: 1, is_last: true }),
        To::Report(Report {
            profile: Arc::new(Profile {
                replica: Some(Replica { name: "r0".into(), id: ReplicaId(9), rank: 1, size: 2 }),
                ..Profile::clone(&profile(""))
            }),
            policy: Policy::default(),
            memory,
            draining: false,
            checkpoints: None,
            first_state: None,
            keeping: Keeping::default(),
            offered: None,
        }),
        To::Enter {
            entry: Entry { position: POSITION, settings: Arc::default() },
            since: None,
            saved: None,
            trail: Arc::default(),
            first_state: None,
            prepares: true,
        },
        To::Recorded(ATTEMPT, vec![("loss".into(), 1)]),
    ];
    check(include_str!("to-coordinator.hex"), &messages);
}

#[test]
fn messages_to_a_worker() {
    use ToWorker as To;
    let members = ["127.0.0.1:7470", "[::1]:80", ""].map(|at| Member { profile: profile(at), since: ViewId(1) });
    let messages = [
        To::Welcome { term: Term(1), timeouts: Timeouts::default() },
        To::Standby,
        To::Done(Ok(())),
        To::Done(Err("no".into())),
        To::Heartbeat { waiting: None, cut_off: false, stalled: true },
        To::Heartbeat { waiting: Some("w0".into()), cut_off: true, stalled: false },
        To::Candidate,
        To::Seated {
            run: RunId(3),
            view: Arc::new(View { id: ViewId(2), members: members.into() }),
            last_commit: Some(EARLIER),
            begun: Some(ATTEMPT),
            after_loss: true,
            ahead: Arc::new(vec![WORKER]),
        },
        To::View(Arc::new(ViewChange { id: ViewId(2), removed: [WORKER].into(), added: vec![profile("")] })),
        To::Lost(Arc::new(vec![WORKER])),
        To::Skip { run: RunId(1), to_loop: 2, trail: Some(trail()) },
        To::Skip { run: RunId(1), to_loop: 2, trail: None },
        To::Plan(plan(Transfer::Founding(WORKER))),
        To::Plan(plan(Transfer::To(Arc::new([WORKER].into())))),
        To::Plan(plan(Transfer::Restore(WORKER))),
        To::Verdict { attempt: EARLIER, committed: true, next: Some(plan(Transfer::None)) },
        To::Verdict { attempt: EARLIER, committed: false, next: None },
        To::Dismiss(Dismissal::Finished),
        To::Dismiss(Dismissal::Released("a".into())),
        To::Dismiss(Dismissal::Refused("b".into())),
        To::Dismiss(Dismissal::NameInUse("c".into())),
        To::Dismiss(Dismissal::StateLost("d".into())),
        To::Dismiss(Dismissal::Poisoned { batch: 1, victims: "w0".into() }),
        To::Poll(CALL),
        To::Ruling { call: CALL, ruling: Ruling::Commit },
        To::Ruling { call: CALL, ruling: Ruling::Retry { retry: RETRY, members: [WORKER].into() } },
        To::Deadlock { calls: vec![CALL], caught: true, text: "a cycle".into() },
        To::Drain,
        To::Save(SaveOrder::default()),
        To::Probe(Arc::new(vec![WORKER])),
        To::Status("{}".into()),
        To::Itemize,
        To::Diverged,
        To::Save(SaveOrder { writers: Arc::new(vec![WORKER]), number: 1 }),
        To::Plan(Plan {
            not_writing: Arc::new([WORKER].into()),
            is_disk_behind: true,
            leaving: Arc::new([Incarnation(1)].into()),
            ..Plan::default()
        }),
        To::Dismiss(Dismissal::ReplicaDropped("e".into())),
        To::Plan(Plan { even_share: Some(Share { start: 1, end: 2, total: 3 }), ..Plan::default() }),
        To::Plan(Plan { lends_to: vec![profile("")], ..Plan::default() }),
        To::Prepare(reknit_protocol::Preparation { view: Arc::default(), source: WORKER }),
        To::StartWorkers(4),
    ];
    check(include_str!("to-worker.hex"), &messages);
}
