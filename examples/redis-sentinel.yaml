# Redis with Sentinel in another cluster, made to look local. Every member is a NodePort of
# 172.18.2.70 and announces its own in-cluster name, such as
# redis-0.redis-headless.<namespace>.svc.cluster.local. Apply this file in the namespace that those
# names contain.
#
# The proxies need --vip-cidrs=30.96.0.0/16 and --backend-cidrs=172.18.0.0/16. The DNS names need
# the controller (deploy/controller.yaml), with the same --vip-cidrs. Any pod can then run:
#
#   redis-cli -h sentinel-headless -p 26379 SENTINEL get-master-addr-by-name main
apiVersion: v1
kind: Service
metadata:
  name: redis-0
  annotations:
    portway.dev/vip: 30.96.0.1
    portway.dev/backends: 172.18.2.70:30362
    portway.dev/dns-name: redis-0.redis-headless
spec:
  clusterIP: None
  ports:
    - name: redis
      port: 6379
---
apiVersion: v1
kind: Service
metadata:
  name: redis-1
  annotations:
    portway.dev/vip: 30.96.0.2
    portway.dev/backends: 172.18.2.70:30363
    portway.dev/dns-name: redis-1.redis-headless
spec:
  clusterIP: None
  ports:
    - name: redis
      port: 6379
---
apiVersion: v1
kind: Service
metadata:
  name: sentinel-0
  annotations:
    portway.dev/vip: 30.96.0.11
    portway.dev/backends: 172.18.2.70:30364
    portway.dev/dns-name: sentinel-0.sentinel-headless
spec:
  clusterIP: None
  ports:
    - name: sentinel
      port: 26379
---
apiVersion: v1
kind: Service
metadata:
  name: sentinel-1
  annotations:
    portway.dev/vip: 30.96.0.12
    portway.dev/backends: 172.18.2.70:30365
    portway.dev/dns-name: sentinel-1.sentinel-headless
spec:
  clusterIP: None
  ports:
    - name: sentinel
      port: 26379
---
apiVersion: v1
kind: Service
metadata:
  name: sentinel-2
  annotations:
    portway.dev/vip: 30.96.0.13
    portway.dev/backends: 172.18.2.70:30366
    portway.dev/dns-name: sentinel-2.sentinel-headless
spec:
  clusterIP: None
  ports:
    - name: sentinel
      port: 26379
