//! NCCL's own log.

use std::fs::File;
use std::io::Write;
use std::sync::LazyLock;

pub fn log(text: &str) {
    static FILE: LazyLock<Option<File>> = LazyLock::new(|| {
        let host = std::fs::read_to_string("/proc/sys/kernel/hostname").unwrap_or_default();
        let path = std::env::var("NCCL_DEBUG_FILE").ok()?;
        File::create(path.replace("%h", host.trim()).replace("%p", &std::process::id().to_string())).ok()
    });
    if std::env::var_os("NCCL_DEBUG").is_some() {
        let line = format!("NCCL {text}\n");
        let _ = match FILE.as_ref() {
            Some(mut file) => file.write_all(line.as_bytes()),
            None => std::io::stdout().write_all(line.as_bytes()),
        };
    }
}
