//! Starts workers on the test double, and reads what it has counted. `tests/double/src/lib.rs` lists the settings and
//! the counters.

use std::collections::BTreeMap;
use std::os::unix::fs::symlink;
use std::path::PathBuf;
use std::process::Command;

use reknit_tests::{Cluster, Process, eventually};
use tempfile::TempDir;

use crate::REKNIT;

pub const ON_GPU: &str = env!("CARGO_BIN_EXE_on_gpu");
/// The oldest, one that can abort a call from any thread, and one that can revoke too.
pub const VERSIONS: [&str; 3] = ["21801", "22700", "22809"];

/// A folder in which the double has the names of both libraries, and writes its reports. Dropping it fails the test if
/// any process has broken a rule.
pub struct Double(TempDir);

/// What the double has reported in one process.
#[derive(Debug, Default)]
pub struct Report {
    counters: BTreeMap<String, u64>,
    violations: Vec<String>,
}

impl Report {
    fn parse(text: &str) -> Report {
        let mut report = Report::default();
        for line in text.split_inclusive('\n').filter_map(|line| line.strip_suffix('\n')) {
            if line.starts_with("VIOLATION") {
                report.violations.push(line.into());
            } else {
                let (name, value) = line.rsplit_once(' ').unwrap();
                report.counters.insert(name.into(), value.parse().unwrap());
            }
        }
        report
    }

    pub fn count(&self, counter: &str) -> u64 {
        self.counters.get(counter).copied().unwrap_or(0)
    }

    #[track_caller]
    pub fn expect(&self, counter: &str, value: u64) -> &Report {
        assert_eq!(self.count(counter), value, "{counter} in {self:#?}");
        self
    }
}

impl Double {
    pub fn new() -> Double {
        let built = std::env::current_exe().unwrap().with_file_name("libreknit_double.so");
        assert!(built.exists(), "{built:?} has not been built");
        let double = Double(tempfile::tempdir().unwrap());
        ["libcuda.so.1", "libnccl.so.2"].iter().for_each(|name| symlink(&built, double.path(name)).unwrap());
        std::fs::create_dir(double.path("reports")).unwrap();
        double
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    pub fn command(&self, arguments: &str) -> Command {
        let mut command = Process::command(REKNIT, arguments);
        command.env("LD_LIBRARY_PATH", self.0.path()).env("DOUBLE_REPORTS", self.path("reports"));
        command.env("ON_GPU_END", self.path("end"));
        command
    }

    pub fn start(&self, arguments: &str, settings: &[(&str, &str)]) -> Process {
        Process::spawn(self.command(arguments).envs(settings.iter().copied()))
    }

    /// Starts the worker `w{number}` on the GPU of that number.
    pub fn worker(
        &self,
        cluster: &Cluster,
        number: usize,
        options: &str,
        program: &str,
        settings: &[(&str, &str)],
    ) -> Process {
        let worker = format!("worker --coordinator {} --name w{number} --device cuda:{number}", cluster.listen);
        self.start(
            &format!("{worker} {options} -- {ON_GPU} {program}"),
            &[settings, &[("REKNIT_LOG", "debug")]].concat(),
        )
    }

    /// Lets the programs end that run until they are told to.
    pub fn let_programs_end(&self) {
        std::fs::write(self.path("end"), "").unwrap();
    }

    fn reports_from(&self, prefix: &str) -> Vec<Report> {
        let files = std::fs::read_dir(self.path("reports")).unwrap().map(Result::unwrap);
        let wanted = files.filter(|file| file.file_name().to_string_lossy().starts_with(prefix));
        wanted.map(|file| Report::parse(&std::fs::read_to_string(file.path()).unwrap())).collect()
    }

    /// The report of `w{number}`, which must not have been started again.
    #[track_caller]
    pub fn report(&self, number: usize) -> Report {
        let mut reports = self.reports_from(&format!("w{number}."));
        assert_eq!(reports.len(), 1, "w{number} should have had one process: {reports:#?}");
        reports.remove(0)
    }

    /// Waits until a counter of `w{number}` is not 0.
    #[track_caller]
    pub fn wait_for(&self, number: usize, counter: &str) {
        let has_counted = |report: &Report| report.count(counter) > 0;
        eventually(&format!("{counter} in w{number}"), || {
            self.reports_from(&format!("w{number}.")).iter().any(has_counted).then_some(())
        });
    }
}

impl Drop for Double {
    fn drop(&mut self) {
        let reports = self.reports_from("");
        let violations: Vec<_> = reports.iter().flat_map(|report| &report.violations).collect();
        if std::thread::panicking() {
            violations.iter().for_each(|violation| eprintln!("{violation}"));
        } else {
            assert!(violations.is_empty(), "{violations:#?}");
        }
    }
}
