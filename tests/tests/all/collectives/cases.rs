//! Failures that people report against other systems, each on both transports.

use half::{bf16, f16};
use reknit_tests::{Process, Threads};
use reknit_worker::{DType, Descriptor, Error, Group, Job, Members, Nested, Op, Tensor, TensorMut, Transport};

use super::{assert_says, marked, mismatch, tensor, value};

/// Runs `program` on each transport, and then checks that the world is still usable.
fn on(size: usize, program: impl Fn(usize, &Job, &Group) + Sync) {
    for transport in [Transport::Shm, Transport::Tcp] {
        Threads::default().run_with(
            size,
            |_, config| config.transport = transport,
            |rank, job| {
                program(rank, job, job.world());
                let count = value(job.world().all_reduce(&Tensor::from(vec![1]), Op::Sum));
                assert_eq!(count, Tensor::from(vec![size as i32]));
            },
        );
    }
}

fn named(job: &Job, name: &str, members: &[&str]) -> Group {
    job.group(name, Members::named(members.iter().copied())).unwrap()
}

#[test]
fn shapes_differ_in_every_dimension_and_in_their_number() {
    let shapes: [&[usize]; 5] = [&[5, 2], &[4, 3], &[], &[1, 0, 2], &[300, 7, 11]];
    on(5, |rank, _, world| {
        let all: Vec<_> = (0..5).map(|rank| marked(rank, shapes[rank])).collect();
        assert_eq!(value(world.all_gather(&all[rank])), all);
        for same in [&[1, 0, 2][..], &[]] {
            let all: Vec<_> = (0..5).map(|rank| marked(rank, same)).collect();
            assert_eq!(value(world.all_gather(&all[rank])), all);
        }
    });
}

#[test]
fn a_non_member_gets_none_at_once_whatever_it_passes() {
    on(4, |rank, job, world| {
        let group = named(job, "three", &["r1", "r2", "r3"]);
        let own = |rank| marked(rank, &[rank + 1, rank + 2, rank + 3]);
        if rank == 0 {
            // The members have not called yet: they wait for this worker's barrier.
            let x = Tensor::from(vec![0_u8]);
            assert!(group.all_gather(&x).unwrap().is_none() && group.all_gather_given(&x, &[]).unwrap().is_none());
            assert!(group.broadcast(None, 99).unwrap().is_none() && group.recv(99).unwrap().is_none());
            assert!(group.reduce_scatter_flat(&marked(0, &[]), Op::Sum).unwrap().is_none());
            assert!(group.start_send(x, 99).wait().unwrap().is_none());
            assert_eq!((group.rank(), group.size()), (None, 3));
        }
        world.barrier().unwrap();
        if rank > 0 {
            assert_eq!(value(group.all_gather(&own(rank))), [own(1), own(2), own(3)]);
        }
    });
}

#[test]
fn a_wrong_given_shape_fails_everywhere() {
    on(3, |rank, _, world| {
        let (x, right) = (marked(rank, &[rank + 1, 2]), [vec![1, 2], vec![2, 2], vec![3, 2]]);
        let wrong = [vec![1, 2], vec![2, 3], vec![3, 2]];
        assert_says(&mismatch(world.all_gather_given(&x, &wrong)), &["expects f32[2, 3] of r1, which has f32[2, 2]"]);
        // Only r0 is wrong, and about another member.
        let given = if rank == 0 { &wrong } else { &right };
        assert_says(&mismatch(world.all_gather_given(&x, given)), &["r0 called", "expects f32[2, 3] of r1"]);
        assert_says(&mismatch(world.all_gather_given(&x, &right[..2])), &["a list of 2 for 3 members"]);
        let some_give = if rank == 1 { world.all_gather(&x) } else { world.all_gather_given(&x, &right) };
        assert_eq!(value(some_give)[2], marked(2, &[3, 2]));
    });
}

