//! The processes of a chaos run: three etcd members, three coordinators and four workers, each on a host of its own.

use std::collections::BTreeMap;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use reknit_coordinator::status::Status;
use reknit_jobs::train::Committed;
use rustix::process::Signal;
use tempfile::TempDir;

use super::job::{Job, Program, ROUND_STEPS};
use super::network::Host;
use crate::{Gateway, Process, etcd, eventually, http_get};

pub const WORKERS: usize = 4;

pub struct Node {
    pub host: Host,
    pub process: Process,
    command: String,
}

impl Node {
    fn start(host: Host, command: String) -> Node {
        Node { host, process: host.start(&command), command }
    }

    /// Starts it again once it has ended, and returns the old process.
    pub fn restart(&mut self) -> Process {
        self.process.wait();
        std::mem::replace(&mut self.process, self.host.start(&self.command))
    }

    /// This worker's process that is in the job.
    pub fn program(&self) -> u32 {
        self.process.last_commit().pid
    }

    /// Signals a process under this worker's supervisor.
    pub fn signal(&self, pid: u32, signal: Signal) {
        assert!(self.process.descendants().contains(&pid), "{pid} is not a process of {}", self.command);
        crate::process::send(pid, signal);
    }

    /// Waits for the end of the PyTorch job's present life, and returns its exit status.
    fn end_of_life(&self) -> String {
        let prefix = format!("life {} ended with ", self.program());
        self.process.wait_for_line(&prefix).replace(&prefix, "")
    }
}

pub struct World {
    pub etcd: Vec<Node>,
    pub coordinators: Vec<Node>,
    pub workers: Vec<Node>,
    /// Every digest that any worker has reported, by step.
    digests: BTreeMap<u64, String>,
    /// When workers that have ended since the last fault began have committed.
    late_times: Vec<f64>,
    reknit: String,
    job: Job,
    folder: TempDir,
}

pub fn now() -> f64 {
    SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default().as_secs_f64()
}

impl World {
    pub fn start(reknit: String, job: Job, timeout: Duration) -> World {
        let folder = TempDir::new().expect("a temporary folder");
        let path = folder.path().display().to_string();
        std::fs::write(format!("{path}/token"), "a secret of the chaos run").expect("the folder is writable");
        let hosts = |first: u8, count: u8| (first..first + count).map(Host::new).collect::<Vec<_>>();
        let (stores, leaders, workers) = (hosts(10, 3), hosts(20, 3), hosts(30, WORKERS as u8));
        let list = |hosts: &[Host], item: fn(&Host) -> String| hosts.iter().map(item).collect::<Vec<_>>().join(",");

        let cluster = list(&stores, |host| format!("e{}=http://{}:2380", host.0, host.ip()));
        let store = |&host: &Host| {
            let (name, client, peer) =
                (format!("e{}", host.0), format!("http://{}:2379", host.ip()), format!("http://{}:2380", host.ip()));
            let command = format!(
                "{} --name {name} --data-dir {path}/{name} --listen-client-urls {client} --advertise-client-urls {client} \
                 --listen-peer-urls {peer} --initial-advertise-peer-urls {peer} --initial-cluster {cluster}",
                etcd::program()
            );
            Node::start(host, command)
        };
        let etcd: Vec<_> = stores.iter().map(store).collect();
        etcd.iter().for_each(|member| gateway(member).wait_until_healthy());

        let endpoints = list(&stores, |host| format!("http://{}:2379", host.ip()));
        let options = format!("--etcd {endpoints} --timeout {}ms --token-file {path}/token --tls", timeout.as_millis());
        let command = format!("{reknit} coordinator --listen 0.0.0.0:7470 --http 0.0.0.0:7471 {options}");
        let coordinator = |&host: &Host| Node::start(host, format!("{command} --advertise {}", host.ip()));
        let coordinators = leaders.iter().map(coordinator).collect();

        let addresses = list(&leaders, |host| format!("{}:7470", host.ip()));
        let worker = |(number, &host): (usize, &Host)| {
            let options = format!(
                "--coordinator {addresses} --name w{number} --start-workers {WORKERS} --token-file {path}/token"
            );
            Node::start(host, format!("{reknit} worker {options} -- {}", job.command(&path)))
        };
        let workers = workers.iter().enumerate().map(worker).collect();
        World { etcd, coordinators, workers, digests: BTreeMap::new(), late_times: Vec::new(), reknit, job, folder }
    }

    pub fn hosts(&self) -> Vec<Host> {
        self.etcd.iter().chain(&self.coordinators).chain(&self.workers).map(|node| node.host).collect()
    }

    fn statuses(&self) -> Option<Vec<Status>> {
        let status = |node: &Node| {
            serde_json::from_str(&http_get(&format!("http://{}:7471/api/v1/status", node.host.ip()))?).ok()
        };
        self.coordinators.iter().map(status).collect()
    }

