//! `reknit demo`.

mod screen;
mod script;

use std::collections::BTreeSet;
use std::ffi::OsString;
use std::fs::File;
use std::io::Write;
use std::os::fd::AsRawFd;
use std::path::PathBuf;

use anyhow::{Context, Error, Result, bail, ensure};
use clap::Args;
use reknit_coordinator::{Coordinator, Options};
use reknit_jobs::train::{self, Committed, read_text};
use reknit_worker::Config;
use reknit_worker::launch::Event;
use rustix::fs::{MemfdFlags, memfd_create};

use self::screen::Screen;
use self::script::{Act, Script};
use crate::launch::{Launcher, describe};
use crate::options::within;

const OWN_DOCS: &str = concat!(
    include_str!("../../../README.md"),
    include_str!("../../../docs/architecture.md"),
    include_str!("../../../docs/protocol.md"),
);

/// Train a language model through a kill, a join and a drain, and show that the result is unchanged.
///
/// The exit status is 0 only if the weights are bit-identical to those of an undisturbed one-worker run.
#[derive(Args)]
#[command(after_help = "Example:\n  reknit demo --workers 3 --data book.txt --steps 5000")]
pub struct Demo {
    /// How many worker processes to start with.
    #[arg(long, env = "REKNIT_WORKERS", value_name = "N", default_value = "4", value_parser = within(2..=64_u32))]
    workers: u32,
    /// The text to learn. [default: Reknit's own docs]
    #[arg(long, env = "REKNIT_DATA", value_name = "FILE")]
    data: Option<PathBuf>,
    /// How many steps to train for. The three events need at least 10.
    #[arg(long, env = "REKNIT_STEPS", value_name = "N", default_value = "2000", value_parser = within(10..=1_u64 << 24))]
    steps: u64,
}

/// What a run ended with.
#[derive(Default)]
struct Ending {
    digests: BTreeSet<String>,
    finishers: Vec<String>,
}

impl Demo {
    pub fn run(self, own_command: &[OsString]) -> Result<u8> {
        let (text, source) = match &self.data {
            Some(path) => (read_text(path).map_err(Error::msg)?, path.display().to_string()),
            None => (OWN_DOCS.into(), "Reknit's own docs".into()),
        };
        // Workers read the text from this process, so a pipe will do for --data and no file is left behind.
        let mut copy = File::from(memfd_create("text", MemfdFlags::CLOEXEC)?);
        copy.write_all(&text)?;
        let train = |pace_ms: u64| {
            let data = format!("/proc/{}/fd/{}", std::process::id(), copy.as_raw_fd());
            let line =
                format!("train --data {data} --steps {} --pace {pace_ms}ms --exact --json --log error", self.steps);
            own_command.iter().cloned().chain(line.split(' ').map(Into::into)).collect()
        };

        let mut screen = Screen::new(self.steps);
        screen.say(&format!("Training a byte-level language model on {source} ({} bytes).", text.len()));
        let pace_ms = (3000 / self.steps).min(200);
        if pace_ms > 1 {
            screen.say(&format!(
                "Steps are slowed to {pace_ms} ms to make room for the events. A kill loses one attempt."
            ));
        }
        let disturbed = self.disturbed(train(pace_ms), &mut screen)?;

        screen.say("\nTraining again with one worker, undisturbed.");
        screen.restart();
        let mut launcher = Launcher::new(train(0), 0);
        launcher.start(Config::default(), Vec::new())?;
        let reference = follow(&mut launcher, None, |commit, _| {
            screen.advance(commit);
            Ok(())
        })?;
        screen.finish();

        let digests = |ending: &Ending| ending.digests.iter().cloned().collect::<Vec<_>>().join(" and ");
        screen.say(&format!("\n  weights {} with churn, on {}", digests(&disturbed), disturbed.finishers.join(", ")));
        screen.say(&format!("  weights {} with one undisturbed worker\n", digests(&reference)));
        ensure!(disturbed.digests == reference.digests, "the weights differ; this is a bug in Reknit");
        screen.say("The weights are bit-identical.");
        Ok(0)
    }

    fn disturbed(&self, command: Vec<OsString>, screen: &mut Screen) -> Result<Ending> {
        let coordinator = Coordinator::start(Options::default())?;
        let mut config = Config::default();
        (config.coordinators, config.start_workers) = (vec![coordinator.listen().to_string()], Some(self.workers));
        let mut start = |launcher: &mut Launcher, name: String| {
            config.name = name;
            launcher.start(config.clone(), Vec::new())
        };
        // Founders rank by name, so the numbers are padded to sort.
        let name = |number: u32| format!("w{number:0width$}", width = self.workers.to_string().len());
        let mut launcher = Launcher::new(command, 0);
        (0..self.workers).try_for_each(|number| start(&mut launcher, name(number)))?;
        screen.say(&format!("{} worker processes, {} steps.\n", self.workers, self.steps));

        let mut script = Script::new(self.steps);
        let ending = follow(&mut launcher, Some(0), |commit, launcher| {
            if let Some((act, stall)) = script.observe(commit) {
                let event = match act {
                    Act::Kill => format!("{} (rank 0) was killed with SIGKILL", name(0)),
                    Act::Join => format!("{} joined and fetched the state", name(self.workers)),
                    Act::Drain => format!("{} was drained with SIGTERM", name(1)),
                };
                screen.event(commit, &event, stall);
            }
            screen.advance(commit);
            screen.milestone(commit);
            match script.due() {
                Some(Act::Kill) => launcher.worker(0).context("rank 0 has ended by itself")?.kill(),
                Some(Act::Join) => start(launcher, name(self.workers))?,
                Some(Act::Drain) => launcher.worker(1).context("a worker has ended by itself")?.drain(),
                None => {}
            }
            Ok(())
        })?;
        ensure!(script.is_over(), "the job finished before all three events had happened; give it more --steps");
        Ok(ending)
    }
}

/// Follows a run to its end, and calls `on_step` with the first report of each step.
fn follow(
    launcher: &mut Launcher,
    victim: Option<usize>,
    mut on_step: impl FnMut(&Committed, &mut Launcher) -> Result<()>,
) -> Result<Ending> {
    let (mut ending, mut next_step) = (Ending::default(), 0);
    while launcher.running().next().is_some() {
        match launcher.poll() {
            Some((_, Event::Line(line))) => match serde_json::from_slice(&line) {
                Ok(train::Event::Commit(commit)) if commit.step >= next_step => {
                    next_step = commit.step + 1;
                    on_step(&commit, launcher)?;
                }
                Ok(train::Event::Done { worker, digest, .. }) => {
                    ending.digests.insert(digest);
                    ending.finishers.push(worker);
                }
                // A step that another worker has already reported, or a line that the kill cut short.
                _ => {}
            },
            Some((number, Event::Ended(status))) => {
                let status = status?;
                if !status.success() && (Some(number) != victim || next_step == 0) {
                    bail!("{} {}", launcher.name(number), describe(status));
                }
            }
            _ => {}
        }
    }
    ensure!(!ending.digests.is_empty(), "no worker finished the job");
    ending.finishers.sort();
    Ok(ending)
}