#[test]
fn dtypes_that_differ_are_named_with_their_workers() {
    on(2, |rank, _, world| {
        let x = if rank == 0 { tensor(&[2], |_| bf16::ONE) } else { marked(1, &[2]) };
        assert_says(
            &mismatch(world.all_gather(&x)),
            &["r0 called all_gather() with bf16", "r1 called all_gather() with f32"],
        );
        assert_says(&mismatch(world.all_gather_given(&x, &[vec![2], vec![2]])), &["with bf16", "with f32"]);
        assert_says(&mismatch(world.all_reduce(&x, Op::Sum)), &["r0 called all_reduce(bf16[2], sum)", "f32[2]"]);
        assert_says(&mismatch(world.gather(&x, 1)), &["with bf16", "with f32"]);
        assert_says(&mismatch(world.all_to_all(&[x.clone(), x.clone()])), &["with bf16", "with f32"]);
        let nested = Nested::map([("boxes", Nested::list([&x]))]);
        assert_says(&mismatch(world.all_gather_nested(&nested)), &["bf16 at [\"boxes\"][0]", "f32 at [\"boxes\"][0]"]);
    });
}

#[test]
fn sizes_that_differ_leave_buffers_untouched() {
    on(2, |rank, _, world| {
        let mut x = vec![7.0_f32; 409_600 - 2 * rank];
        let text = mismatch(world.all_reduce_in_place(&mut TensorMut::from(&mut x[..]), Op::Sum));
        assert_says(&text, &["r0 called all_reduce(f32[409600], sum)", "r1 called all_reduce(f32[409598], sum)"]);
        assert!(x.iter().all(|&element| element == 7.0));
    });
}

#[test]
fn operations_and_roots_that_differ_are_listed_with_the_sequence_number() {
    on(2, |rank, _, world| {
        world.barrier().unwrap();
        let x = marked(rank, &[2]);
        let text = if rank == 0 { mismatch(world.barrier()) } else { mismatch(world.broadcast(&x, 0)) };
        assert_eq!(text, "call #1 of group \"world\" cannot run: r0 called barrier(); r1 called broadcast(from r0)");
        assert_says(&mismatch(world.gather(&x, rank)), &["gather(to r0)", "gather(to r1)"]);
        assert_says(&mismatch(world.reduce(&x, Op::Sum, 5 * rank)), &["there is no rank 5 among 2"]);
        assert_says(&mismatch(world.all_reduce(&x, [Op::Sum, Op::Max][rank])), &["sum)", "max)"]);
        assert_says(&mismatch(world.scatter(&[x], 0)), &["r0 called", "1 tensors to send, not 2"]);
    });
}

#[test]
fn groups_keep_the_views_order_and_form_in_any_order() {
    on(4, |rank, job, _| {
        if let Some(all) = named(job, "odd", &["r3", "r1"]).all_gather(&marked(rank, &[1])).unwrap() {
            assert_eq!((all.members(), &all.value[..]), (vec!["r1", "r3"], &[marked(1, &[1]), marked(3, &[1])][..]));
        }
        let mut groups = [("a", ["r0", "r3"]), ("b", ["r0", "r1"])];
        groups.rotate_left(rank % 2);
        let mut groups = groups.map(|(name, members)| named(job, name, &members));
        groups.rotate_left(rank % 2);
        let sums = groups.map(|group| group.all_reduce(&Tensor::from(vec![rank as i32]), Op::Sum).unwrap());
        let sums = sums.map(|sum| sum.map(|sum| sum.to_vec::<i32>().unwrap()[0]));
        assert_eq!(sums, [[Some(3), Some(1)], [None, Some(1)], [None, None], [Some(3), None]][rank]);
    });
}

#[test]
fn a_cycle_of_waits_is_an_error_that_names_it() {
    on(2, |rank, job, _| {
        let groups = ["A", "B"].map(|name| named(job, name, &["r0", "r1"]));
        let text = mismatch(groups[rank].barrier());
        assert_says(
            &text,
            &["r0 waits in barrier #0 of group \"A\" for r1", "r1 waits in barrier #0 of group \"B\" for r0"],
        );
        groups.iter().for_each(|group| value(group.barrier()));
        // Two sends that each wait for the other's receive.
        assert_says(&mismatch(job.world().send(&marked(rank, &[1]), 1 - rank)), &["a cycle", "world: r0 to r1"]);
    });
}

