# portway in kube-proxy's place. For portway beside kube-proxy, see companion.yaml.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: portway
  namespace: kube-system
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: portway
rules:
  - apiGroups: [""]
    resources: [services, nodes]
    verbs: [list, watch]
  - apiGroups: [discovery.k8s.io]
    resources: [endpointslices]
    verbs: [list, watch]
  - apiGroups: [networking.k8s.io]
    resources: [servicecidrs]
    verbs: [list, watch]
  - apiGroups: [multicluster.x-k8s.io]
    resources: [serviceimports]
    verbs: [list, watch]
  # Lets each node wait for this one CRD instead of polling for it.
  - apiGroups: [apiextensions.k8s.io]
    resources: [customresourcedefinitions]
    resourceNames: [serviceimports.multicluster.x-k8s.io]
    verbs: [list, watch]
  - apiGroups: [""]
    resources: [events]
    verbs: [create]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: portway
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: portway
subjects:
  - kind: ServiceAccount
    name: portway
    namespace: kube-system
---
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: portway
  namespace: kube-system
  labels:
    app.kubernetes.io/name: portway
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: portway
  template:
    metadata:
      labels:
        app.kubernetes.io/name: portway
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
            - --hostname-override=$(NODE_NAME)
            # Set this to the cluster's pod ranges.
            - --cluster-cidr=10.244.0.0/16
            # Set this to the API server's own address. The `kubernetes` ClusterIP will not do,
            # because nothing serves it until portway has read the API.
            - --master=https://api-server.invalid:6443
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
              port: 10256
          resources:
            requests:
              cpu: 50m
              memory: 64Mi
