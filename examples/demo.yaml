# Two servers outside the cluster, on different ports of one host, behind 30.96.0.1:6379.
apiVersion: v1
kind: Service
metadata:
  name: redis
  annotations:
    portway.dev/vip: 30.96.0.1
    portway.dev/backends: 172.18.2.70:30362, 172.18.2.70:30363
spec:
  clusterIP: None
  ports:
    - name: redis
      port: 6379
