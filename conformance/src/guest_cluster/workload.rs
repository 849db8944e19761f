//! The cluster's own pods and Services, and the checks that traffic reaches them.
//!
//! Every pod runs `bin/relay.rs`. So a check starts outside, goes on from the client pod or from the
//! node to a Service, and ends at a backend outside that one of the Service's pods relays to.

use std::net::{IpAddr, SocketAddr};

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};

use super::GuestNode;
use super::guest::RELAY_IMAGE;
use super::network::{EXTERNAL_CIDR, node_ips};
use super::pods::is_ready;
use crate::cluster::Api;
use crate::net::{Host, Pair, SERVICE_CIDR};
use crate::support::wait::eventually;
use crate::traffic::{Backend, Frontend, Load, Protocol, Target};

const NODE_PORT: u16 = 30080;
const FIRST_RELAY_PORT: u16 = 9000;

/// | Service | What it is |
/// |---|---|
/// | `web` | An ordinary Service with every kind of frontend, in front of a Deployment |
/// | `claimed` | Leads to the same pods, and an annotation has portway use another port of them |
/// | `moving` | Has an EndpointSlice that the checks write |
pub struct Workload {
    api: Api,
    outside: Host,
    client_ip: IpAddr,
    /// Behind the port of `web`'s pods that the Services name.
    pub usual: Backend,
    /// Behind the port that the annotation names.
    pub annotated: Backend,
    /// Behind the client pod's hostPort.
    host_port: Backend,
}

impl Workload {
    pub(super) fn start(api: &Api, node: &GuestNode) -> Result<Self> {
        let serve = |name, port| node.outside.serve(name, port);
        let (usual, annotated) = (serve("usual", 8001)?, serve("annotated", 8002)?);
        let host_port = serve("host-port", 8003)?;
        let relay_to = |port: u16, backend: &Backend| {
            format!("{port}={}:{}", backend.host.ips.v4, backend.port)
        };
        let mut relays: Vec<_> = (relayed().iter().zip(FIRST_RELAY_PORT..))
            .map(|(address, port)| format!("{port}={address}"))
            .collect();
        node.start_daemon("relay", &format!("'{}'", relays.join("' '")), 1000)?;

        // On the Services' port, since the plugin translates that on every local address.
        relays.push(relay_to(8080, &host_port));
        let ports = json!([{ "containerPort": 8080, "hostPort": 80 }]);
        api.apply(&deployment(
            "client",
            json!({ "args": relays, "ports": ports }),
        ))?;
        api.apply(&deployment(
            "web",
            json!({
                "args": [relay_to(8080, &usual), relay_to(9090, &annotated)],
                "readinessProbe": { "tcpSocket": { "port": 8080 }, "periodSeconds": 5, "failureThreshold": 100 },
                // It serves until the proxy has heard that it is leaving.
                "lifecycle": { "preStop": { "sleep": { "seconds": 15 } } },
            }),
        ))?;
        add_services(api)?;
        Ok(Self {
            client_ip: settled(api)?,
            api: api.clone(),
            outside: node.outside.clone(),
            usual,
            annotated,
            host_port,
        })
    }

    /// Waits until each Deployment has one Pod, which is ready.
    pub fn settles(&self) -> Result<()> {
        settled(&self.api).map(drop)
    }

    /// Waits until `web` answers everyone on every frontend, and the hostPort works beside it.
    pub fn web_answers(&self) -> Result<()> {
        self.outside.reaches(&self.web(), &[&self.usual])?;
        let host_port = node_ips().port(80).tcp();
        (self.outside.reaches(&host_port, &[&self.host_port])).map(drop)
    }

    pub fn claimed_reaches(&self, backend: &Backend) -> Result<()> {
        self.outside.reaches(&self.claimed(), &[backend]).map(drop)
    }

    /// Rules that nobody maintains would go on sending to the old backend.
    pub fn follows_a_change(&self) -> Result<()> {
        [&self.annotated, &self.usual].into_iter().try_for_each(|backend| {
            self.api.apply(&json!({
                "apiVersion": "discovery.k8s.io/v1", "kind": "EndpointSlice",
                "metadata": { "name": "moving", "namespace": "default", "labels": { "kubernetes.io/service-name": "moving" } },
                "addressType": "IPv4", "endpoints": [{ "addresses": [backend.host.ips.v4] }],
                "ports": [{ "name": "tcp", "port": backend.port }],
            }))?;
            let frontend = self.as_insiders(&moving_ips().port(80).tcp().v4());
            self.outside.reaches(&frontend, &[backend]).map(drop)
        })
    }

    /// Waits until the cluster's DNS gives the client pod this address for a name in `default`.
    pub fn resolves(&self, name: &str, expected: IpAddr) -> Result<()> {
        let port = relay_port(dns_address()).context("DNS is not relayed")?;
        let dig = format!(
            "dig @{} -p {port} +short +tries=1 {name}.default.svc.cluster.local",
            self.client_ip
        );
        eventually(|| {
            let answer = self.outside.sh(&dig)?;
            ensure!(
                answer.trim().parse() == Ok(expected),
                "{name} is {answer:?}"
            );
            Ok(())
        })
    }

