//! The control plane, with kubeadm's certificates and add-ons. It runs outside the guest.

use std::fs;
use std::net::SocketAddr;
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result};
use serde_json::{Value, json};

use super::network::API_VIP;
use super::shell::shell;
use crate::cluster::control_plane::{ADMIN_TOKEN, api_ips, kubeconfig};
use crate::cluster::{Api, parse_yaml};
use crate::net::{CLUSTER_CIDR, SERVICE_CIDR};
use crate::support::process::Process;

const FOLDER: &str = "/run/cluster";
pub const ADMINISTRATOR: &str = "/run/cluster/admin.conf";
pub const AUTHORITY: &str = "/run/cluster/ca.crt";
pub const NODE_NAME: &str = "node";
pub const KUBELET_TOKEN: &str = "lab-kubelet";
/// The names that kubeadm derives from its configuration. The versions in them mean nothing.
pub const KUBE_PROXY_IMAGE: &str = "localhost/kube-proxy:v1.34.0";
pub const COREDNS_IMAGE: &str = "localhost/coredns:v1.12.1";

pub fn api_address() -> SocketAddr {
    SocketAddr::new(api_ips().v4, 6443)
}

/// Forgets any earlier cluster, and writes a new one's configuration and credentials.
pub fn initialise() -> Result<()> {
    shell(&format!("rm -rf {FOLDER}; mkdir {FOLDER}"), &[])?;
    let kubeadm = "kubeadm.k8s.io/v1beta4";
    let documents = [
        json!({
            "apiVersion": kubeadm, "kind": "InitConfiguration",
            "localAPIEndpoint": { "advertiseAddress": api_ips().v4 },
            "nodeRegistration": { "name": "control-plane", "criSocket": "unix:///run/none.sock" },
        }),
        json!({
            "apiVersion": kubeadm, "kind": "ClusterConfiguration", "kubernetesVersion": "v1.34.0",
            "imageRepository": "localhost", "dns": { "imageTag": "v1.12.1" },
            "certificatesDir": FOLDER, "encryptionAlgorithm": "ECDSA-P256",
            "apiServer": { "certSANs": [API_VIP] },
            "networking": { "serviceSubnet": SERVICE_CIDR.to_string() },
        }),
        json!({
            "apiVersion": "kubeproxy.config.k8s.io/v1alpha1", "kind": "KubeProxyConfiguration",
            "clusterCIDR": CLUSTER_CIDR.to_string(),
        }),
    ];
    let documents = documents.map(|document| format!("---\n{document}\n"));
    fs::write(format!("{FOLDER}/kubeadm.yaml"), documents.concat())?;
    let tokens = format!(
        "{ADMIN_TOKEN},admin,admin,system:masters\n{KUBELET_TOKEN},system:node:{NODE_NAME},kubelet,system:nodes\n"
    );
    fs::write(format!("{FOLDER}/tokens.csv"), tokens)?;
    let administrator = kubeconfig(api_address(), AUTHORITY.as_ref(), ADMIN_TOKEN);
    fs::write(ADMINISTRATOR, administrator.to_string())?;
    phase("certs all").map(drop)
}

pub fn phase(arguments: &str) -> Result<String> {
    let script = format!(
        "KUBECONFIG={ADMINISTRATOR}; kubeadm init phase {arguments} --config {FOLDER}/kubeadm.yaml"
    );
    shell(&script, &[])
}

pub fn start_control_plane(logs: &Path) -> Result<(Api, Vec<Process>)> {
    let spawn = |program: &str, flags: &str| {
        let mut command = Command::new(program);
        command.args(flags.split_whitespace()).current_dir(FOLDER);
        let log = logs.join(format!("{program}.log"));
        // Memory for processor time, which is scarcer.
        Process::spawn(command.env("GOGC", "300"), &log)
    };
    let api_server = format!(
        "--etcd-servers=http://127.0.0.1:2379 --advertise-address={} --service-cluster-ip-range={SERVICE_CIDR} \
         --tls-cert-file=apiserver.crt --tls-private-key-file=apiserver.key --token-auth-file=tokens.csv \
         --authorization-mode=Node,RBAC --enable-admission-plugins=NodeRestriction --allow-privileged \
         --kubelet-client-certificate=apiserver-kubelet-client.crt --kubelet-client-key=apiserver-kubelet-client.key \
         --kubelet-preferred-address-types=InternalIP --service-account-issuer=https://kubernetes.default.svc \
         --service-account-key-file=sa.pub --service-account-signing-key-file=sa.key",
        api_ips().v4
    );
    let mut processes = vec![
        spawn("etcd", "--data-dir=data")?,
        spawn("kube-apiserver", &api_server)?,
    ];
    let api = Api::connect(api_address(), AUTHORITY.as_ref())?;
    let client = format!("--kubeconfig={ADMINISTRATOR} --leader-elect=false --secure-port=0");
    // An emulated kubelet can be late with its heartbeat.
    let controllers = format!(
        "{client} --root-ca-file=ca.crt --flex-volume-plugin-dir=plugins --node-monitor-grace-period=10m"
    );
    processes.push(spawn("kube-controller-manager", &controllers)?);
    processes.push(spawn("kube-scheduler", &client)?);
    Ok((api, processes))
}

pub fn add_coredns(api: &Api) -> Result<()> {
    let manifest = phase("addon coredns --kubeconfig $KUBECONFIG --print-manifest")?;
    for mut object in parse_yaml(&manifest)? {
        if object["kind"] == "Deployment" {
            object["spec"]["replicas"] = 1.into();
        } else if let Some(corefile) = object.pointer_mut("/data/Corefile") {
            *corefile = for_older_coredns(corefile)?.into();
        }
        api.apply(&object)?;
    }
    Ok(())
}

/// The lab's CoreDNS is older than the cache's `disable` option.
fn for_older_coredns(corefile: &Value) -> Result<String> {
    let lines = corefile.as_str().context("no Corefile")?.lines();
    let known = lines.filter(|line| !line.trim_start().starts_with("disable "));
    Ok(known.collect::<Vec<_>>().join("\n"))
}
