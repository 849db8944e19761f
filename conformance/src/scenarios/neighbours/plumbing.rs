//! What the neighbours are made of: rules, links, and programs that may not be installed.
//!
//! Rules are written once for both families. A word such as `10.0.0.1,fd00::1`, which is how a
//! [`Pair`] or a [`Range`] prints, stands for the half that belongs to the family at hand.

use std::env;
use std::net::IpAddr;
use std::path::PathBuf;

use ipnet::IpNet;

use crate::net::EVERYWHERE;
use crate::scenarios::prelude::*;
use crate::traffic::Outcome;

fn halves(word: &str) -> Option<[&str; 2]> {
    let (v4, v6) = word.split_once(',')?;
    let is_address = v4.parse::<IpAddr>().is_ok() || v4.parse::<IpNet>().is_ok();
    is_address.then_some([v4, v6])
}

/// The IPv4 and the IPv6 form of a text.
fn by_family(text: &str) -> [String; 2] {
    [0, 1].map(|family| {
        let line = |line: &str| {
            let words = line.split_whitespace().map(|word| match halves(word) {
                Some(halves) => halves[family],
                None if word == "ip" => ["ip", "ip6"][family],
                None => word,
            });
            words.collect::<Vec<_>>().join(" ") + "\n"
        };
        text.lines().map(line).collect()
    })
}

impl Host {
    /// Adds rules in the format of `iptables-save` to both families.
    pub(super) fn iptables(&self, rules: &str) -> Result<()> {
        self.iptables_on("tables", rules)
    }

    /// `back_end` is `tables` or `tables-legacy`, as in the programs' names.
    pub(super) fn iptables_on(&self, back_end: &str, rules: &str) -> Result<()> {
        let [v4, v6] = by_family(rules);
        let script = format!(
            "ip{back_end}-restore --wait --noflush <<END\n{v4}END
            ip6{back_end}-restore --wait --noflush <<END\n{v6}END"
        );
        self.sh(&script).map(drop)
    }

    /// Adds to an `inet` table. A line that names addresses is written for each family.
    pub(super) fn nft(&self, table: &str) -> Result<()> {
        let line = |line: &str| match line.split_whitespace().find_map(halves) {
            Some(_) => by_family(line).concat(),
            None => format!("{line}\n"),
        };
        let table: String = table.lines().map(line).collect();
        self.run(&["nft", &table]).map(drop)
    }

    /// Runs each line as arguments of `ip`, in both families.
    pub(super) fn ip(&self, commands: &str) -> Result<()> {
        let [v4, v6] = by_family(commands);
        let script = format!("ip -4 -batch - <<END\n{v4}END\nip -6 -batch - <<END\n{v6}END");
        self.sh(&script).map(drop)
    }

    /// Adds a link that leads nowhere. It is a bridge, since some kernels have no dummy links.
    pub(super) fn add_idle_link(&self, name: &str) -> Result<()> {
        self.run(&["ip", "link", "add", name, "up", "type", "bridge"])
            .map(drop)
    }

    /// Adds this host's end of a VXLAN tunnel.
    pub(super) fn add_tunnel(&self, name: &str, peer: &Host) -> Result<()> {
        let (local, remote) = (self.ips.v4, peer.ips.v4);
        self.sh(&format!(
            "ip link add {name} up type vxlan id 1 local {local} remote {remote} dstport 8472 dev eth0"
        ))
        .map(drop)
    }

    /// A new host behind a link of its own, with the second address of `range`.
    pub(super) fn attach(&self, link: &str, range: Range) -> Result<Host> {
        let host = Host::new(&format!("the host on {link}"), range.nth(2))?;
        self.add_bridge(link, range.nth(1), range)?;
        self.plug(link, &format!("to-{link}"), &host, range)?;
        host.route(EVERYWHERE, range.nth(1))?;
        Ok(host)
    }

    /// Sends what is for `ips` to a link of `neighbour`, without asking who has them.
    pub(super) fn pin_neighbour(&self, ips: Pair, neighbour: &Self, link: &str) -> Result<()> {
        let link: Value =
            serde_json::from_str(&neighbour.run(&["ip", "-json", "link", "show", link])?)?;
        let mac = link[0]["address"].as_str().context("no link address")?;
        self.ip(&format!("neighbour replace {ips} lladdr {mac} dev eth0"))
    }

    /// Connections fail at once because a router or a firewall says so, or nobody answers ARP.
    pub(super) fn finds_no_way_to(&self, frontend: &Frontend) -> Result<()> {
        in_parallel(frontend.targets()?, |target| {
            let answer = self.ask(target, Dial::default());
            ensure!(
                matches!(answer, Err(Outcome::Unreachable)),
                "from {}, {target} should be unreachable: {answer:?}",
                self.name
            );
            Ok(())
        })
        .map(drop)
    }
}

impl Case<'_> {
    /// A pod on node A that has a link to itself, as most plugins give it, in place of a bridge port.
    pub(super) fn routed_pod(&self, link: &str) -> Result<Host> {
        let first = A
            .pod_cidr()
            .nth(256 + 4 * u32::from(self.free_port() % 256));
        let mut pod = self.node(A).attach(link, link_range(first)?)?;
        pod.node = Some(A.name());
        Ok(pod)
    }
}

/// The four addresses of a routed pod's link, given any of them.
pub fn link_range(ips: Pair) -> Result<Range> {
    Ok(Range {
        v4: IpNet::new(ips.v4, 30)?.trunc(),
        v6: IpNet::new(ips.v6, 126)?.trunc(),
    })
}

/// The directory under which a program's package lies: `/`, or where `hack/test` unpacked it.
pub fn package_root(program: &str) -> Result<String> {
    let search = env::var_os("PATH").unwrap_or_default();
    let folder = env::split_paths(&search).find(|folder| folder.join(program).exists());
    let folder: PathBuf =
        folder.with_context(|| format!("{program} is missing; hack/test fetches it"))?;
    let folder = folder.display().to_string();
    let root = folder.rsplit_once("/usr/").map_or("", |(root, _)| root);
    Ok(format!("{root}/"))
}
