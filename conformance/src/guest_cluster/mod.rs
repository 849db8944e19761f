//! A cluster as kubeadm makes it, whose one node runs a real kubelet, containerd, runc and CNI
//! plugins in an emulated guest. The guest has a disk of its own, and sees none of our files.
//!
//! ```text
//!  control plane          outside: the administrator,         the node, with its pods
//!  (the sealed namespace)   the clients and the backends        (the guest)
//!        └──────────────────────────┴────── one bridge ────────────────┘
//! ```

mod disk;
pub mod emulator;
mod file_tree;
mod guest;
mod kubeadm;
pub mod network;
mod node;
mod pods;
mod shell;
mod workload;

use std::fs;
use std::path::PathBuf;
use std::rc::Rc;

use anyhow::Result;

pub use kubeadm::{NODE_NAME, api_address};
pub use node::GuestNode;
pub use workload::Workload;

use crate::cluster::Api;
use crate::support::checkout;
use crate::support::process::Process;

/// What the scripts have fetched and built.
pub struct Materials {
    /// The folder of a prepared kernel.
    pub kernel: PathBuf,
    pub firmware: Vec<PathBuf>,
    /// Debian's containerd, runc, CNI plugins and AppArmor, unpacked.
    pub packages: PathBuf,
    /// portway's image, as an OCI archive.
    pub image: PathBuf,
    /// Where the node's disk is kept between runs.
    pub cache: PathBuf,
}

impl Materials {
    fn busybox(&self) -> PathBuf {
        self.kernel.join("initramfs/bin/busybox")
    }
}

/// It starts with CoreDNS and a workload, and with no service proxy.
pub struct GuestCluster {
    pub node: Rc<GuestNode>,
    pub api: Api,
    pub workload: Workload,
    _control_plane: Vec<Process>,
}

impl GuestCluster {
    /// Starts the control plane that the node's kubelet is waiting for.
    pub fn start(node: Rc<GuestNode>) -> Result<Self> {
        let (api, _control_plane) = kubeadm::start_control_plane(&node.logs)?;
        kubeadm::add_coredns(&api)?;
        Ok(Self {
            workload: Workload::start(&api, &node)?,
            node,
            api,
            _control_plane,
        })
    }

    /// Runs a script as the cluster's administrator, at the top of the checkout.
    pub fn sh(&self, script: &str) -> Result<String> {
        self.node.outside.sh(&format!(
            "cd '{}'; export KUBECONFIG={}\n{script}",
            checkout(".").display(),
            kubeadm::ADMINISTRATOR
        ))
    }

    /// Writes kube-proxy's DaemonSet and ConfigMap, as `kubeadm init` and `kubeadm upgrade` do.
    pub fn write_kube_proxy(&self) -> Result<()> {
        kubeadm::phase("addon kube-proxy --kubeconfig $KUBECONFIG").map(drop)
    }

    pub fn save_evidence(&self) -> Result<()> {
        let objects = self.sh("kubectl get pods,services,endpointslices,events -A -o wide")?;
        Ok(fs::write(self.node.logs.join("objects.txt"), objects)?)
    }
}
