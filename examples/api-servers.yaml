# A load balancer for the API servers on each node, as lvscare provides: connections to
# 10.103.97.2:6443 go to the API servers that are ready. Run it from this file:
#
#   portway --manifests /etc/portway/api-servers.yaml --kubeconfig ...
#
# portway serves a file before it makes any API call, so both the kubelet's kubeconfig and portway's
# own may name https://10.103.97.2:6443. Add that address to the API servers' certificates.
apiVersion: v1
kind: Service
metadata:
  name: api-servers
  annotations:
    portway.dev/vip: 10.103.97.2
    portway.dev/backends: 172.18.1.1, 172.18.1.2, 172.18.1.3
    portway.dev/probe: https path=/readyz interval=1s fall=2
    # If no server passes the probe, use them all, since one that is not ready may still be of use.
    portway.dev/min-healthy: "1"
spec:
  clusterIP: None
  ports:
    - name: https
      port: 6443
