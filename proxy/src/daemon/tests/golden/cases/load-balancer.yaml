# A load balancer with source ranges and policy Local, and an external IP with no local endpoint.
apiVersion: v1
kind: Service
metadata: { name: shop }
spec:
  type: LoadBalancer
  clusterIP: 10.96.0.20
  externalTrafficPolicy: Local
  healthCheckNodePort: 31000
  loadBalancerSourceRanges: [198.51.100.0/24]
  ports: [{ port: 443, nodePort: 30443 }]
status:
  loadBalancer:
    ingress: [{ ip: 203.0.113.1 }]
---
apiVersion: discovery.k8s.io/v1
kind: EndpointSlice
metadata: { name: shop, labels: { kubernetes.io/service-name: shop } }
addressType: IPv4
ports: [{ port: 8443 }]
endpoints:
  - { addresses: [10.244.1.20], nodeName: here }
  - { addresses: [10.244.2.20], nodeName: there }
---
apiVersion: v1
kind: Service
metadata: { name: elsewhere }
spec:
  clusterIP: 10.96.0.21
  externalIPs: [203.0.113.2]
  externalTrafficPolicy: Local
  internalTrafficPolicy: Local
  ports: [{ port: 80 }]
---
apiVersion: discovery.k8s.io/v1
kind: EndpointSlice
metadata: { name: elsewhere, labels: { kubernetes.io/service-name: elsewhere } }
addressType: IPv4
ports: [{ port: 8080 }]
endpoints:
  - { addresses: [10.244.2.21], nodeName: there }
