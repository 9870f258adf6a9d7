//! The links between workers: which transport is chosen, and what breaking off a call leaves behind.

use std::sync::Barrier;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::thread;
use std::time::Duration;

use reknit_collectives::{Call, Error, Op, Result, Tag, Tensor, Transport};
use reknit_protocol::{Endpoint, Term};
use reknit_tests::{Threads, meshes, on_each, patient};

fn in_term(term: u64) -> Tag {
    let mut tag = Tag::default();
    tag.call.scope.attempt.term = Term(term);
    tag
}

#[test]
fn each_pair_uses_shared_memory_unless_one_of_them_is_told_not_to() {
    let forced = |number, config: &mut reknit_worker::Config| {
        config.transport = if number == 2 { Transport::Tcp } else { Transport::Auto }
    };
    let links = Threads::default().run_with(3, forced, |_, job| {
        job.world().barrier().unwrap();
        let links = [0, 1, 2].map(|rank| job.world().transport_to(rank));
        job.world().barrier().unwrap();
        links
    });
    let (shm, tcp) = (Some(Transport::Shm), Some(Transport::Tcp));
    assert_eq!(links, [[None, shm, tcp], [shm, None, tcp], [tcp, tcp, None]]);
}

#[test]
fn a_probe_that_does_not_get_through_falls_back_to_tcp() {
    let unreachable = |endpoint: &mut Endpoint| endpoint.local.as_mut().unwrap().name.extend(b"-of-another-namespace");
    let used = on_each(&meshes(&[Transport::Auto; 2], unreachable), |mesh, team| {
        Call::new(mesh, team, Tag::default(), &patient).barrier().unwrap();
        mesh.transport_to(&team.members()[0], &team.members()[1])
    });
    assert_eq!(used, [Some(Transport::Tcp); 2]);
}

#[test]
fn frames_of_an_earlier_attempt_are_never_taken_for_a_later_ones() {
    for transport in [Transport::Shm, Transport::Tcp] {
        let sums = on_each(&meshes(&[transport; 2], |_| {}), |mesh, team| {
            Call::new(mesh, team, in_term(0), &patient).barrier().unwrap();
            if team.rank() == 1 {
                // The same step and call, under an older leader, which rank 0 never runs.
                let give_up = |stuck: Duration| if stuck.is_zero() { Ok(()) } else { Err(Error::Interrupted) };
                let old = Call::new(mesh, team, in_term(1), &give_up).all_reduce(&Tensor::from(vec![1000]), Op::Sum);
                assert_eq!(old, Err(Error::Interrupted));
            }
            Call::new(mesh, team, in_term(2), &patient).all_reduce(&Tensor::from(vec![1]), Op::Sum).unwrap()
        });
        assert_eq!(sums, [Tensor::from(vec![2]), Tensor::from(vec![2])]);
    }
}

#[test]
fn a_call_can_be_broken_off_at_any_point_and_its_links_stay_usable() {
    for transport in [Transport::Shm, Transport::Tcp] {
        let (meshes, stop, together) = (meshes(&[transport; 3], |_| {}), AtomicBool::new(false), Barrier::new(4));
        let x = Tensor::from((0..3_000_000).collect::<Vec<i32>>());
        let expected = Tensor::from((0..3_000_000).map(|value| 3 * value).collect::<Vec<i32>>());
        thread::scope(|scope| {
            scope.spawn(|| {
                for _ in 0..20 {
                    together.wait();
                    thread::sleep(Duration::from_micros(fastrand::u64(..20_000)));
                    stop.store(true, SeqCst);
                    meshes.iter().for_each(|(mesh, _)| mesh.wake());
                    together.wait();
                    stop.store(false, SeqCst);
                }
            });
            on_each(&meshes, |mesh, team| {
                for round in 0..20 {
                    together.wait();
                    let watch = |_| if stop.load(SeqCst) { Err(Error::Interrupted) } else { Ok(()) };
                    let mut call = Call::new(mesh, team, in_term(2 * round), &watch);
                    let error = std::iter::repeat_with(|| call.all_reduce(&x, Op::Sum)).find_map(Result::err);
                    assert_eq!(error, Some(Error::Interrupted));
                    together.wait();
                    assert_eq!(
                        Call::new(mesh, team, in_term(2 * round + 1), &patient).all_reduce(&x, Op::Sum).unwrap(),
                        expected
                    );
                }
            })
        });
    }
}

#[test]
fn a_peer_that_is_gone_is_named() {
    for transport in [Transport::Shm, Transport::Tcp] {
        let mut meshes = meshes(&[transport; 2], |_| {});
        on_each(&meshes, |mesh, team| Call::new(mesh, team, in_term(0), &patient).barrier().unwrap());
        meshes.pop();
        let error = Call::new(&meshes[0].0, &meshes[0].1, in_term(1), &patient).barrier().unwrap_err();
        assert!(error.to_string().starts_with("the link to r1 failed"), "{error}");
    }
}

#[test]
fn the_basic_collectives_are_right_at_every_size_and_number_of_hops() {
    let mixed = [Transport::Auto, Transport::Auto, Transport::Tcp];
    for size in [1, 2, 3, 4, 9, 20] {
        on_each(&meshes(&mixed.repeat(7)[..size], |_| {}), |mesh, team| {
            let (mut call, rank, size) =
                (Call::new(mesh, team, Tag::default(), &patient), team.rank() as i64, size as i64);
            for len in [0, 1, 7, 2047, 16_385, 300_001] {
                let x = Tensor::from((0..len).map(|index| index + rank).collect::<Vec<i64>>());
                let sum = (0..len).map(|index| index * size + size * (size - 1) / 2).collect::<Vec<i64>>();
                assert_eq!(call.all_reduce(&x, Op::Sum).unwrap(), Tensor::from(sum));
                let root = len % size;
                assert_eq!(
                    call.broadcast(Some(&x.into()), root as usize).unwrap().into_tensor().unwrap(),
                    Tensor::from((root..root + len).collect::<Vec<_>>())
                );
                call.barrier().unwrap();
            }
        });
    }
}
