//! Broadcasts through the root's board, on bare meshes.

use std::sync::Barrier;
use std::time::Duration;

use reknit_collectives::{Call, Error, Mesh, Result, Tag, Team, Transport, Watch};
use reknit_protocol::{Lane, View, ViewId};
use reknit_tests::{meshes, on_each, patient};

use super::sums::tag;

/// Broadcasts from rank 0 values that only this tag has, and checks them.
fn broadcast(mesh: &Mesh, team: &Team, tag: Tag, len: usize, watch: &dyn Watch) -> Result<()> {
    let first = (tag.call.lane.0 << 48) + (tag.call.sequence << 32);
    let expected: Vec<u64> = (first..).take(len / 8).collect();
    let mut values = if team.rank() == 0 { expected.clone() } else { vec![0; len / 8] };
    Call::new(mesh, team, tag, watch).broadcast_into(None, 0, &mut (&mut values[..]).into())?;
    assert!(values == expected, "{tag:?} on rank {}", team.rank());
    Ok(())
}

fn on_lane(lane: u64, sequence: u64) -> Tag {
    let mut tag = tag(sequence);
    tag.call.lane = Lane(lane);
    tag
}

/// The team of the first `size` ranks, if this is one of them.
fn first(size: usize, team: &Team) -> Option<Team> {
    Team::new("first", team.members()[..size].to_vec(), team.members()[team.rank()].incarnation())
}

#[test]
fn broadcasts_of_several_groups_at_once_share_a_board() {
    on_each(&meshes(&[Transport::Shm; 4], |_| {}), |mesh, team| {
        std::thread::scope(|scope| {
            for (lane, size) in [(1, 4), (2, 3), (3, 4)] {
                let Some(team) = first(size, team) else { continue };
                scope.spawn(move || {
                    for (sequence, len) in (0..30).zip([30_000, 256 << 10, 1 << 20, 700_008].into_iter().cycle()) {
                        broadcast(mesh, &team, on_lane(lane, sequence), len, &patient).unwrap();
                    }
                });
            }
        });
    });
}

/// The root begins broadcasts for which the last member is late, until they have filled the board, and makes many more
/// without that member. What it had posted is intact when the late member reads it, even if it was dropped meanwhile.
#[test]
fn what_a_late_member_has_not_read_is_not_overwritten_and_holds_nobody_up() {
    const LEN: usize = 512 << 10;
    for is_dropped in [false, true] {
        let turn = Barrier::new(4);
        on_each(&meshes(&[Transport::Shm; 4], |_| {}), |mesh, team| {
            broadcast(mesh, team, tag(0), LEN, &patient).unwrap();
            turn.wait();
            let give_up = |stuck: Duration| if stuck.is_zero() { Ok(()) } else { Err(Error::Interrupted) };
            let punctual = first(3, team);
            if let Some(punctual) = &punctual {
                for lane in 1..=4 {
                    assert_eq!(broadcast(mesh, team, on_lane(lane, 0), LEN, &give_up), Err(Error::Interrupted));
                }
                if is_dropped {
                    mesh.retain(&View { id: ViewId(2), members: punctual.members().to_vec() });
                }
                (1..10).for_each(|sequence| broadcast(mesh, punctual, tag(sequence), LEN, &patient).unwrap());
            }
            turn.wait();
            if punctual.is_none() {
                (1..=4).for_each(|lane| broadcast(mesh, team, on_lane(lane, 0), LEN, &patient).unwrap());
            }
        });
    }
}

#[test]
fn a_buffer_may_start_anywhere_in_its_page() {
    const LEN: usize = 100_001;
    on_each(&meshes(&[Transport::Shm; 3], |_| {}), |mesh, team| {
        let (expected, mut memory): (Vec<_>, _) = ((0..LEN).map(|at| (at % 251) as u8).collect(), vec![0; LEN + 8192]);
        for (sequence, offset) in (0..).zip([0, 1, 16, 31, 32, 4080]) {
            let start = memory.as_ptr().align_offset(4096) + offset;
            let buffer = &mut memory[start..start + LEN];
            if team.rank() == 0 {
                buffer.copy_from_slice(&expected)
            } else {
                buffer.fill(0)
            }
            Call::new(mesh, team, tag(sequence), &patient).broadcast_into(None, 0, &mut (&mut *buffer).into()).unwrap();
            assert!(*buffer == expected, "{offset} bytes into a page");
        }
    });
}