    /// New connections to `web` and `claimed` from the pod, the node and outside.
    pub fn load(&self) -> Result<Load> {
        let load = self.outside.load(&self.web().and(&self.claimed()))?;
        load.has_gone_round(1).map(|()| load)
    }

    pub fn web(&self) -> Frontend {
        let exposed = exposed();
        let inner = Self::web_ips().port(80).and(&exposed);
        let every = self.as_insiders(&inner).and(&exposed);
        every.filter(|target| target.protocol != Protocol::Sctp)
    }

    pub fn claimed(&self) -> Frontend {
        self.as_insiders(&Self::claimed_ips().port(80).tcp())
    }

    pub fn web_ips() -> Pair {
        SERVICE_CIDR.nth(80)
    }

    pub fn claimed_ips() -> Pair {
        SERVICE_CIDR.nth(81)
    }

    /// Where to connect so that the client pod, and the node itself, connect to `frontend`.
    fn as_insiders(&self, frontend: &Frontend) -> Frontend {
        let relays = |&Target { protocol, address }: &Target| {
            let port = relay_port(address)?;
            Some([self.client_ip, node_ips().v4].map(|ip| Target {
                protocol,
                address: SocketAddr::new(ip, port),
            }))
        };
        Frontend(frontend.0.iter().filter_map(relays).flatten().collect())
    }
}

fn moving_ips() -> Pair {
    SERVICE_CIDR.nth(82)
}

fn dns_address() -> SocketAddr {
    SocketAddr::new(SERVICE_CIDR.nth(10).v4, 53)
}

/// The NodePort, externalIPs and load balancer of `web`.
fn exposed() -> Frontend {
    let external = EXTERNAL_CIDR
        .nth(1)
        .port(80)
        .and(&EXTERNAL_CIDR.nth(2).port(80));
    node_ips().port(NODE_PORT).and(&external)
}

/// What the client pod and the node relay to, from [`FIRST_RELAY_PORT`] up.
fn relayed() -> Vec<SocketAddr> {
    let cluster_ips = [Workload::web_ips(), Workload::claimed_ips(), moving_ips()];
    let all = (cluster_ips.iter()).fold(exposed(), |all, ips| all.and(&ips.port(80)));
    let addresses = all.tcp().0.into_iter().map(|target| target.address);
    addresses.chain([dns_address()]).collect()
}

fn relay_port(address: SocketAddr) -> Option<u16> {
    let mut ports = relayed().into_iter().zip(FIRST_RELAY_PORT..);
    ports.find_map(|(relayed, port)| (relayed == address).then_some(port))
}

/// Returns the client pod's address.
fn settled(api: &Api) -> Result<IpAddr> {
    eventually(|| {
        let pods = api.list("v1", "Pod", "default")?;
        pods.iter().try_for_each(is_ready)?;
        ensure!(pods.len() == 2, "there are {} Pods", pods.len());
        let client = (pods.iter()).find(|pod| pod["metadata"]["labels"]["app"] == "client");
        let ip = client.and_then(|pod| pod["status"]["podIP"].as_str());
        Ok(ip.context("the client has no address")?.parse()?)
    })
}

fn deployment(name: &str, mut container: Value) -> Value {
    container["name"] = "relay".into();
    container["image"] = RELAY_IMAGE.into();
    // A pod that a busy node starves would look like a lost connection.
    container["resources"] = json!({ "requests": { "cpu": "400m" } });
    json!({
        "apiVersion": "apps/v1", "kind": "Deployment",
        "metadata": { "name": name, "namespace": "default" },
        "spec": {
            "selector": { "matchLabels": { "app": name } },
            "template": {
                "metadata": { "labels": { "app": name } },
                "spec": { "automountServiceAccountToken": false, "containers": [container] },
            },
        },
    })
}

fn add_services(api: &Api) -> Result<()> {
    let service = |name: &str, ips: Pair| {
        json!({
            "apiVersion": "v1", "kind": "Service",
            "metadata": { "name": name, "namespace": "default" },
            "spec": {
                "ipFamilyPolicy": "RequireDualStack", "clusterIP": ips.v4, "clusterIPs": ips.both(),
                "ports": [{ "name": "tcp", "port": 80, "targetPort": 8080 }],
            },
        })
    };
    api.apply(&service("moving", moving_ips()))?;

    let mut claimed = service("claimed", Workload::claimed_ips());
    claimed["metadata"]["annotations"] = json!({ "portway.dev/target-port": "9090" });
    claimed["spec"]["selector"] = json!({ "app": "web" });
    api.apply(&claimed)?;

    let mut web = service("web", Workload::web_ips());
    let port = |protocol: &str| json!({ "name": protocol.to_lowercase(), "protocol": protocol, "port": 80, "targetPort": 8080, "nodePort": NODE_PORT });
    web["spec"]["type"] = "LoadBalancer".into();
    web["spec"]["selector"] = json!({ "app": "web" });
    web["spec"]["ports"] = json!([port("TCP"), port("UDP")]);
    web["spec"]["externalIPs"] = json!(EXTERNAL_CIDR.nth(1).both());
    api.apply(&web)?;
    let ingress = EXTERNAL_CIDR.nth(2).both().map(|ip| json!({ "ip": ip }));
    let status = json!({ "loadBalancer": { "ingress": ingress } });
    api.set_status(&web, status).map(drop)
}
