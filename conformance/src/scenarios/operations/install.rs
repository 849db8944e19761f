//! `deploy/` and the image, by the commands of `docs/install.md`. `hack/test-install` runs these.

use std::fs;

use crate::cluster::control_plane::ADMIN_TOKEN;
use crate::cluster::parse_yaml;
use crate::kubelet::Kubelet;
use crate::scenarios::prelude::*;
use crate::support::process::Process;
use crate::world::has_line;

const LABEL: &str = "portway.dev/replace-kube-proxy";
const BESIDE: [&str; 2] = ["kube-proxy", "portway-companion"];
const HANDED_BACK: [&str; 2] = ["kube-proxy", "portway-hand-back"];
const CONTROLLER: &str = "portway-controller";
const LEGACY_CHAINS: &str = r#"*nat
:KUBE-SERVICES - [0:0]
:KUBE-SVC-AAAAAAAAAAAAAAAA - [0:0]
-A PREROUTING -m comment --comment "kubernetes service portals" -j KUBE-SERVICES
-A KUBE-SERVICES -d 10.96.0.9/32 -p tcp --dport 80 -j KUBE-SVC-AAAAAAAAAAAAAAAA
-A KUBE-SVC-AAAAAAAAAAAAAAAA -p tcp -j DNAT --to-destination 10.244.32.9:80
COMMIT
"#;

pub fn scenarios() -> Vec<Scenario> {
    [
        scenario(a_label_swaps_the_proxy_and_the_hand_back_leaves_nothing),
        scenario(the_chart_starts_a_cluster_that_has_no_kube_proxy),
        scenario(the_static_pod_needs_no_api_server),
    ]
    .map(|scenario| scenario.own_world().portway_only())
    .into()
}

