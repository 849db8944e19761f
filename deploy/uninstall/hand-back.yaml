# Gives every node back to kube-proxy.
# Rendered from deploy/chart by hack/manifests; docs/install.md says how to use it.
# portway's rules outlive its pod, and would keep kube-proxy's from taking effect. This removes them
# once kube-proxy serves the node, and is ready when it has.
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: portway-hand-back
  namespace: kube-system
  labels:
    app.kubernetes.io/name: portway-hand-back
    app.kubernetes.io/part-of: portway
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: portway-hand-back
  template:
    metadata:
      labels:
        app.kubernetes.io/name: portway-hand-back
        app.kubernetes.io/part-of: portway
      annotations:
        kubectl.kubernetes.io/default-container: cleanup
    spec:
      automountServiceAccountToken: false
      hostNetwork: true
      terminationGracePeriodSeconds: 1
      nodeSelector:
        kubernetes.io/os: linux
      priorityClassName: system-node-critical
      tolerations:
        - operator: Exists
      initContainers:
        - name: cleanup
          image: localhost/portway:0.1.0
          imagePullPolicy: IfNotPresent
          args:
            - cleanup
            - --after-kube-proxy
          securityContext:
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities:
              drop: [ALL]
              add: [NET_ADMIN, NET_RAW]
            seccompProfile:
              type: RuntimeDefault
          volumeMounts:
            - {name: xtables-lock, mountPath: /run/xtables.lock}
      containers:
        # A DaemonSet would start a container that ends again.
        - name: done
          image: localhost/portway:0.1.0
          imagePullPolicy: IfNotPresent
          command: [sleep, infinity]
          securityContext:
            runAsNonRoot: true
            runAsUser: 65532
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities:
              drop: [ALL]
            seccompProfile:
              type: RuntimeDefault
          resources:
            requests:
              cpu: 1m
              memory: 4Mi
      volumes:
        - name: xtables-lock
          hostPath: {path: /run/xtables.lock, type: FileOrCreate}
