# One address whose new connections go to whichever of two Redis members is the primary, for clients
# that do not speak to Sentinel. Open connections stay where they are after a failover. While neither
# member is the primary, connections are refused.
#
# The proxies need --backend-cidrs=172.18.0.0/16.
apiVersion: v1
kind: Service
metadata:
  name: redis-primary
  annotations:
    portway.dev/backends: 172.18.2.70:30362, 172.18.2.70:30363
    # A replica's answer never contains role:master, so its probe fails by timing out.
    portway.dev/probe: tcp send="INFO replication\r\n" expect="role:master" interval=1s timeout=1s fall=2
spec:
  ports:
    - name: redis
      port: 6379
