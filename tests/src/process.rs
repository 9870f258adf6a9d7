//! A child process whose output can be waited for. It is killed when dropped.

use std::ffi::OsStr;
use std::io::{BufRead, BufReader, Read};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, ExitStatus, Stdio};
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex};
use reknit_jobs::train::{Committed, Event};
use rustix::process::{Pid, Signal, kill_process};

/// How long anything is waited for. It only bounds a test that has failed; no test depends on it to pass.
pub const PATIENCE: Duration = Duration::from_secs(90);

/// Polls `probe` until it gives something, for state that no process announces.
#[track_caller]
pub fn eventually<T>(what: &str, mut probe: impl FnMut() -> Option<T>) -> T {
    let deadline = Instant::now() + PATIENCE;
    loop {
        if let Some(found) = probe() {
            return found;
        }
        assert!(Instant::now() < deadline, "timed out waiting for {what}");
        std::thread::sleep(Duration::from_millis(2));
    }
}

/// The state of a process or a thread, by its folder in `/proc`.
fn state(folder: &Path) -> Option<char> {
    std::fs::read_to_string(folder.join("stat")).ok()?.rsplit_once(") ")?.1.chars().next()
}

/// The folders of a process's threads.
fn threads(pid: u32) -> impl Iterator<Item = PathBuf> {
    std::fs::read_dir(format!("/proc/{pid}/task")).into_iter().flatten().flatten().map(|thread| thread.path())
}

/// Whether a process exists and is not a zombie.
pub fn is_running(pid: u32) -> bool {
    state(format!("/proc/{pid}").as_ref()).is_some_and(|state| state != 'Z')
}

/// Sends a signal, and for SIGSTOP waits until the process is frozen. The kernel hands that signal to one thread, and the
/// others run on until that one gets a core.
pub(crate) fn send(pid: u32, signal: Signal) {
    kill_process(Pid::from_raw(pid as i32).expect("a process id"), signal).expect("the process exists");
    if signal == Signal::STOP {
        let is_still = |thread: PathBuf| matches!(state(&thread), None | Some('T' | 'Z' | 'X'));
        eventually("every thread to stop", || threads(pid).all(is_still).then_some(()));
    }
}

#[derive(Default)]
struct Output {
    stdout: Vec<String>,
    stderr: Vec<String>,
    /// The lines of stdout that are `reknit train --json` commits.
    commits: Vec<Committed>,
    closed_streams: usize,
}

pub struct Process {
    label: String,
    child: Mutex<Child>,
    output: Arc<(Mutex<Output>, Condvar)>,
}

impl Process {
    /// `program` with `arguments`, which are split at spaces, and without this process's `REKNIT_*` variables.
    pub fn command(program: impl AsRef<OsStr>, arguments: &str) -> Command {
        let mut command = Command::new(program);
        command.args(arguments.split_whitespace()).env_remove("WORLD_SIZE");
        for (name, _) in std::env::vars_os().filter(|(name, _)| name.to_string_lossy().starts_with("REKNIT_")) {
            command.env_remove(name);
        }
        command
    }

    pub fn start(program: impl AsRef<OsStr>, arguments: &str) -> Process {
        Process::spawn(&mut Process::command(program, arguments))
    }

    pub fn spawn(command: &mut Command) -> Process {
        let label = format!("{command:?}");
        let spawned =
            command.process_group(0).stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn();
        let mut child = spawned.unwrap_or_else(|error| panic!("cannot start {label}: {error}"));
        let output = Arc::new((Mutex::new(Output::default()), Condvar::new()));
        let collect = |stream: Box<dyn Read + Send>, keep: fn(&mut Output, String)| {
            let output = output.clone();
            std::thread::spawn(move || {
                for line in BufReader::new(stream).split(b'\n').map_while(Result::ok) {
                    keep(&mut output.0.lock(), String::from_utf8_lossy(&line).into_owned());
                    output.1.notify_all();
                }
                output.0.lock().closed_streams += 1;
                output.1.notify_all();
            });
        };
        collect(Box::new(child.stdout.take().expect("piped")), |output, line| match serde_json::from_str(&line) {
            Ok(Event::Commit(commit)) => output.commits.push(commit),
            _ => output.stdout.push(line),
        });
        collect(Box::new(child.stderr.take().expect("piped")), |output, line| output.stderr.push(line));
        Process { label, child: Mutex::new(child), output }
    }

    pub fn pid(&self) -> u32 {
        self.child.lock().id()
    }

    pub fn signal(&self, signal: Signal) {
        let mut child = self.child.lock();
        assert!(matches!(child.try_wait(), Ok(None)), "{} has ended already", self.label);
        send(child.id(), signal);
    }

