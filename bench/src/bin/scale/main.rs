//! One real coordinator on real etcd, at default settings, with many workers. It prints a line of JSON for each job.

mod bare;
mod light;
mod real;

use std::process::ExitCode;
use std::time::Instant;

use reknit_protocol::{DType, Descriptor};
use reknit_tests::{Cluster, Etcd, TEXT};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use serde_json::{Value, json};
use tokio::task::{JoinHandle, LocalSet, spawn_local};

use self::light::Crowd;

/// Lets `crowd` run for some steps. Returns the time of one, and its bytes up and down for each worker.
async fn run(crowd: &Crowd, steps: u64) -> (f64, [f64; 2]) {
    crowd.running.send_replace(true);
    let first = crowd.latest.get().0 + 2;
    crowd.until(|(step, ..)| step >= first).await;
    let (start, first, before) = (Instant::now(), crowd.latest.get().0, crowd.bytes.get());
    crowd.until(|(step, ..)| step >= first + steps).await;
    crowd.running.send_replace(false);
    let (steps, after) = ((crowd.latest.get().0 - first) as f64, crowd.bytes.get());
    (
        start.elapsed().as_secs_f64() / steps,
        [0, 1].map(|way| (after[way] - before[way]) as f64 / steps / crowd.size as f64),
    )
}

/// Closes the last `count` workers at once. Returns the milliseconds to a commit without them, the views that it took, and
/// the bytes that each survivor was sent meanwhile.
async fn lose(crowd: &Crowd, workers: &mut Vec<JoinHandle<std::io::Result<()>>>, count: usize) -> Value {
    run(crowd, 2).await;
    let (start, (_, view, _), before) = (Instant::now(), crowd.latest.get(), crowd.bytes.get()[1]);
    workers.drain(workers.len() - count..).for_each(|worker| worker.abort());
    crowd.running.send_replace(true);
    crowd.until(|(.., members)| members as usize == workers.len()).await;
    let bytes = (crowd.bytes.get()[1] - before) / workers.len() as u64;
    json!([start.elapsed().as_secs_f64() * 1e3, crowd.latest.get().1 - view, bytes])
}

async fn measure(cluster: &Cluster, size: usize) -> Value {
    let (crowd, start) = (Crowd::new(size), Instant::now());
    let mut workers: Vec<_> =
        (0..size).map(|number| spawn_local(light::work(crowd.clone(), cluster.listen.clone(), number))).collect();
    crowd.until(|(step, ..)| step > 0).await;
    let forming = start.elapsed().as_secs_f64();

    let (echoes, address) = (Crowd::new(size), bare::serve(size).expect("a listener"));
    (0..size).for_each(|_| drop(spawn_local(bare::echo(echoes.clone(), address))));
    run(&echoes, 1).await;
    let (mut steps, mut bare, mut bytes, length) = (Vec::new(), Vec::new(), [0.0; 2], (32_768 / size) as u64);
    for _ in 0..15 {
        let turn = run(&crowd, length).await;
        steps.push(turn.0);
        bytes = turn.1;
        bare.push(run(&echoes, length).await.0);
    }

    let (step, before) = (crowd.latest.get().0, crowd.bytes.get()[1]);
    crowd.declaration.replace(Some(Descriptor { dtype: DType::F32, shape: vec![100, 4] }));
    run(&crowd, 1).await;
    let sent = (crowd.bytes.get()[1] - before) as f64 / size as f64;
    let shape_bytes = sent - bytes[1] * (crowd.latest.get().0 - step - 1) as f64;

    let (one, many) = (lose(&crowd, &mut workers, 1).await, lose(&crowd, &mut workers, (size / 10).min(400)).await);
    let status = std::fs::read_to_string(format!("/proc/{}/status", cluster.coordinator.pid())).unwrap_or_default();
    let peak =
        status.lines().find_map(|line| line.strip_prefix("VmHWM:")?.split_whitespace().next()?.parse::<u64>().ok());
    json!({
        "workers": size, "forming": forming, "steps": steps, "bare": bare, "bytes": bytes, "shape_bytes": shape_bytes,
        "one": one, "many": many, "peak": peak,
    })
}

fn main() -> ExitCode {
    let program = std::env::current_exe().expect("the program has a path");
    // With arguments, this program is the `reknit` command, so the benchmark always measures this build.
    if std::env::args_os().len() > 1 {
        return ExitCode::from(reknit_cli::main(std::env::args_os(), &[program.into()]));
    }
    let files = getrlimit(Resource::Nofile);
    setrlimit(Resource::Nofile, Rlimit { current: files.maximum, ..files }).expect("the soft limit can be raised");
    let etcd = Etcd::start();
    for size in [64, 512, 4096] {
        let cluster = Cluster::start(&program, Some(&etcd), "");
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().expect("a runtime");
        println!("{}", LocalSet::new().block_on(&runtime, measure(&cluster, size)));
    }
    let train = format!("reknit train --data {TEXT} --json --steps 1000000 --exact --micro-batch 8");
    let small =
        format!("reknit bench --json -b 8 -e 8 -w 1 --iters 1 --collectives {}", ["all_reduce"; 2000].join(","));
    let [train, small] = [train, small].map(|work| real::measure(&program, &etcd, &work));
    println!("{}", json!({ "the built-in job": train, "small all-reduces": small }));
    ExitCode::SUCCESS
}
