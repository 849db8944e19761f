//! A Pod: its network and volumes, then its init containers in turn, then its one container.

use std::collections::{BTreeMap, VecDeque};
use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use serde_json::{Value, json};
use tempfile::TempDir;

use super::container::{Container, Mount};
use super::{Image, items, text};
use crate::net::{Host, Node};
use crate::world::World;

const CREDENTIALS: &str = "/var/run/secrets/kubernetes.io/serviceaccount";

/// What a Pod's containers share.
pub struct Sandbox {
    pub node: Node,
    pub host: Host,
    pub image: Image,
    pub volumes: BTreeMap<String, PathBuf>,
    object: Value,
    files: TempDir,
}

pub struct Pod {
    current: Container,
    /// The running container's spec, and those still to come.
    specs: VecDeque<Value>,
    sandbox: Sandbox,
}

impl Sandbox {
    /// `node_root` stands for the node's `/`.
    fn new(world: &World, node: Node, node_root: &Path, object: &Value) -> Result<Self> {
        let (spec, files) = (&object["spec"], TempDir::new()?);
        let mut volumes = BTreeMap::new();
        for volume in items(&spec["volumes"]) {
            let name = text(&volume["name"]);
            let path = if let Some(host_path) = volume.get("hostPath") {
                on_node(node_root, host_path)?
            } else if let Some(map) = volume.get("configMap") {
                let metadata =
                    json!({ "name": map["name"], "namespace": object["metadata"]["namespace"] });
                let map = json!({ "apiVersion": "v1", "kind": "ConfigMap", "metadata": metadata });
                let map = world.api.get(&map)?.with_context(|| format!("no {map}"))?;
                write_folder(files.path().join(name), &map["data"])?
            } else {
                bail!("the lab cannot mount {volume}");
            };
            volumes.insert(name.to_owned(), path);
        }
        if spec["automountServiceAccountToken"] != false {
            let credentials = json!({
                "token": world.api.token(text(&spec["serviceAccountName"]))?,
                "ca.crt": fs::read_to_string(&world.api.authority)?,
                "namespace": object["metadata"]["namespace"],
            });
            write_folder(files.path().join("credentials"), &credentials)?;
        }
        Ok(Self {
            node,
            host: match spec["hostNetwork"] == true {
                true => world.node(node).clone(),
                false => world.pod(node)?,
            },
            image: Image::unpacked()?,
            volumes,
            object: object.clone(),
            files,
        })
    }

    pub fn name(&self) -> &str {
        text(&self.object["metadata"]["name"])
    }

    pub fn credentials(&self) -> Option<Mount> {
        let source = self.files.path().join("credentials");
        source.exists().then(|| Mount {
            source,
            destination: CREDENTIALS.to_owned(),
            read_only: true,
        })
    }
}

fn on_node(root: &Path, host_path: &Value) -> Result<PathBuf> {
    let path = root.join(text(&host_path["path"]).trim_start_matches('/'));
    if host_path["type"] == "FileOrCreate" {
        fs::create_dir_all(path.parent().context("no folder")?)?;
        fs::File::options().append(true).create(true).open(&path)?;
    } else {
        fs::create_dir_all(&path)?;
    }
    Ok(path)
}

fn write_folder(folder: PathBuf, files: &Value) -> Result<PathBuf> {
    fs::create_dir(&folder)?;
    for (name, contents) in files.as_object().into_iter().flatten() {
        fs::write(folder.join(name), text(contents))?;
    }
    Ok(folder)
}

impl Pod {
    pub fn start(world: &World, node: Node, node_root: &Path, object: &Value) -> Result<Self> {
        let (sandbox, spec) = (
            Sandbox::new(world, node, node_root, object)?,
            &object["spec"],
        );
        ensure!(
            items(&spec["containers"]).count() == 1,
            "the lab runs one container a pod"
        );
        let specs = items(&spec["initContainers"]).chain(items(&spec["containers"]));
        let specs: VecDeque<_> = specs.cloned().collect();
        Ok(Self {
            current: Container::start(world, &sandbox, &specs[0])?,
            specs,
            sandbox,
        })
    }

    /// Starts the next container if it is due, and passes once the last one's probes do. Nothing
    /// is restarted: a container that fails should not have.
    pub fn advance(&mut self, world: &World) -> Result<()> {
        let name = self.sandbox.name();
        if let Some(status) = self.current.exit_status() {
            ensure!(
                status.success() && self.specs.len() > 1,
                "{name} ended with {status}: {}",
                self.current.log()
            );
            self.specs.pop_front();
            self.current = Container::start(world, &self.sandbox, &self.specs[0])?;
            bail!("{name} is starting");
        }
        ensure!(self.specs.len() == 1, "{name} is initialising");
        for probe in ["livenessProbe", "readinessProbe"] {
            if let Some(get) = self.specs[0][probe].get("httpGet") {
                let port = get["port"].as_u64().context("no port")?.try_into()?;
                let (kubelet, ip) = (world.node(self.sandbox.node), self.sandbox.host.ips.v4);
                let ip = get["host"].as_str().map_or(Ok(ip), str::parse)?;
                let status = kubelet.http_get((ip, port), text(&get["path"]))?.status;
                ensure!(status == 200, "the {probe} of {name} gets {status}");
            }
        }
        Ok(())
    }

    pub fn exec(&self, words: &[&str]) -> Result<String> {
        self.current.exec(&self.sandbox.host, words)
    }

    /// Sends SIGTERM, unless the Pod asks for next to no grace. Dropping it then kills the rest.
    pub fn stop(&self) -> Result<()> {
        let grace = &self.sandbox.object["spec"]["terminationGracePeriodSeconds"];
        if grace.as_u64().is_none_or(|seconds| seconds > 1) {
            let status = self.current.stop()?;
            ensure!(
                status.success(),
                "{} ended with {status}",
                self.sandbox.name()
            );
        }
        Ok(())
    }
}
