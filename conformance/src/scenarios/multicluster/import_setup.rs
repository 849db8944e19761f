//! ServiceImports under each way that a cluster and a proxy may be set up.

use std::io::{BufRead, BufReader, Write};
use std::net::{SocketAddr, TcpListener};

use crate::scenarios::prelude::*;
use crate::world::Producer::{Karmada, Mcs};
use crate::world::import_crd;

pub fn scenarios() -> Vec<Scenario> {
    let all = [
        scenario(the_crd_may_come_and_go_at_either_version),
        scenario(rbac_may_forbid_imports_and_relent),
        scenario(a_companion_serves_imports_beside_kube_proxy),
        scenario(a_flag_masquerades_imports_unless_annotated),
        scenario(a_server_without_slices_is_explained),
    ];
    all.map(|scenario| scenario.portway_only().own_world())
        .into()
}

fn the_crd_may_come_and_go_at_either_version(t: &Case) -> Result<()> {
    let crd = import_crd(&[]);
    t.api.purge(&crd)?;
    let proxy = t.proxy(A).env("PORTWAY_TEST_API_POLL", "500ms").start()?;
    let (one, client, b) = (t.member("one")?, t.pod(A)?, t.backend(B, "b")?);
    let a = one.backend("a", 8080)?;
    let plain = t.service("plain").port(80).backed_by(&[&b])?;
    proxy.is_ready()?;
    client.reaches(&plain.cluster_ip(80), &[&b])?;

    let load = client.load(&plain.cluster_ip(80).tcp())?;
    for version in ["v1alpha1", "v1beta1"] {
        t.api.apply(&import_crd(&[version]))?;
        let web = t.import(t.service("web").port(80), &t.clusterset_ips().both(), &[])?;
        t.export(Mcs, &web.object, "one", &[&a])?;
        client.reaches(&web.frontend(80), &[&a])?;
        proxy.logs(&["watching serviceimports", version])?;
        t.api.purge(&crd)?;
        client.is_not_served(&web.frontend(80))?;
    }
    load.lost_nothing().map(drop)
}

/// kube-proxy's own ClusterRole has nothing on imports.
fn rbac_may_forbid_imports_and_relent(t: &Case) -> Result<()> {
    let (one, client, b) = (t.member("one")?, t.pod(A)?, t.backend(B, "b")?);
    let a = one.backend("a", 8080)?;
    let plain = t.service("plain").port(80).backed_by(&[&b])?;
    let web = t.import(t.service("web").port(80), &t.clusterset_ips().both(), &[])?;
    t.export(Mcs, &web.object, "one", &[&a])?;
    let kubeconfig = format!("--kubeconfig={}", t.kubeconfig("kube-proxy")?);
    let proxy = t
        .proxy(A)
        .flags(&[&kubeconfig])
        .env("PORTWAY_TEST_API_POLL", "500ms")
        .start()?;
    proxy.is_ready()?;
    proxy.logs(&["forbids", "serviceimports", "deploy/portway.yaml"])?;
    client.reaches(&plain.cluster_ip(80), &[&b])?;
    client.is_not_served(&web.frontend(80))?;

    t.apply(json!({
        "apiVersion": "rbac.authorization.k8s.io/v1", "kind": "ClusterRoleBinding",
        "metadata": { "name": "imports-for-kube-proxy" },
        "roleRef": { "apiGroup": "rbac.authorization.k8s.io", "kind": "ClusterRole", "name": "portway" },
        "subjects": [{ "kind": "ServiceAccount", "name": "kube-proxy", "namespace": "kube-system" }],
    }))?;
    client.reaches(&web.frontend(80), &[&a])?;
    Ok(())
}

fn a_companion_serves_imports_beside_kube_proxy(t: &Case) -> Result<()> {
    t.proxy(A)
        .kind(Kind::KubeProxyNftables)
        .start()?
        .has_synced()?;
    t.proxy(A)
        .flags(&["--companion"])
        .env("PORTWAY_TEST_API_POLL", "500ms")
        .start()?;
    let (one, client) = (t.member("one")?, t.pod(A)?);
    let listed = one.backend("listed", 8080)?;
    let other = listed.host.serve("other", 9090)?;
    let web = t.import(t.service("web").port(80), &t.clusterset_ips().both(), &[])?;
    t.export(Mcs, &web.object, "one", &[&listed])?;
    client.reaches(&web.frontend(80), &[&listed])?;

    // kube-proxy has the derived Service until its import is annotated.
    let app = t.import(t.service("app").named_port("http", Tcp, 80), &[], &[])?;
    let frontend = app.derive("derived-app")?.cluster_ip(80);
    t.export(Karmada, &app.object, "one", &[&listed])?;
    client.reaches(&frontend, &[&listed])?;
    app.annotate("target-port", "9090")?;
    client.reaches(&frontend, &[&other])?;
    app.annotate("target-port", Value::Null)?;
    client.reaches(&frontend, &[&listed])?;
    Ok(())
}

fn a_flag_masquerades_imports_unless_annotated(t: &Case) -> Result<()> {
    t.proxy(A)
        .flags(&["--masquerade-imports"])
        .env("PORTWAY_TEST_API_POLL", "500ms")
        .start()?;
    let (one, client) = (t.member("one")?, t.pod(A)?);
    let a = one.backend("a", 8080)?;
    let web = t.import(t.service("web").port(80), &t.clusterset_ips().both(), &[])?;
    t.export(Mcs, &web.object, "one", &[&a])?;
    client
        .reaches(&web.frontend(80), &[&a])?
        .masqueraded_by(A)?;
    web.annotate("masquerade", "false")?;
    eventually(|| client.reaches(&web.frontend(80), &[&a])?.seen_from(&client))
}

/// The lab has no Kubernetes before 1.21, so a stand-in answers as one does for what it lacks.
fn a_server_without_slices_is_explained(t: &Case) -> Result<()> {
    let address = SocketAddr::new(t.gateway.ips.v4, t.free_port());
    let listener = t.gateway.enter(|| TcpListener::bind(address))?;
    listener.set_nonblocking(true)?;
    let master = format!("--master=http://{address}");
    let proxy = t.proxy(A).flags(&[&master]).start()?;
    eventually(|| {
        while let Ok((mut stream, _)) = listener.accept() {
            stream.set_read_timeout(Some(Duration::from_secs(5)))?;
            let request = BufReader::new(&stream).lines().map_while(Result::ok);
            request.take_while(|line| !line.is_empty()).for_each(drop);
            stream.write_all(
                b"HTTP/1.1 404 Not Found\r\nConnection: close\r\n\r\n404 page not found\n",
            )?;
        }
        let log = proxy.log();
        ensure!(
            log.contains("does not serve discovery.k8s.io/v1") && log.contains("1.21"),
            "no such message"
        );
        Ok(())
    })
}
