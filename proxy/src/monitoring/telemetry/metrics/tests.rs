use super::*;

#[test]
fn series_are_spelt_as_kube_proxy_spells_them() {
    let metrics = Metrics::new();
    metrics.service_changed();
    metrics.synced(SyncKind::Partial, Duration::from_millis(3));
    metrics.endpoints_changed();
    metrics.programmed(UNIX_EPOCH);
    metrics.programmed(SystemTime::now());
    metrics.set_no_local_endpoints(TrafficOrigin::External, Family::V6, 4);

    let text = metrics.encode().unwrap();
    for line in [
        r#"kubeproxy_sync_proxy_rules_service_changes_total 1"#,
        r#"kubeproxy_sync_proxy_rules_service_changes_pending 0"#,
        r#"kubeproxy_sync_proxy_rules_endpoint_changes_pending 1"#,
        r#"kubeproxy_sync_partial_proxy_rules_duration_seconds_count{ip_family="IPv4"} 1"#,
        r#"kubeproxy_sync_full_proxy_rules_duration_seconds_count{ip_family="IPv4"} 0"#,
        r#"kubeproxy_network_programming_duration_seconds_count{ip_family="IPv4"} 1"#,
        r#"kubeproxy_network_programming_duration_seconds_bucket{ip_family="IPv4",le="300"} 1"#,
        r#"kubeproxy_sync_proxy_rules_no_local_endpoints_total{ip_family="IPv6",traffic_policy="external"} 4"#,
        r#"# TYPE process_cpu_seconds_total counter"#,
        r#"# TYPE process_resident_memory_bytes gauge"#,
    ] {
        assert!(
            text.lines().any(|found| found == line),
            "no {line} in\n{text}"
        );
    }
}
