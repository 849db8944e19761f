# Session affinity, with an endpoint that is terminating.
apiVersion: v1
kind: Service
metadata: { name: sticky }
spec:
  clusterIP: 10.96.0.30
  sessionAffinity: ClientIP
  sessionAffinityConfig: { clientIP: { timeoutSeconds: 600 } }
  ports: [{ port: 80 }]
---
apiVersion: discovery.k8s.io/v1
kind: EndpointSlice
metadata: { name: sticky, labels: { kubernetes.io/service-name: sticky } }
addressType: IPv4
ports: [{ port: 8080 }]
endpoints:
  - { addresses: [10.244.1.30], nodeName: here }
  - { addresses: [10.244.2.30], nodeName: there }
  - addresses: [10.244.2.31]
    nodeName: there
    conditions: { ready: false, serving: true, terminating: true }