fn a_label_swaps_the_proxy_and_the_hand_back_leaves_nothing(t: &Case) -> Result<()> {
    let (admin, mut kubelet) = (Administrator::new(t)?, Kubelet::new(t));
    admin.add_kube_proxy()?;
    let (client, [first, second]) = (t.pod(A)?, [t.backend(B, "first")?, t.backend(B, "second")?]);
    let moved = first.host.serve("moved", 9090)?;
    let plain = t.service("plain").port(80).backed_by(&[&first])?;
    let claimed = t.service("claimed").port(80).annotate("target-port", 9090);
    let claimed = claimed.backed_by(&[&first])?;
    // Rules that nobody maintains would go on sending to the old backend.
    let follows_a_change = || {
        [&second, &first].into_iter().try_for_each(|backend| {
            plain.endpoints(&[backend])?;
            client.reaches(&plain.cluster_ip(80), &[backend]).map(drop)
        })
    };

    admin.sh("kubectl apply -f deploy
        kubectl -n kube-system patch daemonset kube-proxy --patch-file deploy/kube-proxy/patch.yaml")?;
    let on_b = [BESIDE, [CONTROLLER; 2]].concat();
    kubelet.runs(&BESIDE, &on_b)?;
    client.reaches(&claimed.cluster_ip(80), &[&moved])?;
    follows_a_change()?;
    // On the node, the companion's file is not there, and its role must be found all the same.
    let report = t.node(A).output(&["portway", "doctor"])?.stdout;
    has_line(&report, &["ok", "kube-proxy", "beside portway"])?;
    // For the image's own iptables to remove. A real kube-proxy takes minutes to write them in the guest.
    let leftovers = t.write("leftovers", LEGACY_CHAINS)?;
    t.node(A).run(&["iptables-legacy-restore", &leftovers])?;

    let load = client.load(&plain.cluster_ip(80).tcp())?;
    admin.sh(&format!("kubectl label node node-a {LABEL}=true"))?;
    kubelet.runs(&["portway"], &on_b)?;
    eventually(|| {
        let rules = t.node(A).run(&["iptables-legacy-save"])?;
        ensure!(!rules.contains("KUBE-"), "still there: {rules}");
        Ok(())
    })?;
    follows_a_change()?;
    client.reaches(&claimed.cluster_ip(80), &[&moved])?;
    // What follows has a gap: kube-proxy's nftables mode flushes IPVS as it starts.
    load.lost_nothing()?;
    answers_questions(t, &kubelet)?;

    admin.sh(&format!("kubectl label node node-a {LABEL}-"))?;
    kubelet.runs(&BESIDE, &on_b)?;
    follows_a_change()?;
    client.reaches(&claimed.cluster_ip(80), &[&moved])?;

    let load = client.load(&plain.cluster_ip(80).tcp())?;
    admin.sh("kubectl delete -f deploy; kubectl apply -f deploy/uninstall/hand-back.yaml")?;
    kubelet.runs(&HANDED_BACK, &HANDED_BACK)?;
    load.lost_nothing()?;
    client.reaches(&claimed.cluster_ip(80), &[&first])?;
    claimed.endpoints(&[&second])?;
    client.reaches(&claimed.cluster_ip(80), &[&second])?;
    holds_nothing_of_portway(t)
}

/// The commands of `docs/troubleshooting.md`, in the pod of a proxy that has kube-proxy's file.
fn answers_questions(t: &Case, kubelet: &Kubelet) -> Result<()> {
    let pods = t.api.list("v1", "Pod", "kube-system")?;
    let is_replacing =
        |pod: &&Value| pod["metadata"]["labels"]["app.kubernetes.io/name"] == "portway";
    let pod = pods.iter().find(is_replacing).context("no portway")?;
    let name = pod["metadata"]["name"].as_str().context("no name")?;
    let ask = |line: &str, words: &[&str]| has_line(&kubelet.exec(name, line)?, words);
    ask("portway status", &["plain"])?;
    ask(
        &format!("portway explain {}/plain", t.namespace),
        &["agrees"],
    )?;
    ask("portway plan --diff", &["agrees"])?;
    ask("portway plan --diff --masquerade-all", &["masquerade pods"])?;
    ask("portway doctor", &["permissions", "has all"])?;
    t.node(A)
        .run(&["iptables-legacy", "-P", "FORWARD", "DROP"])?;
    let found = ask("portway doctor", &["iptables-legacy chain FORWARD drops"]);
    t.node(A)
        .run(&["iptables-legacy", "-P", "FORWARD", "ACCEPT"])?;
    found
}

fn the_chart_starts_a_cluster_that_has_no_kube_proxy(t: &Case) -> Result<()> {
    let (admin, mut kubelet) = (Administrator::new(t)?, Kubelet::new(t));
    let (client, [first, second]) = (t.pod(A)?, [t.backend(B, "first")?, t.backend(B, "second")?]);
    let vips = t.vips();
    let web = t.service("web").port(80).exposed().annotate("vip", vips);
    let web = web.annotate("dns-name", "www").backed_by(&[&first])?;

    let install =
        "helm install portway deploy/chart -n kube-system --set replaceKubeProxy=everywhere";
    let refusal = admin
        .sh(install)
        .err()
        .context("installed with no way to the API")?;
    ensure!(refusal.to_string().contains("apiServer="), refusal);
    admin.sh(&format!(
        "{install} --set 'apiServer=https://{},clusterCIDRs={{{CLUSTER_CIDR}}},vipCIDRs={{{VIP_CIDR}}},controller.replicas=1' \
         --set 'proxy.extraArgs={{--conntrack-max-per-core=0}}'",
        World::api_address()
    ))?;
    // The controller reaches the API server by the ClusterIP that portway serves.
    kubelet.runs(&["portway"], &["portway", CONTROLLER])?;
    for client in [&client, t.node(A), &t.outside()?] {
        client.reaches(&web.every_frontend(80).and(&vips.port(80)), &[&first])?;
    }
    let published = json!({ "apiVersion": "v1", "kind": "Service", "metadata": { "name": "www", "namespace": t.namespace } });
    eventually(|| t.api.get(&published)?.context("dns-name is not published"))?;

    // The hand-back leaves the rules alone for as long as nothing else would serve the node.
    admin.sh("helm upgrade portway deploy/chart -n kube-system --reuse-values --set replaceKubeProxy=nowhere,companions=false,controller.enabled=false")?;
    kubelet.starts(&["portway-hand-back"], &["portway-hand-back"])?;
    throughout(Duration::from_secs(2), || {
        client.still_reaches(&web.cluster_ip(80), &[&first])
    })?;
    admin.add_kube_proxy()?;
    kubelet.runs(&HANDED_BACK, &HANDED_BACK)?;
    web.endpoints(&[&second])?;
    client.reaches(&web.every_frontend(80), &[&second])?;
    holds_nothing_of_portway(t)?;

    admin.sh("helm uninstall portway -n kube-system")?;
    kubelet.runs(&["kube-proxy"], &["kube-proxy"])
}

fn the_static_pod_needs_no_api_server(t: &Case) -> Result<()> {
    let (mut kubelet, backend) = (Kubelet::new(t), t.outside()?.serve("outside", 8080)?);
    remove_workloads(t)?;
    t.cut_api();
    let manifest = fs::read_to_string(checkout("deploy/standalone/static-pod.yaml"))?;
    for pod in parse_yaml(&manifest)? {
        // The API server validates it as a kubelet would.
        t.api.purge(&t.api.apply(&pod)?)?;
        kubelet.add_static_pod(A, pod);
    }
    kubelet.runs(&["portway-static"], &[])?;

    let vips = t.vips();
    let service = t
        .service("web")
        .named_port("", Tcp, 80)
        .annotate("vip", vips);
    let service = service.annotate("backends", backend.addresses());
    let file = kubelet.root(A).join("etc/portway/services/web.json");
    fs::write(file, service.manifest.to_string())?;
    t.node(A)
        .reaches(&vips.port(80).tcp(), &[&backend])
        .map(drop)
}

/// What an earlier scenario left in the API server.
fn remove_workloads(t: &Case) -> Result<()> {
    let makers = ["DaemonSet", "Deployment", "ReplicaSet"].map(|kind| ("apps/v1", kind));
    for (api_version, kind) in makers.into_iter().chain([("v1", "Pod")]) {
        let objects = t.api.list(api_version, kind, "kube-system")?;
        objects.iter().try_for_each(|object| t.api.purge(object))?;
    }
    Ok(())
}

fn holds_nothing_of_portway(t: &Case) -> Result<()> {
    Node::ALL.into_iter().try_for_each(|node| {
        let found = t.node(node).run(&["portway", "cleanup", "--dry-run"])?;
        ensure!(found.starts_with("nothing"), "{}: {found}", node.name());
        Ok(())
    })
}

/// Someone at the top of a checkout, with a cluster that has controllers and no portway.
struct Administrator<'a> {
    t: &'a Case<'a>,
    kubeconfig: String,
    _controllers: Process,
}

