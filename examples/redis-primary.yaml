# One address that leads to whichever of two Redis members is the primary, for clients that do not
# speak to Sentinel. While neither is, connections are refused.
#
# The proxies need --backend-cidrs=172.18.0.0/16.
apiVersion: v1
kind: Service
metadata:
  name: redis-primary
  annotations:
    portway.dev/backends: 172.18.2.70:30362, 172.18.2.70:30363
    # A replica's answer never holds the text, so its probe fails by timing out.
    portway.dev/probe: tcp send="INFO replication\r\n" expect="role:master" interval=1s timeout=1s fall=2
spec:
  ports:
    - name: redis
      port: 6379
