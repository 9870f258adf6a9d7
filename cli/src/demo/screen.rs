//! The demo's output: lines, and under them a progress bar if there is a terminal.

use std::io::IsTerminal;
use std::time::Duration;

use indicatif::{ProgressBar, ProgressDrawTarget, ProgressStyle};
use reknit_jobs::train::Committed;

/// The loss of a model that knows nothing: ln 256.
const FIRST_LOSS: f64 = 5.545;
const GAUGE: f64 = 40.0;

pub struct Screen {
    steps: u64,
    bar: ProgressBar,
    /// The losses since the last milestone, and how many they are.
    losses: (f64, u32),
}

impl Screen {
    pub fn new(steps: u64) -> Screen {
        let target =
            if std::io::stdout().is_terminal() { ProgressDrawTarget::stdout() } else { ProgressDrawTarget::hidden() };
        let style =
            ProgressStyle::with_template("  {bar:36.cyan/blue} {pos}/{len}  {msg}").expect("the template is valid");
        Screen { steps, bar: ProgressBar::with_draw_target(Some(steps), target).with_style(style), losses: (0.0, 0) }
    }

    pub fn say(&self, line: &str) {
        self.bar.suspend(|| crate::stdout::write(format!("{line}\n")));
    }

    pub fn advance(&self, commit: &Committed) {
        self.bar.set_message(format!("loss {:.3}  workers {}", commit.loss, commit.members));
        self.bar.set_position(commit.step + 1);
    }

    /// Prints the mean loss at the first step and at every tenth of the run.
    pub fn milestone(&mut self, commit: &Committed) {
        self.losses = (self.losses.0 + commit.loss, self.losses.1 + 1);
        if commit.step == 0 || (commit.step + 1) * 10 / self.steps > commit.step * 10 / self.steps {
            let (sum, count) = std::mem::take(&mut self.losses);
            let loss = sum / f64::from(count);
            let gauge = if self.bar.is_hidden() { 0.0 } else { (loss / FIRST_LOSS).min(1.0) * GAUGE };
            let line = format!("  step {:>5}  loss {loss:.3}  {}", commit.step, "▪".repeat(gauge as usize));
            self.say(line.trim_end());
        }
    }

    pub fn event(&self, commit: &Committed, event: &str, stall: Duration) {
        let (step, members, stall) = (commit.step, commit.members, stall.as_secs_f64() * 1e3);
        let line = format!("  step {step:>5}  {event}: stall {stall:.1} ms, workers {members}");
        let plain = self.bar.is_hidden() || std::env::var_os("NO_COLOR").is_some();
        self.say(&if plain { line } else { format!("\x1b[1;33m{line}\x1b[0m") });
    }

    pub fn restart(&self) {
        self.bar.reset();
    }

    pub fn finish(&self) {
        self.bar.finish_and_clear();
    }
}

impl Drop for Screen {
    fn drop(&mut self) {
        self.finish();
    }
}
