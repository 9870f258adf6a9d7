//! The all-reduce across hosts. Meshes whose endpoints name different hosts reach each other over TCP.

use std::cell::Cell;

use fastrand::Rng;
use half::{bf16, f16};
use reknit_collectives::{Call, DType, Descriptor, Error, Mesh, Op, Planned, Team, Tensor, TensorMut, Transport};
use reknit_tests::{meshes, on_each, patient};

use super::properties::REDUCIBLE;
use super::sums::{break_off_sums, check_ordered_sums, tag};

/// Each rank's host: even, uneven, interleaved, and too many lone workers for the direct algorithm.
const LAYOUTS: [&[u64]; 6] = [
    &[0, 0, 1, 1],
    &[0, 1, 1],
    &[0, 1, 0, 1, 0],
    &[0, 0, 1, 1, 2, 2],
    &[0, 1, 2, 3, 2, 1, 0, 3, 3],
    &[0, 1, 2, 3, 4, 5, 6, 7, 8],
];

fn on_hosts(hosts: &[u64]) -> Vec<(Mesh, Team)> {
    let rank = Cell::new(0);
    meshes(&vec![Transport::Auto; hosts.len()], |endpoint| {
        endpoint.local.as_mut().unwrap().host = hosts[rank.replace(rank.get() + 1)];
    })
}

/// A term of `len` elements. Integers have any bits. Floats have sums and products that are exact in `f32`, in any
/// order, though their sums are not in half precision.
fn term(random: &mut Rng, dtype: DType, op: Op, len: usize) -> Vec<u128> {
    let is_complex = matches!(dtype, DType::Complex64 | DType::Complex128);
    let mut period = vec![0; 1009 * dtype.size()];
    for part in period.chunks_mut(dtype.size() >> usize::from(is_complex)) {
        let magnitude = if op == Op::Prod { random.i32(1..3) } else { random.i32(1..256) << random.u8(..5) };
        let value = (if random.bool() { magnitude } else { -magnitude }) as f32;
        match dtype {
            DType::F16 => part.copy_from_slice(&f16::from_f32(value).to_le_bytes()),
            DType::BF16 => part.copy_from_slice(&bf16::from_f32(value).to_le_bytes()),
            DType::F32 | DType::Complex64 => part.copy_from_slice(&value.to_le_bytes()),
            DType::F64 | DType::Complex128 => part.copy_from_slice(&f64::from(value).to_le_bytes()),
            DType::Bool => part[0] = u8::from(random.u8(..8) > 0) ^ u8::from(matches!(op, Op::Sum | Op::Max)),
            _ => random.fill(part),
        }
    }
    let mut words = vec![0; (len * dtype.size()).div_ceil(16)];
    for bytes in bytemuck::cast_slice_mut::<_, u8>(&mut words).chunks_mut(period.len()) {
        bytes.copy_from_slice(&period[..bytes.len()]);
    }
    words
}

/// Each rank's result of case `number`. Whether a rank reduces in place is its own choice.
fn reduced(meshes: &[(Mesh, Team)], number: u64, dtype: DType, op: Op, len: usize) -> Vec<Vec<u8>> {
    on_each(meshes, |mesh, team| {
        let (mut random, descriptor) =
            (Rng::with_seed(number << 8 | team.rank() as u64), Descriptor { dtype, shape: vec![len] });
        let (mut words, mut call) = (term(&mut random, dtype, op, len), Call::new(mesh, team, tag(number), &patient));
        let bytes = &mut bytemuck::cast_slice_mut(&mut words)[..len * dtype.size()];
        call.follow(Planned { gradients: number.is_multiple_of(2), ..Planned::default() }, None);
        let mut result = if random.bool() {
            call.all_reduce_into(None, op, &mut TensorMut::from_bytes(bytes, descriptor).unwrap()).unwrap();
            bytes.to_vec()
        } else {
            call.all_reduce(&Tensor::from_bytes(bytes, descriptor).unwrap(), op).unwrap().as_bytes().unwrap().to_vec()
        };
        // The sign of a zero in a complex product depends on the order.
        if matches!(dtype, DType::Complex64 | DType::Complex128) {
            let zeros =
                result.chunks_mut(dtype.size() / 2).filter(|part| part.iter().rev().skip(1).all(|&byte| byte == 0));
            zeros.for_each(|part| part[part.len() - 1] &= 0x7f);
        }
        result
    })
}

