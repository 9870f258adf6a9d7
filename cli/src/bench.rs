//! `reknit bench`.

use std::ffi::OsString;
use std::fmt::Display;
use std::process::ExitCode;

use anyhow::{Result, ensure};
use clap::Args;
use clap::builder::BoolishValueParser;
use reknit_jobs::bench::{Collective, DTYPES, Row, Settings, Shapes, bench};
use reknit_worker::{DType, Op, Transport};

use crate::options::within;

/// Measure the collectives' latency and bandwidth, by operation and size.
///
/// Sizes and bus bandwidths mean what they do in nccl-tests, and every result is checked. It starts N workers on this
/// machine. To measure across machines, run it under `reknit worker` on each.
#[derive(Args)]
#[command(after_help = "Example:\n  reknit bench -n 4 --collectives all_reduce,all_gather -b 1K -e 64M -f 4")]
pub struct Bench {
    /// How many workers to start. It is ignored under `reknit run` and `reknit worker`.
    #[arg(short = 'n', long, env = "REKNIT_WORKERS", value_name = "N", default_value = "2", value_parser = within(1..=1024_u32))]
    workers: u32,
    /// Any of all_reduce, all_gather, reduce_scatter, broadcast, reduce, gather, scatter, all_to_all and sendrecv.
    #[arg(
        long, env = "REKNIT_COLLECTIVES", value_name = "NAME", value_delimiter = ',', value_parser = one_of(Collective::ALL),
        default_value = "all_reduce,all_gather,reduce_scatter,broadcast"
    )]
    collectives: Vec<Collective>,
    /// The first size, in bytes or with K, M or G.
    #[arg(short = 'b', long, env = "REKNIT_MIN_BYTES", value_name = "SIZE", default_value = "8", value_parser = size)]
    min_bytes: usize,
    /// The last size.
    #[arg(short = 'e', long, env = "REKNIT_MAX_BYTES", value_name = "SIZE", default_value = "64M", value_parser = size)]
    max_bytes: usize,
    /// Each size is this many times the one before.
    #[arg(short = 'f', long, env = "REKNIT_STEP_FACTOR", value_name = "F", default_value = "2", value_parser = within(2..=1_usize << 30))]
    step_factor: usize,
    /// f16, bf16, f32, f64, i8, i16, i32, i64 or u8.
    #[arg(short = 'd', long, env = "REKNIT_DTYPE", default_value = "f32", value_parser = one_of(DTYPES))]
    dtype: DType,
    /// sum, prod, min, max or avg.
    #[arg(short = 'o', long, env = "REKNIT_OP", default_value = "sum", value_parser = one_of(Op::ALL))]
    op: Op,
    /// Have all_gather return a new result, with shapes that are discovered, pushed or given. [default: write to outputs]
    #[arg(long, env = "REKNIT_SHAPES", value_name = "HOW", value_parser = one_of(Shapes::ALL))]
    shapes: Option<Shapes>,
    /// Calls before the timed ones.
    #[arg(short = 'w', long, env = "REKNIT_WARMUP", value_name = "N", default_value = "5", value_parser = within(1..=u32::MAX))]
    warmup: u32,
    /// Timed calls. [default: from 2000 for small sizes to 20 for large ones]
    #[arg(long, env = "REKNIT_ITERS", value_name = "N", value_parser = within(1..=u32::MAX))]
    iters: Option<u32>,
    /// How the workers that it starts exchange data: shm, tcp or auto.
    #[arg(long, env = "REKNIT_TRANSPORT", value_name = "KIND", default_value = "auto")]
    transport: Transport,
    /// cpu; cuda, for a GPU on each worker; or cuda:N, to have all of them share that one.
    #[arg(long, env = "REKNIT_DEVICE", value_name = "DEVICE", default_value = "cpu")]
    device: String,
    /// Print a line of JSON for each row, instead of tables.
    #[arg(long, env = "REKNIT_JSON", value_parser = BoolishValueParser::new())]
    json: bool,
}

