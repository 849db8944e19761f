//! VPNs, which route by marks and rules of their own: the real wg-quick, and a model of Tailscale.

use super::trial::{Trial, in_any_mode};
use crate::net::EVERYWHERE;
use crate::scenarios::prelude::*;

pub fn scenarios() -> Vec<Scenario> {
    vec![
        in_any_mode(a_tailscale_peer_reaches_services),
        in_any_mode(wg_quick_starts_before_the_proxy),
        in_any_mode(wg_quick_starts_after_the_proxy),
    ]
}

const TAILNET: Range = Range::new([100, 64, 0, 0], 10, [0xfd7a, 0x115c, 0xa1e0], 48);
const WIREGUARD: Range = Range::new([10, 200, 0, 0], 24, [0xfd00, 0x200, 0], 64);

/// The node is a subnet router, and has its routes to the peers only in Tailscale's table.
fn a_tailscale_peer_reaches_services(t: &Trial) -> Result<()> {
    let (node, b) = (t.node(A), t.backend(B, "b")?);
    let (peer, web) = (node.attach("tailscale0", TAILNET)?, t.web("web", &b)?);
    t.start()?;
    node.ip(&format!(
        "route add {TAILNET} dev tailscale0 table 52
        route delete {TAILNET} dev tailscale0 table main
        rule add priority 5210 fwmark 0x80000/0xff0000 lookup main
        rule add priority 5230 fwmark 0x80000/0xff0000 lookup default
        rule add priority 5250 fwmark 0x80000/0xff0000 unreachable
        rule add priority 5270 lookup 52"
    ))?;
    node.iptables(&format!(
        "*filter
        :ts-input -
        :ts-forward -
        -I INPUT -j ts-input
        -I FORWARD -j ts-forward
        -A ts-input -i tailscale0 -j ACCEPT
        -A ts-input ! -i lo -s {TAILNET} -j DROP
        -A ts-forward -i tailscale0 -j MARK --set-xmark 0x40000/0xff0000
        -A ts-forward -m mark --mark 0x40000/0xff0000 -j ACCEPT
        -A ts-forward -o tailscale0 -s {TAILNET} -j DROP
        -A ts-forward -o tailscale0 -j ACCEPT
        COMMIT
        *nat
        :ts-postrouting -
        -I POSTROUTING -j ts-postrouting
        -A ts-postrouting -m mark --mark 0x40000/0xff0000 -j MASQUERADE
        COMMIT"
    ))?;

    let everywhere = web.everywhere().and(&b.direct().tcp());
    peer.reaches(&everywhere, &[&b])?.masqueraded_by(A)?;
    t.outside()?.reaches(&web.external(), &[&b]).map(drop)
}

/// Its rules then come last, and its mark 0xca6c has the bit that portway's rule looks for.
fn wg_quick_starts_before_the_proxy(t: &Trial) -> Result<()> {
    let b = t.backend(B, "b")?;
    let (web, tunnel) = (t.web("web", &b)?, FullTunnel::up(t)?);
    t.start()?;
    tunnel.works_beside(t, &web.everywhere(), &b)
}

/// Its rules then land just ahead of the first one that the node has.
fn wg_quick_starts_after_the_proxy(t: &Trial) -> Result<()> {
    let b = t.backend(B, "b")?;
    let web = t.web("web", &b)?;
    t.start()?;
    FullTunnel::up(t)?.works_beside(t, &web.everywhere(), &b)
}

/// Node A's default route, through WireGuard to an outside host.
struct FullTunnel {
    far_end: Backend,
    /// Each host with its configuration file.
    ends: Vec<(Host, String)>,
}

impl FullTunnel {
    fn up(t: &Trial) -> Result<Self> {
        let (node, peer) = (t.node(A), t.outside()?);
        let beyond = B.routed_cidr().nth(1);
        peer.add_addresses("lo", beyond, beyond.range())?;
        let mut tunnel = Self {
            far_end: peer.serve_on("beyond", beyond, 80)?,
            ends: Vec::new(),
        };
        let keys =
            node.sh("for end in 1 2; do key=$(wg genkey); echo $key; echo $key | wg pubkey; done")?;
        let [key, public, peers_key, peers_public] = Vec::from_iter(keys.lines())[..] else {
            bail!("wg made no keys: {keys}");
        };
        let (near, far) = (WIREGUARD.nth(1), WIREGUARD.nth(2));
        for (host, key, ips, other, their_key, routed) in [
            (&peer, peers_key, far, node, public, near.range()),
            (node, key, near, &peer, peers_public, EVERYWHERE),
        ] {
            let endpoint = other.ips.v4;
            let configuration = format!(
                "[Interface]\nPrivateKey = {key}\nAddress = {ips}\nListenPort = 51820\n\
                 [Peer]\nPublicKey = {their_key}\nAllowedIPs = {routed}\nEndpoint = {endpoint}:51820\n"
            );
            // Without the kernel's module, a link's name is also that of a socket that all hosts see.
            let file = t.write(&format!("wg{}.conf", fastrand::u32(..)), configuration)?;
            host.run(&["wg-quick", "up", &file])?;
            tunnel.ends.push((host.clone(), file));
        }
        Ok(tunnel)
    }

    fn works_beside(&self, t: &Trial, frontends: &Frontend, backend: &Backend) -> Result<()> {
        t.outside()?.reaches(frontends, &[backend])?;
        t.node(A).reaches(frontends, &[backend])?;
        let beyond = B.routed_cidr().nth(1).port(80).tcp();
        t.node(A)
            .reaches(&beyond, &[&self.far_end])?
            .sources_among(&[WIREGUARD.nth(1)])
    }
}

impl Drop for FullTunnel {
    /// Ends wireguard-go, where that stands in for the kernel's module.
    fn drop(&mut self) {
        for (host, file) in &self.ends {
            if let Err(error) = host.run(&["wg-quick", "down", file]) {
                println!("warning: {error:#}");
            }
        }
    }
}