impl<'a> Administrator<'a> {
    fn new(t: &'a Case<'a>) -> Result<Self> {
        let kubeconfig = t.kubeconfig_with(World::api_address(), ADMIN_TOKEN)?;
        remove_workloads(t)?;
        let controllers = [
            "kube-controller-manager",
            &format!("--kubeconfig={kubeconfig}"),
            "--controllers=daemonset,deployment,replicaset,garbagecollector",
            "--leader-elect=false",
            "--secure-port=0",
        ];
        let admin = Self {
            _controllers: t.spawn(&t.gateway, controllers[0], &controllers)?,
            t,
            kubeconfig,
        };
        // The lab has granted the proxies' rights, which here the installation must do.
        admin.sh("kubectl delete --ignore-not-found -f deploy")?;
        for node in Node::ALL {
            let labels = json!({ "kubernetes.io/os": "linux" });
            t.api
                .patch(&node.object(), json!({ "metadata": { "labels": labels } }))?;
        }
        t.route_to_pods(&t.gateway)?;
        t.apply(json!({
            "apiVersion": "discovery.k8s.io/v1", "kind": "EndpointSlice",
            "metadata": { "name": "kubernetes", "namespace": "default", "labels": { "kubernetes.io/service-name": "kubernetes" } },
            "addressType": "IPv4", "endpoints": [{ "addresses": [World::api_ips().v4] }],
            "ports": [{ "name": "https", "port": World::api_address().port() }],
        }))?;
        Ok(admin)
    }

    fn sh(&self, script: &str) -> Result<String> {
        let (top, kubeconfig) = (checkout("."), &self.kubeconfig);
        (self.t.gateway).sh(&format!(
            "cd '{}'; export KUBECONFIG={kubeconfig}\n{script}",
            top.display()
        ))
    }

    /// kubeadm's own DaemonSet and ConfigMap. A node in a namespace cannot size the conntrack table.
    fn add_kube_proxy(&self) -> Result<()> {
        let kubeadm = "kubeadm.k8s.io/v1beta4";
        let documents = [
            json!({
                "apiVersion": kubeadm, "kind": "InitConfiguration",
                "localAPIEndpoint": { "advertiseAddress": World::api_ips().v4 },
                "nodeRegistration": { "name": A.name(), "criSocket": "unix:///run/none.sock" },
            }),
            json!({
                "apiVersion": kubeadm, "kind": "ClusterConfiguration", "kubernetesVersion": "v1.34.0",
                "networking": { "serviceSubnet": SERVICE_CIDR.to_string() },
            }),
            json!({
                "apiVersion": "kubeproxy.config.k8s.io/v1alpha1", "kind": "KubeProxyConfiguration",
                "conntrack": { "maxPerCore": 0 }, "clusterCIDR": CLUSTER_CIDR.to_string(),
            }),
        ];
        let file = documents
            .map(|document| document.to_string())
            .join("\n---\n");
        let file = self.t.write("kubeadm.yaml", format!("---\n{file}"))?;
        self.sh(&format!(
            "kubeadm init phase addon kube-proxy --kubeconfig $KUBECONFIG --config {file}"
        ))
        .map(drop)
    }
}
