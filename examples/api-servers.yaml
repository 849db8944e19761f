# lvscare's job: 10.103.97.2:6443 on this node leads to the API servers that are ready.
#
#   portway --manifests /etc/portway/api-servers.yaml --kubeconfig ...
#
# A file is served before any API call, so the kubelet's kubeconfig and portway's own may name
# https://10.103.97.2:6443. Add that address to the API servers' certificates.
apiVersion: v1
kind: Service
metadata:
  name: api-servers
  annotations:
    portway.dev/vip: 10.103.97.2
    portway.dev/backends: 172.18.1.1, 172.18.1.2, 172.18.1.3
    portway.dev/probe: https path=/readyz interval=1s fall=2
    # If none passes, try them all: a server that is not ready may still be of use.
    portway.dev/min-healthy: "1"
spec:
  clusterIP: None
  ports:
    - name: https
      port: 6443
