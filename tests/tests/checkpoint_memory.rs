//! What checkpoints allocate. It is a program of its own with one test, because it reads the peak of the whole process.

use std::collections::BTreeMap;
use std::sync::Barrier;

use reknit_tests::Threads;
use reknit_worker::{Loop, Result, Sharded, Shards, State, Tensor};

/// The elements of each tensor, which has 64 MiB.
const LEN: usize = 1 << 24;
const SIDE: usize = 1 << 12;

struct Model {
    weights: Vec<f32>,
    moment: Sharded<1>,
}

impl State for Model {
    fn save(&self) -> BTreeMap<String, Tensor<'_>> {
        let weights = Tensor::from(&self.weights[..]);
        let repeated = weights.clone().strided(&[SIDE, SIDE], &[0, 1], 0).unwrap();
        [("weights".into(), weights), ("strided".into(), repeated)].into()
    }

    fn load(&mut self, tensors: BTreeMap<String, Tensor<'static>>) -> Result<()> {
        self.weights.copy_from_slice(tensors["weights"].as_slice()?);
        Ok(())
    }

    fn shards(&self) -> BTreeMap<String, Shards> {
        [("moment".into(), self.moment.shards())].into()
    }
}

fn resident(field: &str) -> usize {
    let status = std::fs::read_to_string("/proc/self/status").unwrap();
    let line = status.lines().find_map(|line| line.strip_prefix(field)).unwrap();
    1024 * line.split_whitespace().next().unwrap().parse::<usize>().unwrap()
}

/// By how much the resident memory has risen at most, while all threads at `barrier` did their `work`.
fn rise(barrier: &Barrier, work: impl FnOnce()) -> usize {
    if barrier.wait().is_leader() {
        // That resets the peak.
        std::fs::write("/proc/self/clear_refs", "5").unwrap();
    }
    barrier.wait();
    let before = resident("VmRSS:");
    barrier.wait();
    work();
    barrier.wait();
    resident("VmHWM:").saturating_sub(before)
}

#[test]
fn a_save_needs_a_fixed_amount_for_each_writer() {
    for workers in [1, 2] {
        let (folder, barrier) = (tempfile::tempdir().unwrap(), Barrier::new(workers));
        let weights = Vec::from_iter((0..LEN).map(|at| at as f32));
        let rises = Threads::default().run_with(
            workers,
            |_, config| config.checkpoint_dir = Some(folder.path().into()),
            |_, job| {
                let mut model = Model { weights: weights.clone(), moment: Sharded::new(["moment"], LEN, 1).unwrap() };
                let mut rounds = job.rounds(Loop::plain(2)).unwrap();
                while rounds.begin(&mut model).unwrap().unwrap().commit().unwrap().is_none() {}
                model
                    .moment
                    .update(&mut model.weights, |_, weights, [moment]| moment.copy_from_slice(weights))
                    .unwrap();
                rise(&barrier, || job.save(&model).unwrap())
            },
        );
        // A copy would be 192 MiB.
        assert!(rises[0] < workers * (32 << 20), "{rises:?}");
        let saved = reknit_worker::load(folder.path()).unwrap();
        let floats = |name: &str| saved[name].as_slice::<f32>().unwrap();
        assert!(floats("weights") == weights && floats("moment") == weights);
        assert!(floats("strided") == weights[..SIDE].repeat(SIDE));
    }
}