#[test]
fn reduce_scatter_in_each_form() {
    on(2, |rank, _, world| {
        let mut chunks = [[[0, 1], [2, 3]], [[4, 5], [6, 7]]][rank];
        let mut views = chunks.each_mut().map(|chunk| TensorMut::from(&mut chunk[..]));
        world.reduce_scatter_in_place(&mut views, Op::Sum, 0).unwrap();
        assert_eq!(chunks[0], [[4, 6], [8, 10]][rank]);
        let flat = tensor(&[4], |index| (index + rank) as i32);
        assert_eq!(
            value(world.reduce_scatter_flat(&flat, Op::Sum)),
            Tensor::from([vec![1, 3], vec![5, 7]][rank].clone())
        );
    });
    on(3, |rank, _, world| {
        for scale in [1, 50_000] {
            let sizes = [3 * scale, 0, 2 * scale];
            let chunks = sizes.map(|size| tensor(&[size], |index| (index * (rank + 1)) as i64));
            assert_eq!(value(world.reduce_scatter(&chunks, Op::Sum)), tensor(&[sizes[rank]], |index| 6 * index as i64));
        }
        let uneven = value(world.reduce_scatter_flat(&tensor(&[4, 2], |index| index as i32), Op::Max));
        assert_eq!(uneven, tensor(&[[2, 1, 1][rank], 2], |index| (index + [0, 4, 6][rank]) as i32));
    });
}

#[test]
fn bools_nans_halves_and_types_that_cannot_be_reduced() {
    on(2, |rank, _, world| {
        for (op, second) in [(Op::Sum, true), (Op::Max, true), (Op::Prod, false), (Op::Min, false)] {
            assert_eq!(
                value(world.all_reduce(&Tensor::from(vec![true, rank == 1]), op)),
                Tensor::from(vec![true, second])
            );
        }
        for op in Op::ALL {
            let x = tensor(&[2], |index| if index == rank { f32::NAN } else { 1.0 });
            assert!(value(world.all_reduce(&x, op)).to_vec::<f32>().unwrap().iter().all(|element| element.is_nan()));
        }
        let fp8 = Tensor::from_bytes(&[1, 2, 3], Descriptor { dtype: DType::F8E4M3, shape: vec![3] }).unwrap();
        assert_eq!(value(world.all_gather(&fp8)), [fp8.clone(), fp8.clone()]);
        assert_says(&mismatch(world.all_reduce(&fp8, Op::Sum)), &["f8e4m3 can be moved but not reduced"]);
    });
    // In half precision, 2048 + 1 is 2048.
    on(5, |rank, _, world| {
        for len in [1, 100_000] {
            let x = tensor(&[len], |_| f16::from_f32(if rank == 0 { 2048.0 } else { 1.0 }));
            assert_eq!(value(world.all_reduce(&x, Op::Sum)), tensor(&[len], |_| f16::from_f32(2052.0)));
        }
    });
}

#[test]
fn structures_are_gathered_whole_or_joined_leaf_by_leaf() {
    let own = |rank: usize| {
        let classes = (rank..3).map(|class| (class as i64, marked(rank, &[2, rank + class])));
        let crops = (0..=rank).map(|_| marked(rank, &[1, 20_000]));
        Nested::map([("classes", Nested::map(classes)), ("crops", Nested::list(crops))])
    };
    on(3, |rank, _, world| {
        assert_eq!(value(world.all_gather_nested(&own(rank))), [own(0), own(1), own(2)]);
        assert_eq!(value(world.broadcast_nested(Some(&own(rank)), 2)), own(2));

        let joined = value(world.all_gather_concat(&own(rank), -1));
        let at = |key, index: i64| joined.get(key).unwrap().get(index).unwrap().tensor().unwrap();
        assert_eq!(at("classes", 0).shape(), [2, 0]);
        assert_eq!(at("classes", 1).to_vec::<f32>().unwrap(), [0.0, 1e6, 1e6 + 1.0, 1.0, 1e6 + 2.0, 1e6 + 3.0]);
        assert_eq!([0, 1, 2].map(|index| at("crops", index).shape()[1]), [60_000, 40_000, 20_000]);

        let text = mismatch(world.all_gather_concat(&own(rank), 0));
        assert_says(
            &text,
            &[
                "r0 called all_gather(concat=0) with f32[2, 1] at [\"classes\"][1]",
                "r2 called all_gather(concat=0) with nothing",
            ],
        );
        let kinds = if rank == 0 { Nested::list([marked(0, &[1])]) } else { own(rank) };
        assert_says(&mismatch(world.all_gather_concat(&kinds, 0)), &["with a list", "with a map"]);
        let scalars = value(world.all_gather_concat(&tensor(&[], |_| rank as i32).into(), 0));
        assert_eq!(scalars, Tensor::from(vec![0, 1, 2]).into());
    });
}

