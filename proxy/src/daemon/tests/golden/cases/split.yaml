# A canary that gets a quarter of the traffic, whatever the number of its pods.
apiVersion: v1
kind: Service
metadata:
  name: web
  annotations: { portway.dev/split: "stable=75, canary=25" }
spec:
  clusterIP: 10.96.0.40
  ports: [{ port: 80 }]
---
apiVersion: v1
kind: Service
metadata:
  name: stable
  annotations: { portway.dev/backends: "10.244.2.41:8080" }
spec:
  clusterIP: 10.96.0.41
  ports: [{ port: 80 }]
---
apiVersion: v1
kind: Service
metadata:
  name: canary
  annotations: { portway.dev/backends: "10.244.2.42:8080, 10.244.2.43:8080" }
spec:
  clusterIP: 10.96.0.42
  ports: [{ port: 80 }]
