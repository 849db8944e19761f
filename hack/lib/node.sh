# shellcheck shell=bash
# Gets the programs of a real node. They run only in a guest, so Debian's stay off the PATH.
# shellcheck disable=SC2154 # cache comes from tools.sh

node_packages=$cache/node-packages

unpack_node_packages() {
    [[ -e $node_packages/complete ]] && return
    refresh_package_lists
    unpack_into "$node_packages" containerd runc containernetworking-plugins apparmor
    touch "$node_packages/complete"
}

need_node() {
    have apt-get || die "the node's container runtime comes from Debian's packages"
    need mke2fs:e2fsprogs dash:dash dig:bind9-dnsutils
    need_iptables
    need_control_plane
    need_from_conda kubelet kubernetes-server "$KUBERNETES_VERSION"
    need_from_conda kube-scheduler kubernetes-server "$KUBERNETES_VERSION"
    locked unpack_node_packages
}
