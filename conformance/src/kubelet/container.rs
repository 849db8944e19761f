//! One container of a Pod, run by crun with what its spec grants and nothing else.
//!
//! Seccomp profiles and resource requests are not applied.

use std::fs;
use std::ops::Deref;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};
use tempfile::TempDir;

use super::pod::Sandbox;
use super::{items, text};
use crate::net::{Host, SERVICE_CIDR};
use crate::support::process::Process;
use crate::world::World;

/// A bind mount.
pub struct Mount {
    pub source: PathBuf,
    pub destination: String,
    pub read_only: bool,
}

pub struct Container {
    process: Process,
    bundle: TempDir,
}

impl Container {
    pub fn start(world: &World, sandbox: &Sandbox, spec: &Value) -> Result<Self> {
        let image = &sandbox.image;
        ensure!(
            spec["image"] == image.name,
            "the image is {}, not {}",
            image.name,
            spec["image"]
        );
        let bundle = TempDir::new()?;
        let security = &spec["securityContext"];
        let privileged = security["privileged"] == true;
        let config = json!({
            "ociVersion": "1.0.2",
            "root": { "path": image.root, "readonly": security["readOnlyRootFilesystem"] == true },
            "process": process(sandbox, spec)?,
            "mounts": mounts(sandbox, spec)?,
            "linux": {
                // The network namespace is the one that crun is started in.
                "namespaces": [{ "type": "pid" }, { "type": "mount" }, { "type": "ipc" }],
                "readonlyPaths": if privileged { json!([]) } else { json!(["/proc/sys"]) },
            },
        });
        fs::write(bundle.path().join("config.json"), config.to_string())?;
        let name = format!("{}-{}", sandbox.name(), text(&spec["name"]));
        let mut run = crun(&bundle);
        run.args(["run", "--no-new-keyring", "container"]);
        Ok(Self {
            process: world.spawn_command(&sandbox.host, &name, &mut run)?,
            bundle,
        })
    }

    /// As `kubectl exec` does. Returns all that was printed, whatever the exit status.
    pub fn exec(&self, host: &Host, words: &[&str]) -> Result<String> {
        let mut command = crun(&self.bundle);
        command.args(["exec", "container"]).args(words);
        let output = host.enter(|| command.output())?;
        Ok(String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into())
    }
}

fn crun(bundle: &TempDir) -> Command {
    let mut command = Command::new("crun");
    command.current_dir(bundle).arg("--cgroup-manager=disabled");
    command.arg("--root").arg(bundle.path().join("state"));
    command
}

fn process(sandbox: &Sandbox, spec: &Value) -> Result<Value> {
    let mut variables = vec![
        (
            "KUBERNETES_SERVICE_HOST",
            SERVICE_CIDR.nth(1).v4.to_string(),
        ),
        ("KUBERNETES_SERVICE_PORT", "443".to_owned()),
    ];
    for variable in items(&spec["env"]) {
        let field = &variable["valueFrom"]["fieldRef"]["fieldPath"];
        ensure!(field == "spec.nodeName", "the lab cannot set {variable}");
        variables.push((text(&variable["name"]), sandbox.node.name().to_owned()));
    }
    let expand = |word: &Value| {
        let put =
            |word: String, (name, value): &(_, String)| word.replace(&format!("$({name})"), value);
        variables.iter().fold(text(word).to_owned(), put)
    };
    let command = spec
        .get("command")
        .unwrap_or(&sandbox.image.config["Entrypoint"]);
    let arguments: Vec<_> = items(command)
        .chain(items(&spec["args"]))
        .map(expand)
        .collect();
    let mut environment: Vec<_> = items(&sandbox.image.config["Env"]).cloned().collect();
    environment.extend(
        variables
            .iter()
            .map(|(name, value)| format!("{name}={value}").into()),
    );

    let security = &spec["securityContext"];
    let capabilities: Vec<_> = if security["privileged"] == true {
        // The part of all capabilities that a node in a namespace may use.
        vec!["CAP_NET_ADMIN".to_owned(), "CAP_NET_RAW".to_owned()]
    } else {
        ensure!(
            security["capabilities"]["drop"] == json!(["ALL"]),
            "{} keeps the runtime's default capabilities",
            spec["name"]
        );
        let added = items(&security["capabilities"]["add"]);
        added.map(|name| format!("CAP_{}", text(name))).collect()
    };
    Ok(json!({
        "args": arguments, "env": environment, "cwd": "/",
        "user": { "uid": security["runAsUser"].as_u64().unwrap_or(0), "gid": 0 },
        "noNewPrivileges": security["allowPrivilegeEscalation"] == false,
        "capabilities": { "bounding": capabilities, "effective": capabilities, "permitted": capabilities },
    }))
}

fn mounts(sandbox: &Sandbox, spec: &Value) -> Result<Vec<Value>> {
    let mut binds: Vec<_> = sandbox.credentials().into_iter().collect();
    for mount in items(&spec["volumeMounts"]) {
        let source = sandbox.volumes.get(text(&mount["name"]));
        binds.push(Mount {
            source: source
                .with_context(|| format!("no volume for {mount}"))?
                .clone(),
            destination: text(&mount["mountPath"]).to_owned(),
            read_only: mount["readOnly"] == true,
        });
    }
    let mut mounts = vec![
        json!({ "destination": "/proc", "type": "proc", "source": "proc" }),
        json!({ "destination": "/dev", "type": "tmpfs", "source": "tmpfs", "options": ["mode=755"] }),
        // Even for a privileged container, since much of it belongs to the whole machine.
        json!({ "destination": "/sys", "type": "sysfs", "source": "sysfs", "options": ["ro"] }),
    ];
    mounts.extend(binds.iter().map(|bind| {
        let options = ["bind", if bind.read_only { "ro" } else { "rw" }];
        json!({ "destination": bind.destination, "type": "bind", "source": bind.source, "options": options })
    }));
    // Containers share the image's folder, in which several cruns would race to make these.
    for mount in &mounts {
        let point = (sandbox.image.root).join(text(&mount["destination"]).trim_start_matches('/'));
        fs::create_dir_all(point.parent().context("no folder")?)?;
        match mount["type"] == "bind" && Path::new(text(&mount["source"])).is_file() {
            true => fs::write(point, "")?,
            false => fs::create_dir_all(point)?,
        }
    }
    Ok(mounts)
}

/// crun passes signals on to the container, and ends with its status.
impl Deref for Container {
    type Target = Process;

    fn deref(&self) -> &Process {
        &self.process
    }
}

impl Drop for Container {
    fn drop(&mut self) {
        if self.is_running() {
            let _ = crun(&self.bundle)
                .args(["kill", "container", "KILL"])
                .output();
            let _ = self.exits();
        }
    }
}
