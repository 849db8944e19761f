# A Service that two clusters export through the Multi-Cluster Services API. These are the objects
# in a cluster that imports it. Pods connect to 243.1.0.1:80. The cluster east gets three quarters of
# the new connections while it answers, and west gets all of them when it does not.
#
# A multi-cluster controller makes these objects. Add the annotations to the import, or to the
# ServiceExport's `spec.exportedAnnotations` if your controller supports that.
apiVersion: multicluster.x-k8s.io/v1beta1
kind: ServiceImport
metadata:
  name: shop
  annotations:
    portway.dev/cluster-weights: east=3, west=1
    portway.dev/probe: tcp interval=1s
spec:
  type: ClusterSetIP
  ips: [243.1.0.1]
  ports:
    - name: http
      port: 80
      protocol: TCP
---
apiVersion: discovery.k8s.io/v1
kind: EndpointSlice
metadata:
  name: shop-east
  labels:
    multicluster.kubernetes.io/service-name: shop
    multicluster.kubernetes.io/source-cluster: east
    endpointslice.kubernetes.io/managed-by: mcs.example
addressType: IPv4
ports:
  - name: http
    port: 8080
endpoints:
  - addresses: [10.103.0.2]
  - addresses: [10.103.0.3]
---
apiVersion: discovery.k8s.io/v1
kind: EndpointSlice
metadata:
  name: shop-west
  labels:
    multicluster.kubernetes.io/service-name: shop
    multicluster.kubernetes.io/source-cluster: west
    endpointslice.kubernetes.io/managed-by: mcs.example
addressType: IPv4
ports:
  - name: http
    port: 9090
endpoints:
  - addresses: [10.104.0.2]
