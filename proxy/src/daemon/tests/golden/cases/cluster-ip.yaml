# A dual-stack Service with a TCP and a UDP port, and one that has no endpoints.
# The node under test is called "here".
apiVersion: v1
kind: Service
metadata: { name: dns }
spec:
  clusterIPs: [10.96.0.10, "fd00:96::10"]
  ports:
    - { name: tcp, port: 53 }
    - { name: udp, port: 53, protocol: UDP }
---
apiVersion: discovery.k8s.io/v1
kind: EndpointSlice
metadata: { name: dns-v4, labels: { kubernetes.io/service-name: dns } }
addressType: IPv4
ports: [{ name: tcp, port: 5353 }, { name: udp, port: 5353, protocol: UDP }]
endpoints:
  - { addresses: [10.244.1.2], nodeName: here }
  - { addresses: [10.244.2.2], nodeName: there }
  - { addresses: [10.244.2.3], nodeName: there }
  - { addresses: [10.244.2.4], nodeName: there, conditions: { ready: false } }
---
apiVersion: discovery.k8s.io/v1
kind: EndpointSlice
metadata: { name: dns-v6, labels: { kubernetes.io/service-name: dns } }
addressType: IPv6
ports: [{ name: tcp, port: 5353 }, { name: udp, port: 5353, protocol: UDP }]
endpoints:
  - { addresses: ["fd00:244:2::2"], nodeName: there }
---
apiVersion: v1
kind: Service
metadata: { name: empty }
spec:
  clusterIP: 10.96.0.11
  ports: [{ port: 80 }]