#[test]
fn every_op_and_dtype_gives_the_bytes_of_the_direct_algorithm() {
    let mut random = Rng::with_seed(1);
    for hosts in LAYOUTS {
        let (apart, together) = (on_hosts(hosts), on_hosts(&vec![0; hosts.len()]));
        let cases = REDUCIBLE.into_iter().flat_map(|dtype| Op::ALL.map(|op| (dtype, op)));
        let is_refused = |case: &(DType, Op)| {
            matches!(case, (DType::Bool, Op::Avg) | (DType::Complex64 | DType::Complex128, Op::Min | Op::Max))
        };
        for (number, (dtype, op)) in (0..).zip(cases.filter(|case| !is_refused(case))) {
            let most = if random.u8(..8) == 0 { 900_000 } else { 120_000 };
            let len = random.usize((64 << 10) / hosts.len() + 16..most) / dtype.size();
            let [got, expected] = [&apart, &together].map(|meshes| reduced(meshes, number, dtype, op, len));
            assert!(got == expected, "{op} of {dtype}[{len}] on {hosts:?}");
        }
    }
}

#[test]
fn all_members_get_the_same_bytes_of_a_sum_that_rounds_and_takes_several_laps() {
    for hosts in LAYOUTS {
        let term = |rank: usize, at: usize| 1.0 / (1 + rank + at % 4099) as f32;
        let sums = on_each(&on_hosts(hosts), |mesh, team| {
            let mut values: Vec<_> = (0..2_500_001).map(|at| term(team.rank(), at)).collect();
            let mut call = Call::new(mesh, team, tag(0), &patient);
            call.all_reduce_into(None, Op::Sum, &mut (&mut values[..]).into()).unwrap();
            values
        });
        assert!(sums.iter().all(|sum| *sum == sums[0]));
        let expected = |at| (0..hosts.len()).map(|rank| term(rank, at)).sum::<f32>();
        assert!(sums[0].iter().enumerate().all(|(at, sum)| (sum / expected(at) - 1.0).abs() < 1e-6));
    }
}

#[test]
fn an_ordered_sum_keeps_its_bits() {
    LAYOUTS.into_iter().for_each(|hosts| check_ordered_sums(&on_hosts(hosts), 12));
}

#[test]
fn a_sum_that_is_broken_off_leaves_terms_or_results_and_usable_links() {
    LAYOUTS[..4].iter().for_each(|hosts| assert!(break_off_sums(&on_hosts(hosts)) > 0));
}

#[test]
fn a_mismatch_drops_the_first_pieces_unread() {
    on_each(&on_hosts(LAYOUTS[0]), |mesh, team| {
        for (number, len) in [(0, 500_000 + team.rank() / 3), (1, 500_000)] {
            let (mut values, mut call) = (vec![1_f32; len], Call::new(mesh, team, tag(number), &patient));
            call.follow(Planned { gradients: true, ..Planned::default() }, None);
            let outcome = call.all_reduce_into(None, Op::Sum, &mut (&mut values[..]).into());
            assert_eq!(matches!(outcome, Err(Error::Mismatch(_))), number == 0);
            assert!(values == vec![[1.0, 4.0][number as usize]; len]);
        }
    });
}

#[test]
fn a_sum_opens_at_most_two_links_that_leave_a_host_and_each_byte_leaves_it_under_twice() {
    const LEN: usize = 3 << 17;
    for (count, each) in [(8, 3), (12, 2), (24, 1)] {
        let hosts: Vec<_> = (0..count * each).map(|rank| (rank / each) as u64).collect();
        let meshes = on_hosts(&hosts);
        let links = |mesh: &Mesh, team: &Team| {
            let own = &team.members()[team.rank()];
            team.members().iter().filter(|peer| mesh.transport_to(own, peer) == Some(Transport::Tcp)).count()
        };
        on_each(&meshes, |mesh, team| Call::new(mesh, team, tag(0), &patient).barrier().unwrap());
        let for_headers = on_each(&meshes, links);
        let sent = on_each(&meshes, |mesh, team| {
            let (mut values, mut call) = (vec![1_f32; LEN], Call::new(mesh, team, tag(1), &patient));
            call.follow(Planned { gradients: true, ..Planned::default() }, None);
            call.all_reduce_into(None, Op::Sum, &mut (&mut values[..]).into()).unwrap();
            assert!(values == vec![24.0; LEN]);
            call.bytes_sent()
        });
        for (before, after) in for_headers.into_iter().zip(on_each(&meshes, links)) {
            assert!(after <= before + 2 && after < 24 - each, "{before} links became {after}");
        }
        let (inside, between) = (2 * 4 * LEN * (each - 1) / each, 2 * 4 * LEN * (count - 1) / count / each);
        assert!(sent.iter().all(|sent| (0..8192).contains(&(sent - inside - between))), "{sent:?}");
    }
}
