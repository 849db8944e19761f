# portway on the files in the node's /etc/portway/services, with no API server. Copy this to the
# kubelet's /etc/kubernetes/manifests. A node runs one portway, so use it where no DaemonSet does.
apiVersion: v1
kind: Pod
metadata:
  name: portway-static
  namespace: kube-system
  annotations:
    kubectl.kubernetes.io/default-container: portway
spec:
  hostNetwork: true
  dnsPolicy: Default
  automountServiceAccountToken: false
  priorityClassName: system-node-critical
  initContainers:
    - name: tune-node
      image: localhost/portway:0.1.0
      args: [--init-only, --companion, --manifests=/etc/portway/services]
      securityContext:
        privileged: true
        readOnlyRootFilesystem: true
      volumeMounts:
        - {name: modules, mountPath: /lib/modules, readOnly: true}
  containers:
    - name: portway
      image: localhost/portway:0.1.0
      # As a companion it leaves kube-proxy's rules and ports alone.
      args: [--companion, --manifests=/etc/portway/services, --oom-score-adj=-997]
      securityContext:
        readOnlyRootFilesystem: true
        allowPrivilegeEscalation: false
        capabilities:
          drop: [ALL]
          add: [NET_ADMIN, NET_RAW]
        seccompProfile:
          type: RuntimeDefault
      # Allows five minutes, since a restart does nothing for a process that a busy node is starving.
      livenessProbe:
        httpGet: {path: /livez, port: 10266}
        timeoutSeconds: 10
        failureThreshold: 30
      readinessProbe:
        httpGet: {path: /readyz, port: 10266}
        timeoutSeconds: 5
      resources:
        requests:
          cpu: 100m
          memory: 32Mi
      volumeMounts:
        - {name: services, mountPath: /etc/portway/services, readOnly: true}
        - {name: xtables-lock, mountPath: /run/xtables.lock}
  volumes:
    - name: modules
      hostPath: {path: /lib/modules}
    - name: services
      hostPath: {path: /etc/portway/services, type: DirectoryOrCreate}
    - name: xtables-lock
      hostPath: {path: /run/xtables.lock, type: FileOrCreate}
