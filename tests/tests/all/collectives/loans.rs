//! Long runs that a peer reads from the sender's own memory, on bare meshes.

use std::ops::Range;
use std::sync::Barrier;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use reknit_collectives::{
    Buffer, BufferMut, Call, Error, Exchange, Mesh, Place, Region, Result, Team, Transport, Watch,
};
use reknit_tests::{meshes, on_each, patient};

use super::sums::tag;

const LEN: usize = 6 << 20;

fn bytes_of(rank: usize, sequence: u64) -> Vec<u8> {
    (0..LEN).map(|at| (at % 251 + rank + sequence as usize) as u8).collect()
}

/// A call whose members have met, so that their links are open.
fn begun<'a>(mesh: &'a Mesh, team: &'a Team, sequence: u64, watch: &'a dyn Watch) -> Call<'a> {
    let mut call = Call::new(mesh, team, tag(sequence), watch);
    call.share("meet()", Ok(())).unwrap();
    call
}

fn swap(call: &mut Call<'_>, input: &[u8], sent: &[Region], output: &mut [u8], received: &[Region]) -> Result<()> {
    let (inputs, outputs) = (vec![Buffer::Host(input)], vec![BufferMut::Host(output)]);
    let exchange = Exchange { inputs, outputs, sends: vec![sent; 2], receives: vec![received; 2], same_to_all: false };
    call.exchange(exchange, false)
}

/// All bytes of `place`, in runs of these lengths by turns.
fn cut(place: Place, lengths: &[usize]) -> Vec<Region> {
    let next = |start: &mut usize, len: &usize| Some(std::mem::replace(start, LEN.min(*start + len))..*start);
    let runs = lengths.iter().cycle().scan(0, next).take_while(|run: &Range<usize>| !run.is_empty());
    runs.map(|run| Region::run(place, run)).collect()
}

#[test]
fn the_two_ends_may_cut_their_stream_in_any_way() {
    let cuts: [&[usize]; 5] = [&[LEN], &[1 << 20], &[300_001, 7, 5000], &[4096], &[3, 200_000, 40_000]];
    for (sent, received) in cuts.iter().flat_map(|sent| cuts.map(|received| (sent, received))) {
        // A link's first streams are lent twice, and then sent in frames twice.
        on_each(&meshes(&[Transport::Shm; 2], |_| {}), |mesh, team| {
            let (sent, received) = (cut(Place::Input(0), sent), cut(Place::Output(0), received));
            for sequence in 0..5 {
                let (input, mut output) = (bytes_of(team.rank(), sequence), vec![0; LEN]);
                let mut call = begun(mesh, team, sequence, &patient);
                swap(&mut call, &input, &sent, &mut output, &received).unwrap();
                assert!(output == bytes_of(1 - team.rank(), sequence) && call.bytes_sent() >= LEN);
            }
        });
    }
}

#[test]
fn a_sender_may_take_several_exchanges_for_what_is_received_in_one() {
    on_each(&meshes(&[Transport::Shm; 2], |_| {}), |mesh, team| {
        let (mut call, input, mut output) = (begun(mesh, team, 0, &patient), bytes_of(0, 0), vec![0; LEN]);
        if team.rank() == 0 {
            let parts = cut(Place::Input(0), &[1 << 20]);
            return parts.chunks(1).for_each(|part| swap(&mut call, &input, part, &mut [], &[]).unwrap());
        }
        swap(&mut call, &[], &[], &mut output, &cut(Place::Output(0), &[LEN])).unwrap();
        assert!(output == input);
    });
}

#[test]
fn a_late_reader_never_takes_what_the_sender_has_written_after_giving_up() {
    let turn = Barrier::new(2);
    on_each(&meshes(&[Transport::Shm; 2], |_| {}), |mesh, team| {
        let is_impatient = AtomicBool::new(false);
        let watch = |stuck: Duration| match is_impatient.load(Relaxed) {
            true if !stuck.is_zero() => Err(Error::Interrupted),
            _ => patient(stuck),
        };
        let (mut call, mut memory) = (begun(mesh, team, 0, &watch), bytes_of(0, 0));
        is_impatient.store(true, Relaxed);
        if team.rank() == 0 {
            assert_eq!(swap(&mut call, &memory, &cut(Place::Input(0), &[LEN]), &mut [], &[]), Err(Error::Interrupted));
            memory.fill(0);
        }
        turn.wait();
        if team.rank() == 1 {
            let outcome = swap(&mut call, &[], &[], &mut memory, &cut(Place::Output(0), &[LEN]));
            assert_eq!(outcome, Err(Error::Interrupted));
        }
        turn.wait();
        std::hint::black_box(memory);
    });
}
