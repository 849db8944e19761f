apiVersion: v2
name: portway
description: A Kubernetes service proxy on IPVS and nftables
type: application
version: 0.1.0
appVersion: 0.1.0
# discovery.k8s.io/v1
kubeVersion: ">=1.21.0-0"
