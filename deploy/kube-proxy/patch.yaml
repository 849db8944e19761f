# Keeps kube-proxy off the nodes where portway replaces it:
#
#   kubectl -n kube-system patch daemonset kube-proxy --patch-file deploy/kube-proxy/patch.yaml
#
# This replaces any required node affinity that the DaemonSet has. If it has one, add the expression
# to each of its terms instead.
spec:
  template:
    spec:
      affinity:
        nodeAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            nodeSelectorTerms:
              - matchExpressions:
                  - {key: portway.dev/replace-kube-proxy, operator: NotIn, values: ["true"]}
