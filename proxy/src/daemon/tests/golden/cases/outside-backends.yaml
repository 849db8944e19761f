# Backends outside the cluster, each with its own port and weight, on a VIP and with a cap.
apiVersion: v1
kind: Service
metadata:
  name: database
  annotations:
    portway.dev/vip: 30.96.0.1
    portway.dev/backends: 172.18.2.70:30362 weight=3, 172.18.2.70:30363, 172.18.2.71:5432 backup
    portway.dev/max-connections: "100"
spec:
  ports: [{ port: 5432 }]
