//! What the kubelet makes of the Pods of `kube-system`.

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};

use super::{GuestCluster, GuestNode};
use crate::support::wait::eventually;
use crate::world::items;

impl GuestCluster {
    /// Waits until exactly these Pods run beside CoreDNS, by the names of what made them, and all
    /// are ready. Requires that the kubelet never had to restart one of portway's.
    pub fn runs(&self, expected: &[&str]) -> Result<()> {
        let mut expected = expected.to_vec();
        expected.sort_unstable();
        eventually(|| {
            let mut pods = self.system_pods()?;
            pods.retain(|pod| maker(pod) != "kube-dns");
            let mut ours = pods.iter().filter(|pod| maker(pod).starts_with("portway"));
            // No wait would mend that.
            if let Err(error) = ours.clone().try_for_each(never_restarted) {
                return Ok(Err(error));
            }
            let mut found: Vec<_> = pods.iter().map(maker).collect();
            found.sort_unstable();
            ensure!(found == expected, "the node has {found:?}");
            pods.iter().try_for_each(is_ready)?;
            ours.try_for_each(|pod| self.node.finds_alive(pod)).map(Ok)
        })?
    }

    /// The name of a Pod that `name` made.
    pub fn pod_of(&self, name: &str) -> Result<String> {
        let pods = self.system_pods()?;
        let pod = pods.iter().find(|pod| maker(pod) == name);
        Ok(name_of(pod.with_context(|| format!("no Pod of {name}"))?).to_owned())
    }

    /// Runs `kubectl exec` without naming a container. Returns all that was printed, whatever the
    /// exit status.
    pub fn exec(&self, name: &str, line: &str) -> Result<String> {
        let pod = self.pod_of(name)?;
        let output = self.sh(&format!(
            "kubectl -n kube-system exec {pod} -- {line} 2>&1 || true"
        ))?;
        ensure!(
            !output.contains("Defaulted container"),
            "{pod} names no default container: {output}"
        );
        Ok(output)
    }

    /// Runs a script that removes the Pods of `names`, and requires that each exits with status 0.
    pub fn stops(&self, names: &[&str], script: &str) -> Result<()> {
        let mut pods = self.system_pods()?;
        pods.retain(|pod| names.contains(&maker(pod)));
        ensure!(pods.len() >= names.len(), "not all of {names:?} run");
        // A finalizer keeps a Pod until its last status has been read.
        let set_finalizers = |pod: &Value, finalizers: Value| {
            let patch = json!({ "metadata": { "finalizers": finalizers } });
            self.api.patch(pod, patch).map(drop)
        };
        (pods.iter()).try_for_each(|pod| set_finalizers(pod, json!(["portway.dev/lab"])))?;
        self.sh(script)?;
        pods.iter().try_for_each(|pod| {
            let ended = eventually(|| {
                let pod = self.api.get(pod)?.context("the Pod is gone")?;
                let phase = &pod["status"]["phase"];
                let has_ended = phase == "Succeeded" || phase == "Failed";
                ensure!(has_ended, "{} is {phase}", name_of(&pod));
                Ok(pod)
            })?;
            ensure!(
                ended["status"]["phase"] == "Succeeded",
                "{} ended badly: {}",
                name_of(pod),
                ended["status"]["containerStatuses"]
            );
            never_restarted(&ended)?;
            set_finalizers(pod, Value::Null)
        })
    }

    pub fn system_pods(&self) -> Result<Vec<Value>> {
        self.api.list("v1", "Pod", "kube-system")
    }
}

impl GuestNode {
    /// Waits until the kubelet's only Pod is ready. It needs no API server.
    pub fn runs_one_pod(&self) -> Result<()> {
        let pod = eventually(|| {
            let list: Value = serde_json::from_str(&self.ask_kubelet("/pods")?)?;
            let pod = items(&list["items"]).next().context("there is no Pod")?;
            self.has_passed(pod, "Readiness")?;
            self.finds_alive(pod).map(|()| pod.clone())
        })?;
        never_restarted(&pod)
    }

    /// A liveness probe that can never pass would otherwise take minutes to show.
    fn finds_alive(&self, pod: &Value) -> Result<()> {
        match pod["spec"]["containers"][0].get("livenessProbe") {
            Some(_) => self.has_passed(pod, "Liveness"),
            None => Ok(()),
        }
    }

    fn has_passed(&self, pod: &Value, probe: &str) -> Result<()> {
        let name = name_of(pod);
        let passes = self.count_probes(name, probe, "successful")?;
        ensure!(passes > 0, "no {probe} probe of {name} has passed");
        Ok(())
    }

    /// How many of a Pod's `Liveness` or `Readiness` probes were `successful`, or have `failed`.
    pub fn count_probes(&self, pod: &str, probe: &str, result: &str) -> Result<u32> {
        let labels = [("pod", pod), ("probe_type", probe), ("result", result)];
        let labels = labels.map(|(name, value)| format!("{name}=\"{value}\""));
        let metrics = self.ask_kubelet("/metrics/probes")?;
        let series = (metrics.lines()).filter(|line| line.starts_with("prober_probe_total{"));
        series
            .filter(|line| labels.iter().all(|label| line.contains(label)))
            .map(|line| Ok(line.rsplit(' ').next().unwrap_or_default().parse::<u32>()?))
            .sum()
    }
}

pub(super) fn is_ready(pod: &Value) -> Result<()> {
    let name = name_of(pod);
    ensure!(
        pod["metadata"].get("deletionTimestamp").is_none(),
        "{name} is terminating"
    );
    let mut conditions = items(&pod["status"]["conditions"]);
    ensure!(
        conditions.any(|condition| condition["type"] == "Ready" && condition["status"] == "True"),
        "{name} is not ready: {}",
        pod["status"]
    );
    Ok(())
}

fn never_restarted(pod: &Value) -> Result<()> {
    let status = &pod["status"];
    for container in
        items(&status["initContainerStatuses"]).chain(items(&status["containerStatuses"]))
    {
        ensure!(
            container["restartCount"] == 0,
            "the kubelet restarted {} of {}: {}",
            container["name"],
            name_of(pod),
            container["lastState"]
        );
    }
    Ok(())
}

fn maker(pod: &Value) -> &str {
    let labels = &pod["metadata"]["labels"];
    let label = (labels.get("app.kubernetes.io/name")).or(labels.get("k8s-app"));
    label.and_then(Value::as_str).unwrap_or(name_of(pod))
}

fn name_of(pod: &Value) -> &str {
    pod["metadata"]["name"].as_str().unwrap_or_default()
}