fn one_of<T: Display + Copy, const N: usize>(all: [T; N]) -> impl Fn(&str) -> Result<T, String> + Clone {
    move |text| {
        let found = all.into_iter().find(|one| one.to_string() == text.trim());
        found.ok_or_else(|| format!("expected one of {}", all.map(|one| one.to_string()).join(", ")))
    }
}

fn size(text: &str) -> Result<usize, String> {
    let bytes =
        parse_size::Config::new().with_binary().parse_size(text.trim()).ok().and_then(|bytes| bytes.try_into().ok());
    bytes
        .filter(|bytes| (1..=1 << 36).contains(bytes))
        .ok_or_else(|| "expected a size from 1 to 64G, such as 256K".into())
}

impl Bench {
    /// `arguments` is the whole command line, which each worker gets again. `launch` runs a `reknit` command line.
    pub fn run(self, arguments: &[OsString], launch: impl FnOnce(Vec<OsString>) -> u8) -> Result<u8> {
        let Bench { workers, collectives, min_bytes, max_bytes, step_factor, transport, json, .. } = self;
        ensure!(min_bytes <= max_bytes, "--min-bytes {min_bytes} is above --max-bytes {max_bytes}");
        if std::env::var_os("REKNIT_COORDINATOR").is_none_or(|addresses| addresses.is_empty()) {
            let run = format!("reknit run -n {workers} --transport {transport} --device {} -- reknit", self.device);
            return Ok(launch(run.split(' ').map(Into::into).chain(arguments[1..].to_vec()).collect()));
        }
        let sizes = std::iter::successors(Some(min_bytes), |size| size.checked_mul(step_factor));
        let settings = Settings {
            collectives,
            sizes: sizes.take_while(|&size| size <= max_bytes).collect(),
            dtype: self.dtype,
            op: self.op,
            shapes: self.shapes,
            warmup: self.warmup,
            iterations: self.iters,
        };
        let mut table = String::new();
        let status = reknit_worker::run(|job| {
            let print = |row: Row| match json {
                true => crate::stdout::write(serde_json::to_string(&row).expect("rows always serialise") + "\n"),
                false => print_row(&row, &mut table),
            };
            match bench(job, &settings, print)? {
                0 => Ok(()),
                wrong => Err(format!("{wrong} elements were wrong; this is a bug in Reknit").into()),
            }
        });
        Ok((status != ExitCode::SUCCESS).into())
    }
}

/// `table` is the title of the table that was printed last.
fn print_row(row: &Row, table: &mut String) {
    let line = |[a, b, c, d, e, f, g, h]: [&dyn Display; 8]| {
        format!("{a:>12} {b:>12} {c:>6} {d:>6} {e:>11} {f:>8} {g:>8} {h:>7}\n")
    };
    let title = format!("# {} on {} workers\n", row.collective, row.workers);
    if *table != title {
        let names = line([&"size", &"count", &"type", &"redop", &"time", &"algbw", &"busbw", &"#wrong"]);
        let units = line([&"(B)", &"(elements)", &"", &"", &"(us)", &"(GB/s)", &"(GB/s)", &""]);
        crate::stdout::write(format!(
            "{}{title}#{names}#{}\n",
            if table.is_empty() { "" } else { "\n" },
            units.trim_end()
        ));
        *table = title;
    }
    let [time, algbw, busbw] = [row.time_us, row.algbw, row.busbw].map(|figure| format!("{figure:.2}"));
    let op = row.op.as_deref().unwrap_or("none");
    crate::stdout::write(format!(
        " {}",
        line([&row.size, &row.count, &row.dtype, &op, &time, &algbw, &busbw, &row.wrong])
    ));
}

#[cfg(test)]
mod tests {
    #[test]
    fn every_unit_of_size_is_binary() {
        for text in ["2048", "2048B", "2K", "2k", " 2KB ", "2KiB", "2Ki"] {
            assert_eq!(super::size(text), Ok(2048), "{text}");
        }
        assert_eq!(super::size("64G"), Ok(64 << 30));
        for text in ["", "0", "-1", "65G", "K", "2 apples", "99999999999999999999"] {
            assert!(super::size(text).is_err(), "{text}");
        }
    }
}
