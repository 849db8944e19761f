# portway controller: publishes portway.dev/dns-name, and can serve clusterset.local.
# The proxies work without it.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: portway-controller
  namespace: kube-system
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: portway-controller
rules:
  - apiGroups: [""]
    resources: [services]
    verbs: [get, list, watch, create, delete]
  - apiGroups: [discovery.k8s.io]
    resources: [endpointslices]
    verbs: [get, list, watch, create, update, delete]
  # A VIP that is a node's or a pod's address is not published.
  - apiGroups: [""]
    resources: [nodes]
    verbs: [list, watch]
  - apiGroups: [multicluster.x-k8s.io]
    resources: [serviceimports]
    verbs: [list, watch]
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
  name: portway-controller
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: portway-controller
subjects:
  - kind: ServiceAccount
    name: portway-controller
    namespace: kube-system
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: portway-controller
  namespace: kube-system
rules:
  # RBAC cannot limit `create` by name.
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    verbs: [create]
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    resourceNames: [portway-controller]
    verbs: [get, update]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: portway-controller
  namespace: kube-system
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: portway-controller
subjects:
  - kind: ServiceAccount
    name: portway-controller
    namespace: kube-system
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: portway-controller
  namespace: kube-system
  labels:
    app.kubernetes.io/name: portway-controller
spec:
  replicas: 2
  selector:
    matchLabels:
      app.kubernetes.io/name: portway-controller
  template:
    metadata:
      labels:
        app.kubernetes.io/name: portway-controller
    spec:
      serviceAccountName: portway-controller
      priorityClassName: system-cluster-critical
      nodeSelector:
        kubernetes.io/os: linux
      topologySpreadConstraints:
        - topologyKey: kubernetes.io/hostname
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels:
              app.kubernetes.io/name: portway-controller
      containers:
        - name: controller
          image: portway:0.1.0
          args:
            - controller
            # Give --cluster-cidr, --vip-cidrs and --cluster-name the values that the proxies have.
            - --cluster-cidr=10.244.0.0/16
            # - --vip-cidrs=30.96.0.0/16
            # Leave this off where Submariner serves the zone.
            # - --clusterset-dns-address=0.0.0.0:5353
          securityContext:
            runAsNonRoot: true
            runAsUser: 65532
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities:
              drop: [ALL]
            seccompProfile:
              type: RuntimeDefault
          livenessProbe:
            httpGet:
              path: /livez
              port: 10268
          readinessProbe:
            httpGet:
              path: /readyz
              port: 10268
          resources:
            requests:
              cpu: 10m
              memory: 32Mi
---
# Where CoreDNS forwards clusterset.local, once --clusterset-dns-address is set.
apiVersion: v1
kind: Service
metadata:
  name: portway-dns
  namespace: kube-system
spec:
  selector:
    app.kubernetes.io/name: portway-controller
  ports:
    - {name: dns, protocol: UDP, port: 53, targetPort: 5353}
    - {name: dns-tcp, protocol: TCP, port: 53, targetPort: 5353}
