//! Counters and violations, and the file in which a test reads them. The file is complete even after a kill.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::Write;
use std::path::Path;
use std::sync::LazyLock;

use parking_lot::Mutex;

static COUNTERS: Mutex<BTreeMap<String, u64>> = Mutex::new(BTreeMap::new());

pub fn worker() -> String {
    std::env::var("REKNIT_NAME").unwrap_or_else(|_| "process".into())
}

fn append(line: &str) {
    static FILE: LazyLock<Option<File>> = LazyLock::new(|| {
        let path = Path::new(&std::env::var_os("DOUBLE_REPORTS")?).join(format!("{}.{}", worker(), std::process::id()));
        File::options().create(true).append(true).open(path).ok()
    });
    if let Some(mut file) = FILE.as_ref() {
        let _ = file.write_all(format!("{line}\n").as_bytes());
    }
}

/// Changes a counter, and returns its new value.
pub fn update(name: &str, change: impl FnOnce(u64) -> u64) -> u64 {
    let mut counters = COUNTERS.lock();
    let value = counters.entry(name.into()).or_default();
    let before = std::mem::replace(value, change(*value));
    if before != *value {
        append(&format!("{name} {value}"));
    }
    *value
}

pub fn count(name: &str) -> u64 {
    update(name, |value| value + 1)
}

pub fn counter(name: &str) -> u64 {
    COUNTERS.lock().get(name).copied().unwrap_or(0)
}

pub fn violation(text: &str) -> ! {
    let line = format!("VIOLATION: {text}");
    append(&line);
    eprintln!("{line}");
    std::process::abort()
}