#[test]
fn sends_involve_only_their_two_ends_and_handles_keep_their_order() {
    on(3, |rank, _, world| {
        let (next, before) = ((rank + 1) % 3, (rank + 2) % 3);
        let sends = [1, 200_000, 0].map(|len| world.start_send(marked(rank, &[len]), next));
        let sums = [1, 2].map(|scale| world.start(move |world| world.all_reduce(&Tensor::from(vec![scale]), Op::Sum)));
        let first = world.start_recv(before);
        assert_eq!(value(world.recv(before)), marked(before, &[200_000]));
        assert_eq!(value(first.wait()), marked(before, &[1]));
        assert_eq!(value(world.recv(before)), marked(before, &[0]));
        assert_eq!(sums.map(|sum| value(sum.wait())), [Tensor::from(vec![3]), Tensor::from(vec![6])]);
        sends.into_iter().for_each(|send| value(send.wait()));
        assert!(matches!(world.send(&marked(0, &[1]), rank), Err(Error::Invalid(_))));
    });
}

#[test]
fn the_example_gathers_in_its_subgroup() {
    let run = Process::start(crate::REKNIT, &format!("run -n 4 -- {}", env!("CARGO_BIN_EXE_example-ragged")));
    let output = run.succeed().stdout().join("\n");
    assert_says(
        &output,
        &["w0 is not an", "boxes of w3: [3, 4]", "class 1: [0.2, 0.2, 0.3, 0.3]", "w2 counts 6 boxes"],
    );
}

#[test]
fn the_benchmark_checks_every_collective_and_prints_a_table_or_json() {
    let all = "all_reduce,all_gather,reduce_scatter,broadcast,reduce,gather,scatter,all_to_all,sendrecv";
    for options in ["", "-d bf16 -o avg --shapes pushed --transport tcp", "-d i8 -o prod --shapes given"] {
        let arguments = format!("bench -n 3 --collectives {all} -b 24 -e 3M -f 256 --iters 2 --json {options}");
        let lines = Process::start(crate::REKNIT, &arguments).succeed().stdout();
        let rows: Vec<reknit_jobs::bench::Row> = lines.iter().map(|line| serde_json::from_str(line).unwrap()).collect();
        assert!(
            rows.iter()
                .map(|row| (row.size, row.workers, row.wrong))
                .eq([24, 6144, 1_572_864].map(|size| (size, 3, 0)).repeat(9))
        );
        assert!((rows[2].busbw / rows[2].algbw - 4.0 / 3.0).abs() < 1e-9);
    }
    let table =
        Process::start(crate::REKNIT, "bench --collectives all_reduce -b 1K -e 1K --iters 2").succeed().stdout();
    assert_eq!((&table[0][..], table.len()), ("# all_reduce on 2 workers", 4));
    assert!(table[3].split_whitespace().take(4).eq(["1024", "256", "f32", "sum"]));
}

#[test]
fn work_in_the_background_may_use_any_copy_of_its_group_and_its_cycles_are_found() {
    on(2, |rank, _, world| {
        let copy = world.clone();
        value(world.start(move |_| copy.barrier()).wait());
        assert_says(&mismatch(world.start(move |world| world.send(&marked(0, &[1]), 1 - rank)).wait()), &["a cycle"]);
    });
}

#[test]
fn a_structure_that_one_member_cannot_take_fails_on_all() {
    on(2, |rank, _, world| {
        let (x, list) = (marked(rank, &[1]), Nested::list([marked(rank, &[1])]));
        let text = if rank == 0 { mismatch(world.all_gather(&x)) } else { mismatch(world.all_gather_nested(&list)) };
        assert_says(&text, &["r0 called all_gather() for plain tensors", "r1 called all_gather() with a structure"]);
        let text = if rank == 0 {
            mismatch(world.broadcast(None, 1))
        } else {
            mismatch(world.broadcast_nested(Some(&list), 1))
        };
        assert_says(&text, &["r0 called broadcast(from r1) for plain tensors"]);
        assert_says(&mismatch(world.all_gather_concat(&list, 3)), &["f32[1], which has no dimension 3"]);
    });
}
