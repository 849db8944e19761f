image:
  # Where you pushed the image. The default finds only one that is already on the nodes.
  repository: localhost/portway
  # Empty means the chart's appVersion.
  tag: ""
  pullPolicy: IfNotPresent
  pullSecrets: []

# Where portway takes kube-proxy's place:
#   labelled    on the nodes with the label portway.dev/replace-kube-proxy=true
#   everywhere  on all nodes, in a cluster without kube-proxy
#   nowhere
replaceKubeProxy: labelled

# Whether the other nodes run portway beside kube-proxy, for annotated Services and imports. If not,
# they run a pod that removes what an earlier portway left.
companions: true

# To replace kube-proxy, portway must reach the API server while no ClusterIP works. Give one of:
# - kube-proxy's ConfigMap in this namespace, with the keys config.conf and kubeconfig.conf as kubeadm
#   writes them. All of kube-proxy's settings then apply, unless a value or a flag here says otherwise.
kubeProxyConfigMap: ""
# - the API server's own address, such as https://192.0.2.1:6443.
apiServer: ""

# The pod ranges, one for each family. Needed unless kubeProxyConfigMap has them.
clusterCIDRs: []
# Where the vip annotation may point. An entry CIDR=namespace is for that namespace only.
vipCIDRs: []
# Where the backends annotation may point.
backendCIDRs: []
# This cluster's name in its cluster set.
clusterName: ""

proxy:
  # Further flags, for both roles.
  extraArgs: []
  # A privileged init container loads modules and sets sysctls. Without it, the nodes must have them.
  tuneNode: true
  priorityClassName: system-node-critical
  tolerations:
    - operator: Exists
  # There is no limit, since memory follows the size of the cluster.
  resources:
    requests:
      cpu: 50m
      memory: 64Mi
  maxUnavailable: 1
  podAnnotations: {}

# Publishes the dns-name annotation. The proxies work without it.
controller:
  enabled: true
  replicas: 2
  # Serve the clusterset.local zone, behind the Service portway-dns.
  clustersetDNS: false
  extraArgs: []
  priorityClassName: system-cluster-critical
  tolerations: []
  resources:
    requests:
      cpu: 10m
      memory: 32Mi