    /// Waits until all coordinators are up and just one leads, and etcd names that one. So no change of leader is under way.
    pub fn leader(&self) -> usize {
        eventually("one leader", || {
            let leaders: Vec<_> =
                self.statuses()?.into_iter().enumerate().filter(|(_, status)| status.leader).collect();
            let [(leader, _)] = leaders[..] else { return None };
            let named = gateway(&self.etcd[0]).value("/reknit/leader")?;
            (named == format!("{}:7470", self.coordinators[leader].host.ip())).then_some(leader)
        })
    }

    pub fn drain(&self, worker: usize) {
        let addresses: Vec<_> = self.coordinators.iter().map(|node| format!("{}:7470", node.host.ip())).collect();
        let options =
            format!("--coordinator {} --token-file {}/token", addresses.join(","), self.folder.path().display());
        Process::start(&self.reknit, &format!("drain w{worker} {options}")).succeed();
        match self.job.program {
            Program::BuiltIn { .. } => _ = self.workers[worker].process.succeed(),
            Program::Torch => {
                assert_eq!(self.workers[worker].end_of_life(), "0", "the exit status of a drained worker")
            }
        }
    }

    /// Waits for three commits after this moment by `members` workers; by any number, without that.
    pub fn wait_for_commits(&self, members: Option<usize>) {
        let since = now();
        eventually("the job to go on", || {
            let wanted = |commit: &&Committed| members.is_none_or(|members| commit.members == members);
            let busy =
                self.workers.iter().filter(|node| node.process.commits_after(since).iter().filter(wanted).count() >= 3);
            (busy.count() >= members.unwrap_or(1)).then_some(())
        });
    }

    fn record(&mut self, commits: Vec<Committed>) {
        for commit in commits {
            let first = self.digests.entry(commit.step).or_insert_with(|| commit.digest.clone());
            assert_eq!(*first, commit.digest, "{} holds another step {}", commit.worker, commit.step);
            self.late_times.push(commit.time);
        }
    }

    pub fn restart_worker(&mut self, worker: usize) {
        let node = &mut self.workers[worker];
        match self.job.program {
            Program::BuiltIn { .. } => {
                let old = node.restart();
                self.record(old.commits());
            }
            Program::Torch => {
                node.end_of_life();
                let launcher = node.process.wait_for_line("launcher ").replace("launcher ", "");
                node.signal(launcher.parse().expect("a process id"), Signal::USR1);
            }
        }
    }

    /// The longest time without a commit since the last one before `since`.
    pub fn longest_gap(&mut self, since: f64) -> f64 {
        let commits = self.workers.iter().flat_map(|node| node.process.commits_after(since - 1.0));
        let mut times: Vec<_> = commits.map(|commit| commit.time).chain(self.late_times.drain(..)).collect();
        times.sort_by(f64::total_cmp);
        times.windows(2).filter(|pair| pair[1] > since).map(|pair| pair[1] - pair[0]).fold(0.0, f64::max)
    }

    /// Replaces the built-in job's workers by ones that are not paced, or tells the PyTorch job its last round.
    pub fn hasten_the_end(&mut self) {
        if self.job.program == Program::Torch {
            // Far enough ahead that all workers read the same there.
            let last = self.workers[0].process.last_commit().step / ROUND_STEPS + 4;
            let [draft, file] = ["draft", "last-round"].map(|name| self.folder.path().join(name));
            let written = std::fs::write(&draft, last.to_string()).and_then(|()| std::fs::rename(draft, file));
            return written.expect("the folder is writable");
        }
        for worker in 0..WORKERS {
            self.drain(worker);
            self.workers[worker].command = self.workers[worker].command.replace("--pace 10ms", "");
            self.restart_worker(worker);
            self.wait_for_commits(None);
        }
    }

    pub fn start_undisturbed_run(&self) -> Process {
        let (program, arguments) = self.job.undisturbed(&self.reknit, &self.folder.path().display().to_string());
        Process::start(program, &arguments)
    }

    /// Waits for the end, stops all other processes, and returns each step's digest.
    pub fn finish(&mut self) -> BTreeMap<u64, String> {
        while !self.workers.iter().all(|node| node.process.has_ended()) {
            let since = now();
            let moves = |node: &Node| node.process.has_ended() || !node.process.commits_after(since).is_empty();
            eventually("the job to go on", || self.workers.iter().all(moves).then_some(()));
            std::thread::sleep(Duration::from_millis(200));
        }
        for node in std::mem::take(&mut self.workers) {
            self.record(node.process.succeed().commits());
        }
        self.coordinators.clear();
        self.etcd.clear();
        std::mem::take(&mut self.digests)
    }
}

pub fn gateway(member: &Node) -> Gateway {
    Gateway(format!("http://{}:2379", member.host.ip()))
}
