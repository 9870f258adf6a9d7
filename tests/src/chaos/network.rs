//! Hosts in network namespaces, on one bridge. All of it lives in namespaces of this process, and ends with it.

use std::process::Command;

use crate::Process;

/// A host, by the last byte of its address.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Host(pub u8);

fn run(command: &str) {
    let (program, arguments) = command.split_once(' ').expect("a command with arguments");
    let output = Command::new(program).args(arguments.split(' ')).output();
    let output = output.unwrap_or_else(|error| panic!("cannot run {program}, which the chaos run needs: {error}"));
    assert!(output.status.success(), "{command}: {}", String::from_utf8_lossy(&output.stderr));
}

/// Runs this program again in new namespaces, and exits with it. In there, it makes the bridge and returns.
pub fn enter_namespaces() {
    if std::env::var_os("CHAOS_IS_INSIDE").is_none() {
        let namespaces = "--user --map-root-user --net --mount --uts --pid --fork --kill-child --mount-proc";
        let mut unshare = Command::new("unshare");
        unshare.args(namespaces.split(' ')).arg(std::env::current_exe().expect("this program's path"));
        unshare.env("PATH", std::env::var("PATH").unwrap_or_default() + ":/usr/sbin:/sbin").env("CHAOS_IS_INSIDE", "1");
        panic!(
            "cannot run unshare: {}",
            std::os::unix::process::CommandExt::exec(unshare.args(std::env::args().skip(1)))
        );
    }
    rustix::system::sethostname(b"does-not-resolve.invalid").expect("the namespace is ours");
    run("mount -t tmpfs none /run");
    for command in ["link set lo up", "link add hub type bridge", "addr add 10.77.0.254/24 dev hub", "link set hub up"]
    {
        run(&format!("ip {command}"));
    }
}

impl Host {
    pub fn new(number: u8) -> Host {
        let (name, ip) = (format!("h{number}"), Host(number).ip());
        run(&format!("ip netns add {name}"));
        run(&format!("ip link add {name} type veth peer name eth0 netns {name}"));
        run(&format!("ip link set {name} master hub up"));
        for command in [&format!("addr add {ip}/24 dev eth0"), "link set eth0 up", "link set lo up"] {
            run(&format!("ip -n {name} {command}"));
        }
        Host(number)
    }

    pub fn ip(self) -> String {
        format!("10.77.0.{}", self.0)
    }

    pub fn start(self, command: &str) -> Process {
        Process::start("ip", &format!("netns exec h{} {command}", self.0))
    }

    /// Drops all packets between this host and `others`, without an error at either end, or lets them through again.
    pub fn cut(self, others: &[Host], cut: bool) {
        for (from, to) in
            others.iter().filter(|&&other| other != self).flat_map(|&other| [(self, other), (other, self)])
        {
            let change = if cut { "replace lladdr 02:00:00:00:00:01 nud permanent" } else { "del" };
            run(&format!("ip -n h{} neigh {change} to {} dev eth0", from.0, to.ip()));
        }
    }
}
