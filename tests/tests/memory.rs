//! What gathers and parsers allocate. It is a program of its own, because it counts through the global allocator.
#![allow(unsafe_code)]

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;

use reknit_collectives::{Call, Error, Gathering, Tag};
use reknit_tests::{Threads, meshes, on_each, patient};
use reknit_worker::{DType, Descriptor, Nested, Tensor, Transport};

thread_local! {
    /// The bytes that this thread holds, and the most that it has held.
    static HELD: Cell<(isize, isize)> = const { Cell::new((0, 0)) };
}

struct Counting;

fn count(change: isize) {
    let (held, most) = HELD.get();
    HELD.set((held + change, most.max(held + change)));
}

// SAFETY: every call is passed on to the system's allocator unchanged.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        count(layout.size() as isize);
        // SAFETY: as above.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        count(-(layout.size() as isize));
        // SAFETY: as above.
        unsafe { System.dealloc(pointer, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

/// What `work` returns, and the most that it had allocated at any moment.
fn peak<T>(work: impl FnOnce() -> T) -> (T, usize) {
    HELD.set((0, 0));
    (work(), HELD.get().1 as usize)
}

const FIXED: usize = 1 << 20;

#[test]
fn a_gather_needs_its_output_and_a_fixed_amount() {
    for transport in [Transport::Shm, Transport::Tcp] {
        let program = |rank: usize, job: &reknit_worker::Job| {
            let (world, columns) = (job.world(), [1000, 1, 4000][rank]);
            let (x, output) =
                (Tensor::from_vec(vec![1.0_f32; 1000 * columns], &[1000, columns]).unwrap(), 4 * 5_001_000);
            let transposed = x.clone().strided(&[1000, columns], &[1, 1000], 0).unwrap();
            let peaks = [
                peak(|| world.all_gather(&x).unwrap()).1,
                peak(|| world.all_gather(&transposed).unwrap()).1,
                peak(|| world.all_gather_nested(&Nested::list([&x])).unwrap()).1,
                peak(|| world.all_gather_concat(&Nested::map([("x", &transposed)]), 1).unwrap()).1,
            ];
            assert!(peaks.iter().all(|peak| (output..output + FIXED).contains(peak)), "{peaks:?}");
        };
        Threads::default().run_with(3, |_, config| config.transport = transport, program);
    }
}

#[test]
fn absurd_arguments_are_refused_on_every_member_before_anything_is_allocated() {
    Threads::default().run(2, |rank, job| {
        let one = Tensor::from(vec![0_u8]);
        let huge = one.clone().strided(&[1 << 40], &[0], 0).unwrap();
        let deep = (0..33).fold(Nested::from(&one), |inner, _| Nested::List(vec![inner]));
        let cases = [
            (huge.clone().into(), "its machine's memory"),
            (Nested::list([&huge, &huge]), "1 TiB"),
            (deep, "32 levels"),
        ];
        for (absurd, limit) in cases {
            let x = if rank == 1 { absurd } else { Nested::from(&one) };
            let (error, peak) = peak(|| job.world().all_gather_nested(&x).unwrap_err());
            assert!(error.to_string().contains(limit) && peak < FIXED, "{error}: {peak}");
        }
        let (error, peak) = peak(|| job.world().all_reduce([&one, &huge][rank], reknit_worker::Op::Sum).unwrap_err());
        assert!(error.to_string().contains("r1 called all_reduce with unusable arguments") && peak < FIXED, "{error}");
        assert!(job.world().barrier().is_ok());
    });
}

/// An outline as it travels. A sound member never sends these.
#[derive(Clone, serde::Serialize, serde::Deserialize)]
enum Node {
    Tensor(Descriptor),
    Encoded,
    List(usize),
}

#[test]
fn absurd_descriptors_from_a_peer_are_refused_before_anything_is_allocated() {
    let tensor = |shape: Vec<usize>| Node::Tensor(Descriptor { dtype: DType::F32, shape });
    let cases = [
        (vec![tensor(vec![1 << 62, 1 << 62])], "1 TiB"),
        (vec![tensor(vec![1; 65])], "65 dimensions"),
        (vec![Node::List(1 << 60)], "claims more parts"),
        ([vec![Node::List(1); 1000], vec![tensor(vec![])]].concat(), "32 levels"),
        (vec![tensor(vec![]), tensor(vec![])], "left over"),
    ];
    on_each(&meshes(&[Transport::Shm; 2], |_| {}), |mesh, team| {
        let mut call = Call::new(mesh, team, Tag::default(), &patient);
        for (outline, limit) in &cases {
            if team.rank() == 1 {
                // The digest of expecting no shapes, and the outline.
                call.share(
                    "all_gather()",
                    Ok((xxhash_rust::xxh3::xxh3_64(&[0, 0, 0]), Some((outline.clone(), vec![0_u8])))),
                )
                .unwrap();
                continue;
            }
            let (result, peak) =
                peak(|| call.all_gather(&Tensor::from(vec![1.0_f32]).into(), &Gathering::default(), None));
            assert!(
                matches!(&result, Err(Error::Mismatch(text)) if text.contains(limit)) && peak < FIXED,
                "{result:?}"
            );
        }
    });
}

#[test]
fn mutated_frames_descriptors_and_manifests_cause_no_panic_and_no_large_allocation() {
    use reknit_tests::fuzz;
    let mut random = fastrand::Rng::with_seed(0);
    for (name, target) in
        [("frames", fuzz::frames as fn(&[u8])), ("descriptors", fuzz::descriptors), ("manifests", fuzz::manifests)]
    {
        for seed in fuzz::seeds(name).iter().cycle().take(20_000) {
            let mut bytes = seed.clone();
            for _ in 0..random.usize(..4) {
                let at = random.usize(..bytes.len());
                match random.u8(..4) {
                    0 => bytes[at] = random.u8(..),
                    1 => drop(bytes.splice(at..at, vec![[0xff, b'9', 0x7f][random.usize(..3)]; random.usize(1..12)])),
                    2 => bytes.truncate(at + 1),
                    _ => bytes[at] ^= 1 << random.u8(..8),
                }
            }
            assert!(peak(|| target(&bytes)).1 < 4 << 20, "{name}: {bytes:?}");
        }
    }
}
