//! The guest as a node: its network, its network plugin and its kubelet.

use std::fs;
use std::ops::Deref;
use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use serde_json::{Value, json};

use super::file_tree::{FileTree, on_path};
use super::guest::{DiskWrites, Guest};
use super::kubeadm::{self, AUTHORITY, KUBELET_TOKEN, NODE_NAME};
use super::network::{POD_CIDR, node_ips};
use super::{Materials, disk};
use crate::cluster::control_plane::{api_ips, kubeconfig};
use crate::net::{Host, LAN, SERVICE_CIDR};
use crate::support::wait::eventually;

/// The kubelet's read-only port, which works with no API server.
const KUBELET_PORT: u16 = 10255;

pub struct GuestNode {
    guest: Guest,
    pub outside: Host,
    pub logs: PathBuf,
}

impl GuestNode {
    /// Returns once the kubelet runs. It has the credentials of a control plane that does not yet.
    pub fn boot(materials: &Materials, outside: &Host, logs: &Path) -> Result<Self> {
        fs::create_dir_all(logs)?;
        let disk = disk::prepare(materials, logs)?;
        kubeadm::initialise()?;
        let (drive, console) = ((&*disk, DiskWrites::Discarded), logs.join("console.log"));
        let node = Self {
            guest: Guest::boot(materials, drive, files(materials)?, &console)?,
            outside: outside.clone(),
            logs: logs.to_owned(),
        };
        // What a distribution and kubeadm's prerequisites do. The gateway forwards nothing.
        let (ips, gateway, length) = (node_ips(), api_ips(), LAN.v6.prefix_len());
        node.sh(&format!(
            "hostname {NODE_NAME}
            sysctl -w net.ipv4.ip_forward=1 net.ipv6.conf.all.forwarding=1 net.ipv6.conf.default.accept_dad=0
            sysctl -w net.ipv4.conf.all.rp_filter=2
            ip address add {}/{length} dev eth0 nodad
            ip route add default via {}
            ip route add default via {}",
            ips.v6, gateway.v4, gateway.v6
        ))?;
        let flags = format!(
            "--config=/etc/kubernetes/kubelet.json --kubeconfig=/etc/kubernetes/kubelet.conf \
             --node-ip={ips} --housekeeping-interval=60s"
        );
        node.start_daemon("kubelet", &flags, 100)?;
        eventually(|| node.ask_kubelet("/healthz"))?;
        Ok(node)
    }

    pub fn ask_kubelet(&self, path: &str) -> Result<String> {
        let response = (self.outside).http_get((node_ips().v4, KUBELET_PORT), path)?;
        ensure!(response.status == 200, "the kubelet says {response:?}");
        Ok(response.body)
    }

    /// Copies the node's logs and rules to the run's folder.
    pub fn save_evidence(&self) -> Result<()> {
        for (name, script) in [
            ("kubelet.log", "cat /var/log/kubelet.log"),
            ("containerd.log", "cat /var/log/containerd.log"),
            ("relay.log", "cat /var/log/relay.log"),
            ("pods.log", "tail -n 300 /var/log/pods/*/*/*"),
            ("kernel.txt", "dmesg; nft list ruleset; ipvsadm -Ln"),
        ] {
            let text = self.sh(&format!("{script} || true"))?;
            fs::write(self.logs.join(name), text)?;
        }
        Ok(())
    }
}

impl Deref for GuestNode {
    type Target = Guest;

    fn deref(&self) -> &Guest {
        &self.guest
    }
}

/// What differs from run to run, or is too small to be worth a new disk.
fn files(materials: &Materials) -> Result<FileTree> {
    let mut tree = FileTree::default();
    tree.copy(&materials.image, "images/portway.tar")?;
    tree.programs("usr/bin", &on_path(&["portway", "relay"])?)?;
    tree.write("etc/passwd", "root:x:0:0::/:/bin/sh\n");
    tree.write("etc/group", "root:x:0:\n");
    tree.write("etc/hosts", "127.0.0.1 localhost\n");
    tree.write("etc/resolv.conf", format!("nameserver {}\n", api_ips().v4));
    tree.write("etc/machine-id", format!("{:032}\n", 1));
    tree.write("etc/os-release", "PRETTY_NAME=lab\n");
    tree.write("etc/cni/net.d/pods.conflist", network_plugin().to_string());

    let authority = "/etc/kubernetes/ca.crt";
    tree.copy(AUTHORITY.as_ref(), &authority[1..])?;
    let credentials = kubeconfig(kubeadm::api_address(), authority.as_ref(), KUBELET_TOKEN);
    tree.write("etc/kubernetes/kubelet.conf", credentials.to_string());
    // The kubelet would make an RSA key, which is slow under emulation.
    let serving = rcgen::generate_simple_self_signed([NODE_NAME.to_owned()])?;
    let serving = serving.cert.pem() + &serving.signing_key.serialize_pem();
    tree.write("etc/kubernetes/serving.pem", serving);
    let configuration = json!({
        "apiVersion": "kubelet.config.k8s.io/v1beta1", "kind": "KubeletConfiguration",
        "authentication": { "x509": { "clientCAFile": authority } },
        "authorization": { "mode": "AlwaysAllow" },
        "tlsCertFile": "/etc/kubernetes/serving.pem", "tlsPrivateKeyFile": "/etc/kubernetes/serving.pem",
        "readOnlyPort": KUBELET_PORT, "staticPodPath": "/etc/kubernetes/manifests",
        "clusterDNS": [SERVICE_CIDR.nth(10).v4], "clusterDomain": "cluster.local",
        // Nothing could pull an image again, and the processors are better spent on pods.
        "imageGCHighThresholdPercent": 100, "evictionHard": { "memory.available": "1Mi" },
        "localStorageCapacityIsolation": false, "runtimeRequestTimeout": "10m",
    });
    tree.write("etc/kubernetes/kubelet.json", configuration.to_string());
    tree.folders(&["etc/kubernetes/manifests"]);
    Ok(tree)
}

fn network_plugin() -> Value {
    let ranges = POD_CIDR.both().map(|subnet| json!([{ "subnet": subnet }]));
    json!({
        "cniVersion": "1.0.0", "name": "pods",
        "plugins": [
            {
                "type": "bridge", "bridge": "cni0", "isDefaultGateway": true, "hairpinMode": true,
                "ipam": { "type": "host-local", "ranges": ranges },
            },
            { "type": "portmap", "capabilities": { "portMappings": true } },
        ],
    })
}
