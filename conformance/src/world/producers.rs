//! EndpointSlices as each multi-cluster controller shapes them. The controllers are not run.

use anyhow::Result;
use serde_json::{Value, json};

use super::Case;
use crate::traffic::Backend;

const SERVICE: &str = "kubernetes.io/service-name";
const IMPORT: &str = "multicluster.kubernetes.io/service-name";
const SOURCE: &str = "multicluster.kubernetes.io/source-cluster";
const MANAGER: &str = "endpointslice.kubernetes.io/managed-by";

/// Where a variant holds a name, it is the derived Service's.
#[derive(Clone, Copy, Debug)]
pub enum Producer<'a> {
    /// What KEP-1645 asks for and no more.
    Mcs,
    /// The mcs-api reference controller.
    Reference(&'a str),
    /// Karmada's ServiceExport flow, for the Service `derived-<name>`.
    Karmada,
    /// The same before 1.15, with no `managed-by`.
    OldKarmada,
    /// Karmada's MultiClusterService flow, for the Service of the same name.
    KarmadaService,
    /// Its endpoint is the exporter's ClusterIP, unless the Service is headless.
    Submariner,
    Cilium(&'a str),
    Aws(&'a str),
    Gke(&'a str),
}

impl Producer<'_> {
    /// The slices, one per family, that list `cluster`'s `backends` for an import or a Service.
    /// Every port of that object maps to the port of the first backend.
    pub fn slices(self, of: &Value, cluster: &str, backends: &[&Backend]) -> [Value; 2] {
        let number = backends.first().map(|backend| backend.port);
        let ports = of["spec"]["ports"].as_array().into_iter().flatten();
        let ports: Vec<_> = ports
            .map(|port| json!({ "name": port["name"], "protocol": port["protocol"], "port": number }))
            .collect();
        [("IPv4", 0, "x7k2p"), ("IPv6", 1, "q9m4z")].map(|(family, index, suffix)| {
            let endpoints = backends.iter().map(|backend| {
                let mut endpoint = backend.listing.as_object().cloned().unwrap_or_default();
                endpoint.retain(|_, value| !value.is_null());
                endpoint.insert("addresses".into(), json!([backend.host.ips.both()[index]]));
                endpoint
            });
            json!({
                "apiVersion": "discovery.k8s.io/v1", "kind": "EndpointSlice",
                "metadata": self.metadata(of, cluster, suffix),
                "addressType": family, "ports": ports, "endpoints": endpoints.collect::<Vec<_>>(),
            })
        })
    }

    fn metadata(self, of: &Value, cluster: &str, suffix: &str) -> Value {
        let name = of["metadata"]["name"].as_str().unwrap_or_default();
        let namespace = &of["metadata"]["namespace"];
        // Generated names only have to differ from cluster to cluster.
        let generated = format!("{name}-{}{suffix}", cluster.replace('-', ""));
        let source_slice = format!("{name}-{suffix}");
        let work = json!({
            "work.karmada.io/name": format!("{source_slice}-5d8f"),
            "work.karmada.io/namespace": "karmada-es-consumer",
        });
        let mut metadata = match self {
            Self::Mcs => json!({ "name": generated, "labels": {
                IMPORT: name, SOURCE: cluster, MANAGER: "mcs.example",
            }}),
            Self::Reference(derived) => json!({ "name": generated, "labels": {
                IMPORT: name, SOURCE: cluster, SERVICE: derived, MANAGER: "mcs.example",
            }}),
            Self::Karmada | Self::OldKarmada => json!({
                "name": format!("imported-{cluster}-{source_slice}"), "annotations": work,
                "labels": { SERVICE: format!("derived-{name}"), "karmada.io/managed": "true" },
            }),
            Self::KarmadaService => json!({
                "name": format!("{cluster}-{source_slice}"), "annotations": work,
                "labels": {
                    SERVICE: name, "karmada.io/managed": "true",
                    MANAGER: "endpointslice-dispatch-controller.karmada.io",
                },
            }),
            Self::Submariner => json!({
                "name": format!("{generated}-lh"),
                "labels": {
                    IMPORT: name, SOURCE: cluster, MANAGER: "lighthouse-agent.submariner.io",
                    "lighthouse.submariner.io/sourceNamespace": namespace,
                    "lighthouse.submariner.io/is-headless": (of["spec"]["type"] == "Headless").to_string(),
                },
                "annotations": {
                    "lighthouse.submariner.io/publish-not-ready-addresses": "false",
                    "lighthouse.submariner.io/globalnet-enabled": "false",
                },
            }),
            Self::Cilium(derived) => json!({ "name": generated, "labels": {
                IMPORT: name, SOURCE: cluster, SERVICE: derived,
                MANAGER: "endpointslice-mesh-controller.cilium.io",
            }}),
            Self::Aws(derived) => json!({ "name": generated, "labels": {
                IMPORT: name, SOURCE: cluster, SERVICE: derived,
                MANAGER: "aws-cloud-map-mcs-controller-for-k8s",
            }}),
            Self::Gke(derived) => json!({ "name": generated, "labels": { SERVICE: derived } }),
        };
        match self {
            Self::Karmada => {
                metadata["labels"][MANAGER] = "endpointslice-controller.karmada.io".into()
            }
            Self::KarmadaService => {
                metadata["annotations"]["endpointslice.karmada.io/provision-cluster"] =
                    cluster.into();
            }
            _ => {}
        }
        metadata
    }
}

impl Case<'_> {
    /// Applies [`Producer::slices`], and returns them as stored.
    pub fn export(
        &self,
        producer: Producer,
        of: &Value,
        cluster: &str,
        backends: &[&Backend],
    ) -> Result<Vec<Value>> {
        let slices = producer.slices(of, cluster, backends);
        slices.into_iter().map(|slice| self.apply(slice)).collect()
    }
}
