//! client-go's `rest_client_*` metrics, which kube-proxy's dashboards chart.

use std::time::Instant;

use kube::{Client, client::Body};
use prometheus_client::metrics::{counter::Counter, family::Family, histogram::Histogram};

use super::Metrics;

type RequestLabels<const N: usize> = [(&'static str, String); N];

const BUCKETS: [f64; 12] = [
    0.005, 0.025, 0.1, 0.25, 0.5, 1.0, 2.0, 4.0, 8.0, 15.0, 30.0, 60.0,
];

impl Metrics {
    /// Wraps the client of the API server at `host`, so that its requests are counted. Call once.
    pub fn measure(&self, client: Client, host: String) -> Client {
        let counts = Family::<RequestLabels<3>, Counter>::default();
        let times =
            Family::<RequestLabels<2>, Histogram>::new_with_constructor(|| Histogram::new(BUCKETS));
        self.register(|registry| {
            registry.register(
                "rest_client_requests",
                "Requests to the API server",
                counts.clone(),
            );
            let help = "Time until the API server began its answer";
            registry.register("rest_client_request_duration_seconds", help, times.clone());
        });
        let namespace = client.default_namespace().to_owned();
        let service = tower::service_fn(move |request: http::Request<Body>| {
            let (client, counts, times) = (client.clone(), counts.clone(), times.clone());
            let (host, method) = (("host", host.clone()), request.method().to_string());
            async move {
                let start = Instant::now();
                let result = client.send(request).await;
                let code = result.as_ref().map_or("<error>".into(), |response| {
                    response.status().as_str().to_owned()
                });
                times
                    .get_or_create(&[host.clone(), ("verb", method.clone())])
                    .observe(start.elapsed().as_secs_f64());
                counts
                    .get_or_create(&[("code", code), host, ("method", method)])
                    .inc();
                result
            }
        });
        Client::new(service, namespace)
    }
}
