# portway beside kube-proxy: it serves annotated Services and ServiceImports only.
# It uses the ServiceAccount and RBAC of portway.yaml, without that file's DaemonSet:
#
#   kubectl apply -f portway.yaml -l 'app.kubernetes.io/name!=portway'
#   kubectl apply -f companion.yaml
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: portway-companion
  namespace: kube-system
  labels:
    app.kubernetes.io/name: portway-companion
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: portway-companion
  template:
    metadata:
      labels:
        app.kubernetes.io/name: portway-companion
    spec:
      serviceAccountName: portway
      priorityClassName: system-node-critical
      hostNetwork: true
      nodeSelector:
        kubernetes.io/os: linux
      tolerations:
        - operator: Exists
      containers:
        - name: portway
          image: portway:0.1.0
          args:
            - --companion
            - --hostname-override=$(NODE_NAME)
            # Set this to the cluster's pod ranges.
            - --cluster-cidr=10.244.0.0/16
          env:
            - name: NODE_NAME
              valueFrom:
                fieldRef:
                  fieldPath: spec.nodeName
          securityContext:
            # Writes sysctls, and makes the kernel load IPVS modules.
            privileged: true
          livenessProbe:
            httpGet:
              path: /livez
              port: 10266
          resources:
            requests:
              cpu: 50m
              memory: 64Mi
