//! State on the GPU that goes to a joiner.

use std::collections::BTreeMap;
use std::time::Duration;

use reknit_worker::{Gpu, Job, Loop, Result, State, Tensor};

use crate::ending::may_end;
use crate::sums::{check_sum, committed, full_of, launch_sum};

/// Tensors of bytes on the GPU, by name. Their lengths are odd.
struct OddState(BTreeMap<String, Tensor<'static>>);

impl State for OddState {
    fn save(&self) -> BTreeMap<String, Tensor<'_>> {
        self.0.clone()
    }

    fn load(&mut self, tensors: BTreeMap<String, Tensor<'static>>) -> Result<()> {
        self.0 = tensors;
        Ok(())
    }
}

impl OddState {
    /// What the state is after a number of steps.
    fn after(gpu: &Gpu, steps: u64) -> Result<OddState> {
        let tensor = |len: u64| Ok((len.to_string(), gpu.upload(&OddState::bytes(len, steps).into())?));
        [1001, 3, 77_777, 13, 222_223].into_iter().map(tensor).collect::<Result<_>>().map(OddState)
    }

    fn bytes(len: u64, steps: u64) -> Vec<u8> {
        (0..len).map(|at| ((at + len + steps) % 251) as u8).collect()
    }

    fn check(&self, steps: u64) -> Result<()> {
        for tensor in self.0.values() {
            assert!(tensor.is_on_gpu() && tensor.to_vec::<u8>()? == OddState::bytes(tensor.byte_len() as u64, steps));
        }
        Ok(())
    }
}

/// Takes steps with an [`OddState`] until the test lets it end.
pub fn odd_state(job: &Job) -> Result<()> {
    let (world, gpu) = (job.world(), job.gpu().expect("this worker has a GPU"));
    let (mut state, mut steps, mut size) = (OddState::after(gpu, 0)?, job.steps(Loop::plain(1 << 40))?, 0);
    println!("{} has its own state", job.worker());
    while let Some(step) = steps.next(&mut state)? {
        let index = step.index();
        state.check(index)?;
        let launched = launch_sum(world, &full_of(job, 7)?)
            .and_then(|sum| Ok((sum, launch_sum(world, &vec![i32::from(may_end())].into())?)));
        let Some((sum, ending)) = committed(launched, step)? else { continue };
        check_sum(&sum, 7)?;
        state = OddState::after(gpu, index + 1)?;
        if std::mem::replace(&mut size, sum.members().len()) != size {
            println!("stepped among {size}");
        }
        if ending.to_vec::<i32>()? != [0] {
            println!("{} steps left the right state", index + 1);
            break;
        }
    }
    Ok(())
}

/// Tensors on the GPU into which a joiner receives, so that all else that it allocates is staging.
struct LargeState(BTreeMap<String, Tensor<'static>>);

impl State for LargeState {
    fn save(&self) -> BTreeMap<String, Tensor<'_>> {
        self.0.clone()
    }

    fn homes(&self) -> Result<BTreeMap<String, Tensor<'static>>> {
        Ok(self.0.clone())
    }

    fn load(&mut self, tensors: BTreeMap<String, Tensor<'static>>) -> Result<()> {
        self.0 = tensors;
        Ok(())
    }
}

/// Takes steps with a state of 384 MiB, most of it in one tensor, until there are two members. Both must then have w0's.
pub fn large_state(job: &Job) -> Result<()> {
    let gpu = job.gpu().expect("this worker has a GPU");
    let lengths = [("large", 300 << 20), ("small", 84 << 20)];
    // The pattern's length is odd, so a piece in the wrong place shows.
    let bytes = |worker: &str, len: usize| {
        let mut bytes = format!("{worker}'s own bytes.").into_bytes().repeat(len / 15 + 1);
        bytes.truncate(len);
        bytes
    };
    let own = lengths.map(|(name, len)| Ok((name.into(), gpu.upload(&bytes(job.worker(), len).into())?)));
    let (mut state, mut steps) =
        (LargeState(own.into_iter().collect::<Result<_>>()?), job.steps(Loop::plain(1 << 40))?);
    while let Some(step) = steps.next(&mut state)? {
        let index = step.index();
        match committed(Ok(job.world().size()), step)? {
            Some(2) => break,
            Some(_) if index == 0 => println!("stepped among 1"),
            _ => std::thread::sleep(Duration::from_millis(5)),
        }
    }
    drop(steps);
    for (name, len) in lengths {
        assert!(state.0[name].to_vec::<u8>()? == bytes("w0", len), "the {name} tensor is wrong");
    }
    Ok(())
}
