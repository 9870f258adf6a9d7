//! Sums on bare meshes: in a fixed order over scattered runs, and broken off in place.

use std::cell::Cell;
use std::ops::Range;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::Duration;

use fastrand::Rng;
use reknit_collectives::{Call, Error, Mesh, Op, Operation, Order, Planned, Tag, Team, Tensor, TensorMut, Transport};
use reknit_tests::{meshes, on_each, patient};

pub(super) fn tag(sequence: u64) -> Tag {
    let mut tag = Tag::default();
    tag.call.sequence = sequence;
    tag
}

/// Cuts `leaves` into runs, and deals those out in any order.
fn deal(random: &mut Rng, leaves: u64, size: usize) -> Vec<Vec<Range<u64>>> {
    let cuts: Vec<_> = (0..=leaves).filter(|&at| at == 0 || at == leaves || random.u8(..3) == 0).collect();
    let (mut runs, mut held): (Vec<_>, _) =
        (cuts.windows(2).map(|ends| ends[0]..ends[1]).collect(), vec![vec![]; size]);
    random.shuffle(&mut runs);
    runs.into_iter().for_each(|run| held[random.usize(..size)].push(run));
    held
}

/// The tree's sum of the leaves in `block`, whose values make every order round differently.
fn tree_sum(block: Range<u64>, len: usize) -> Vec<f32> {
    if block.end - block.start == 1 {
        let mut random = Rng::with_seed(block.start);
        return (0..len).map(|_| (random.f32() - 0.5) * (1 << random.u8(..20)) as f32).collect();
    }
    let middle = block.start + (block.end - block.start).next_power_of_two() / 2;
    tree_sum(block.start..middle, len).iter().zip(tree_sum(middle..block.end, len)).map(|(a, b)| a + b).collect()
}

/// Makes ordered sums over random runs, planned or not, in one half or in two.
pub(super) fn check_ordered_sums(meshes: &[(Mesh, Team)], cases: u64) {
    on_each(meshes, |mesh, team| {
        for case in 0..cases {
            let mut random = Rng::with_seed(case << 8 | team.size() as u64);
            let (leaves, len) = (random.u64(1..24), [5, 30_001, 90_000][random.usize(..3)]);
            let runs = deal(&mut random, leaves, team.size());
            let held = runs[team.rank()].clone();
            let terms: Vec<_> =
                held.iter().cloned().flat_map(Order::blocks).map(|block| tree_sum(block, len)).collect();
            let (mut call, mut out) = (Call::new(mesh, team, tag(case), &patient), vec![0_f32; len]);
            call.follow(Planned { gradients: case % 3 > 0, runs: runs.into(), early: None }, None);
            if case % 3 == 2 {
                let begun = call.begin_sum("sum", (), &terms, true).unwrap();
                call.finish_sum(begun, &terms, &mut out).unwrap();
            } else {
                let terms: Vec<_> = terms.iter().map(|term| Tensor::from(&term[..]).into()).collect();
                call.perform(&Operation::SumRunsInOrder(held), &terms, Some(&mut [(&mut out[..]).into()])).unwrap();
            }
            assert!(out == tree_sum(0..leaves, len), "case {case}");
        }
    });
}

#[test]
fn an_ordered_sum_has_the_same_bits_however_its_runs_are_scattered() {
    (1..=4).for_each(|size| check_ordered_sums(&meshes(&vec![Transport::Auto; size], |_| {}), 9));
}

#[test]
fn runs_that_overlap_are_a_mismatch() {
    on_each(&meshes(&[Transport::Auto; 2], |_| {}), |mesh, team| {
        let operation = Operation::SumRunsInOrder(vec![2..3, team.rank() as u64..team.rank() as u64 + 1]);
        let (terms, mut out) = ([1_f32, 2.0].map(|term| Tensor::from(vec![term]).into()), [0_f32]);
        let mut call = Call::new(mesh, team, tag(0), &patient);
        let error = call.perform(&operation, &terms, Some(&mut [(&mut out[..]).into()])).unwrap_err();
        super::assert_says(&error.to_string(), &["r0", "[2..3, 0..1]", "r1", "[2..3, 1..2]"]);
    });
}

#[test]
fn a_sum_in_two_halves_takes_a_term_beside_its_output_or_in_it_or_none() {
    on_each(&meshes(&[Transport::Auto; 3], |_| {}), |mesh, team| {
        for len in [3, 200_000] {
            let (rank, mut call) = (team.rank(), Call::new(mesh, team, tag(len as u64), &patient));
            let terms = Vec::from_iter((rank > 0).then(|| vec![rank as f32; len]));
            let begun = call.begin_sum("sum", (), &terms, false).unwrap();
            let (beside, mut out) =
                if rank == 2 { (&terms[..], vec![9.0; len]) } else { (&[][..], vec![rank as f32; len]) };
            call.finish_sum(begun, beside, &mut out).unwrap();
            assert!(out == vec![3.0; len]);
        }
    });
}

/// Has one member after another give up a sum in place, each time after it has looked at its watch more often. Returns
/// how many outputs were left partly finished.
pub(super) fn break_off_sums(meshes: &[(Mesh, Team)]) -> usize {
    const LEN: usize = 1_500_000;
    let mut partly_finished = 0;
    for (case, patience) in (0..).zip([0, 1, 2, 3, 5, 8, 12, 20, 30, 50, 80, 130, usize::MAX]) {
        let is_over = AtomicBool::new(false);
        let finished = on_each(meshes, |mesh, team| {
            let (own, sum) = ((1 << team.rank()) as f32, ((1 << team.size()) - 1) as f32);
            let (mut values, looks) = (vec![own; LEN], Cell::new(0));
            let watch = |stuck: Duration| {
                // A pass that has found nothing to do does not count, so that this does not depend on the scheduler.
                if team.rank() == case as usize % team.size() {
                    mesh.wake();
                    if looks.replace(looks.get() + usize::from(stuck.is_zero())) >= patience {
                        is_over.store(true, SeqCst);
                        meshes.iter().for_each(|(mesh, _)| mesh.wake());
                    }
                }
                if is_over.load(SeqCst) { Err(Error::Interrupted) } else { patient(stuck) }
            };
            let mut out = TensorMut::from(&mut values[..]);
            let outcome = Call::new(mesh, team, tag(case), &watch).all_reduce_into(None, Op::Sum, &mut out);
            let (finished, mut expected) = (out.finished(), vec![own; LEN]);
            finished.iter().for_each(|bytes| expected[bytes.start / 4..bytes.end / 4].fill(sum));
            assert!(values == expected && finished.windows(2).all(|pair| pair[0].end < pair[1].start));
            let bytes = finished.iter().map(Range::len).sum::<usize>();
            assert!(outcome.is_ok() && bytes == 4 * LEN || outcome.is_err() && patience < usize::MAX);
            bytes
        });
        partly_finished += finished.iter().filter(|&bytes| (1..4 * LEN).contains(bytes)).count();
    }
    partly_finished
}

#[test]
fn a_sum_in_place_that_is_broken_off_says_which_bytes_hold_the_result_and_leaves_the_rest() {
    for transport in [Transport::Shm, Transport::Tcp] {
        assert!(break_off_sums(&meshes(&[transport; 3], |_| {})) > 0);
    }
}