    /// This process's children, and theirs.
    pub fn descendants(&self) -> Vec<u32> {
        let (mut found, mut next) = (vec![self.pid()], 0);
        while let Some(&pid) = found.get(next) {
            let lists: Vec<_> =
                threads(pid).filter_map(|thread| std::fs::read_to_string(thread.join("children")).ok()).collect();
            found.extend(
                lists.iter().flat_map(|list| list.split_whitespace()).filter_map(|pid| pid.parse::<u32>().ok()),
            );
            next += 1;
        }
        found.split_off(1)
    }

    /// Signals a process that this one has started.
    pub fn signal_child(&self, pid: u32, signal: Signal) {
        let status = std::fs::read_to_string(format!("/proc/{pid}/status")).unwrap_or_default();
        assert!(status.contains(&format!("\nPPid:\t{}\n", self.pid())), "{pid} is not a child of {}", self.label);
        send(pid, signal);
    }

    #[track_caller]
    fn wait_for<T>(&self, what: &str, mut find: impl FnMut(&Output) -> Option<T>) -> T {
        let (deadline, mut output) = (Instant::now() + PATIENCE, self.output.0.lock());
        loop {
            if let Some(found) = find(&output) {
                return found;
            }
            if output.closed_streams == 2 || self.output.1.wait_until(&mut output, deadline).timed_out() {
                let (stdout, stderr) = (output.stdout.join("\n"), output.stderr.join("\n"));
                let last = output.commits.last().map(|commit| (commit.step, commit.members));
                drop(output);
                panic!("no {what} from {}\nlast commit: {last:?}\nstdout:\n{stdout}\nstderr:\n{stderr}", self.label);
            }
        }
    }

    /// The first line of stdout that contains `text`.
    #[track_caller]
    pub fn wait_for_line(&self, text: &str) -> String {
        self.wait_for(&format!("line {text:?}"), |output| {
            output.stdout.iter().find(|line| line.contains(text)).cloned()
        })
    }

    #[track_caller]
    pub fn wait_for_log(&self, text: &str) -> String {
        self.wait_for(&format!("log {text:?}"), |output| output.stderr.iter().find(|line| line.contains(text)).cloned())
    }

    /// The first commit that is `wanted`.
    #[track_caller]
    pub fn wait_for_commit(&self, wanted: impl Fn(&Committed) -> bool) -> Committed {
        let mut seen = 0;
        self.wait_for("such commit", |output| {
            let new = &output.commits[std::mem::replace(&mut seen, output.commits.len())..];
            new.iter().find(|commit| wanted(commit)).cloned()
        })
    }

    #[track_caller]
    pub fn last_commit(&self) -> Committed {
        self.wait_for("commit", |output| output.commits.last().cloned())
    }

    /// Waits for the end of the process and of its output.
    #[track_caller]
    pub fn wait(&self) -> ExitStatus {
        self.wait_for("exit", |output| (output.closed_streams == 2).then_some(()));
        self.child.lock().wait().expect("the child can be waited for")
    }

    /// Waits for exit status 0.
    #[track_caller]
    pub fn succeed(&self) -> &Process {
        let status = self.wait();
        assert!(status.success(), "{} ended with {status}\n{}", self.label, self.stderr().join("\n"));
        self
    }

    /// Waits for a failure with exactly one error message, and returns that.
    #[track_caller]
    pub fn fail(&self) -> String {
        let (status, stderr) = (self.wait(), self.stderr());
        let errors: Vec<_> = stderr.iter().filter(|line| line.starts_with("error: ")).collect();
        let clean = matches!(status.code(), Some(1 | 2)) && errors.len() == 1 && !stderr.concat().contains("panicked");
        assert!(clean, "{} ended with {status}\n{}", self.label, stderr.join("\n"));
        errors[0].clone()
    }

    /// The lines of stdout, apart from commits.
    pub fn stdout(&self) -> Vec<String> {
        self.output.0.lock().stdout.clone()
    }

    pub fn stderr(&self) -> Vec<String> {
        self.output.0.lock().stderr.clone()
    }

    /// The commits after `time`, in Unix seconds.
    pub fn commits_after(&self, time: f64) -> Vec<Committed> {
        let commits = &self.output.0.lock().commits;
        commits[commits.partition_point(|commit| commit.time <= time)..].to_vec()
    }

    pub fn has_ended(&self) -> bool {
        self.output.0.lock().closed_streams == 2
    }

    pub fn commits(&self) -> Vec<Committed> {
        self.output.0.lock().commits.clone()
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let child = self.child.get_mut();
        let _ = child.kill();
        let _ = child.wait();
        if std::thread::panicking() {
            let stderr = self.stderr();
            eprintln!("--- {}\n{}", self.label, stderr[stderr.len().saturating_sub(30)..].join("\n"));
        }
    }
}
