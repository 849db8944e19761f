# A Service that two member clusters export through Karmada, as a consuming cluster holds it.
#
# You write only the ServiceImport, on Karmada's control plane, and propagate it. Karmada makes the
# rest; it is here so that `portway plan -f examples/karmada.yaml` shows the result.
apiVersion: multicluster.x-k8s.io/v1alpha1
kind: ServiceImport
metadata:
  name: serve
  # Settings go here, because Karmada wipes those on the derived Service.
  annotations:
    # Karmada keeps an unreachable cluster's endpoints ready, so each node checks for itself.
    portway.dev/probe: tcp interval=1s
    # Whatever the slices call their ports. Without this, the names must match.
    portway.dev/target-port: member1=8080, member2=9090
spec:
  type: ClusterSetIP
  ports:
    - port: 80
      protocol: TCP
---
apiVersion: v1
kind: Service
metadata:
  name: derived-serve
spec:
  clusterIP: 10.96.0.80
  ports:
    - port: 80
      protocol: TCP
---
apiVersion: discovery.k8s.io/v1
kind: EndpointSlice
metadata:
  name: imported-member1-serve-x7k2p
  labels:
    kubernetes.io/service-name: derived-serve
    endpointslice.kubernetes.io/managed-by: endpointslice-controller.karmada.io
addressType: IPv4
ports:
  - name: http
    port: 8080
endpoints:
  - addresses: [10.101.0.2]
---
apiVersion: discovery.k8s.io/v1
kind: EndpointSlice
metadata:
  name: imported-member2-serve-x7k2p
  labels:
    kubernetes.io/service-name: derived-serve
    endpointslice.kubernetes.io/managed-by: endpointslice-controller.karmada.io
addressType: IPv4
ports:
  - name: web
    port: 9090
endpoints:
  - addresses: [10.102.0.2]
