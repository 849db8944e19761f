//! Just enough of a kubelet to run the Pods that the real controllers make from `deploy/`.

mod container;
mod image;
mod pod;

use std::collections::BTreeMap;
use std::path::PathBuf;

use anyhow::{Result, bail, ensure};
use kube::core::Request;
use serde_json::{Value, json};

pub use image::Image;

use crate::net::Node;
use crate::support::wait::{answer, eventually};
use crate::world::{Case, Kind, Proxy};
use pod::Pod;

/// Runs the Pods of `kube-system`, on both nodes, whenever it is asked to.
pub struct Kubelet<'a> {
    case: &'a Case<'a>,
    running: BTreeMap<String, Workload>,
    static_pods: Vec<Value>,
}

enum Workload {
    Ours(Box<Pod>),
    /// Its image cannot be pulled, so it runs as a plain process.
    KubeProxy(Proxy),
}

impl<'a> Kubelet<'a> {
    pub fn new(case: &'a Case<'a>) -> Self {
        Self {
            case,
            running: BTreeMap::new(),
            static_pods: Vec::new(),
        }
    }

    /// What a `hostPath` volume takes for the node's `/`.
    pub fn root(&self, node: Node) -> PathBuf {
        self.case.directory().join(node.name())
    }

    pub fn add_static_pod(&mut self, node: Node, mut pod: Value) {
        pod["spec"]["nodeName"] = node.name().into();
        self.static_pods.push(pod);
    }

    /// As [`Self::starts`], and waits until all are ready.
    pub fn runs(&mut self, on_a: &[&str], on_b: &[&str]) -> Result<()> {
        self.starts(on_a, on_b)?;
        eventually(|| {
            // All advance, even while one is not ready.
            let states: Vec<_> = (self.running.values_mut())
                .map(|workload| match workload {
                    Workload::Ours(pod) => pod.advance(self.case),
                    Workload::KubeProxy(_) => Ok(()),
                })
                .collect();
            states.into_iter().collect()
        })
    }

    /// Waits until each node is given exactly these Pods, by the names of what made them. Then
    /// stops the others and starts the new ones.
    pub fn starts(&mut self, on_a: &[&str], on_b: &[&str]) -> Result<()> {
        let pods = eventually(|| {
            let mut pods = self.scheduled_pods()?;
            pods.extend(self.static_pods.iter().cloned());
            for (node, expected) in [(Node::A, on_a), (Node::B, on_b)] {
                let here = pods.iter().filter(|pod| node_of(pod) == node);
                let (mut found, mut expected): (Vec<_>, _) =
                    (here.map(maker).collect(), expected.to_vec());
                found.sort_unstable();
                expected.sort_unstable();
                ensure!(found == expected, "{} has {found:?}", node.name());
            }
            Ok(pods)
        })?;
        self.reconcile(&pods)
    }

    /// Runs a line of plain words in the first Pod whose name begins so.
    pub fn exec(&self, name: &str, line: &str) -> Result<String> {
        match self.running.iter().find(|(key, _)| key.starts_with(name)) {
            Some((_, Workload::Ours(pod))) => pod.exec(&Vec::from_iter(line.split(' '))),
            _ => bail!("no Pod {name} runs"),
        }
    }

    /// Binds new Pods, since the DaemonSet controller evicts no other, and lets deleted ones go.
    fn scheduled_pods(&self) -> Result<Vec<Value>> {
        let (api, mut staying) = (&self.case.api, Vec::new());
        for pod in api.list("v1", "Pod", "kube-system")? {
            if pod["metadata"].get("deletionTimestamp").is_some() {
                api.delete(&pod)?;
                continue;
            }
            if pod["spec"].get("nodeName").is_none() {
                let name = text(&pod["metadata"]["name"]);
                let binding = json!({
                    "apiVersion": "v1", "kind": "Binding",
                    "metadata": { "name": name }, "target": { "name": node_of(&pod).name() },
                });
                let request = Request::new("/api/v1/namespaces/kube-system/pods")
                    .create_subresource(
                        "binding",
                        name,
                        &Default::default(),
                        serde_json::to_vec(&binding)?,
                    )?;
                answer(api.client().request_text(request))?;
            }
            staying.push(pod);
        }
        Ok(staying)
    }

    fn reconcile(&mut self, pods: &[Value]) -> Result<()> {
        let name = |pod: &Value| text(&pod["metadata"]["name"]).to_owned();
        let is_gone = |key: &String, _: &mut _| !pods.iter().any(|pod| name(pod) == *key);
        for (_, workload) in self.running.extract_if(.., is_gone) {
            match workload {
                Workload::Ours(pod) => pod.stop()?,
                Workload::KubeProxy(proxy) => drop(proxy.stop()?),
            }
        }
        for pod in pods {
            if !self.running.contains_key(&name(pod)) {
                let node = node_of(pod);
                let workload = if maker(pod) == "kube-proxy" {
                    let proxy = self.case.proxy(node).kind(Kind::KubeProxyNftables);
                    Workload::KubeProxy(proxy.start()?)
                } else {
                    Workload::Ours(Pod::start(self.case, node, &self.root(node), pod)?.into())
                };
                self.running.insert(name(pod), workload);
            }
        }
        Ok(())
    }
}

/// In the scheduler's place: a DaemonSet's Pod names its node, and the others go to node B.
fn node_of(pod: &Value) -> Node {
    let required =
        &pod["spec"]["affinity"]["nodeAffinity"]["requiredDuringSchedulingIgnoredDuringExecution"];
    let pinned = &required["nodeSelectorTerms"][0]["matchFields"][0]["values"][0];
    match pod["spec"].get("nodeName").unwrap_or(pinned) == Node::A.name() {
        true => Node::A,
        false => Node::B,
    }
}

fn maker(pod: &Value) -> &str {
    let labels = &pod["metadata"]["labels"];
    let label = labels
        .get("app.kubernetes.io/name")
        .or(labels.get("k8s-app"));
    text(label.unwrap_or(&pod["metadata"]["name"]))
}

fn items(list: &Value) -> impl Iterator<Item = &Value> {
    list.as_array().into_iter().flatten()
}

fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}
