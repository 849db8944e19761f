# A ServiceImport with endpoints in two clusters, on different ports and with different shares.
apiVersion: multicluster.x-k8s.io/v1alpha1
kind: ServiceImport
metadata:
  name: orders
  annotations: { portway.dev/cluster-weights: "east=3, west=1" }
spec:
  type: ClusterSetIP
  ips: [243.0.0.1]
  ports: [{ port: 80 }]
---
apiVersion: discovery.k8s.io/v1
kind: EndpointSlice
metadata:
  name: orders-east
  labels:
    multicluster.kubernetes.io/service-name: orders
    multicluster.kubernetes.io/source-cluster: east
addressType: IPv4
ports: [{ port: 8080 }]
endpoints: [{ addresses: [10.1.0.5] }]
---
apiVersion: discovery.k8s.io/v1
kind: EndpointSlice
metadata:
  name: orders-west
  labels:
    multicluster.kubernetes.io/service-name: orders
    multicluster.kubernetes.io/source-cluster: west
addressType: IPv4
ports: [{ port: 9090 }]
endpoints: [{ addresses: [10.2.0.5] }]
