# shellcheck shell=bash
# Gets the programs that the lab runs. Nothing is installed: Debian packages are unpacked into a
# cache, so no service starts and no package conflicts with what the machine already has.

KUBERNETES_VERSION=1.34.3
COREDNS_VERSION=1.8.4
HELM_VERSION=4.2.0
CARGO_DENY_VERSION=0.19.0

cache=${PORTWAY_CACHE:-${XDG_CACHE_HOME:-$HOME/.cache}/portway-lab}
unpacked=$cache/root
target=$(realpath -m "${CARGO_TARGET_DIR:-target}")
multiarch=$(uname -m)-linux-gnu
mkdir -p "$unpacked" "$cache/stamps"
PATH=$PATH:/usr/sbin:/sbin:$unpacked/usr/sbin:$unpacked/usr/bin:$unpacked/sbin:$unpacked/bin
export LD_LIBRARY_PATH=${LD_LIBRARY_PATH:+$LD_LIBRARY_PATH:}$unpacked/usr/lib/$multiarch:$unpacked/lib/$multiarch

say() { echo "==> $*" >&2; }
die() { echo "error: $*" >&2; exit 1; }
have() { command -v "$1" >/dev/null; }

as_root() {
    if ((EUID == 0)); then
        "$@"
    else
        have sudo || die "'$1' needs root, and there is no sudo"
        sudo "$@"
    fi
}

# Runs a command while no other checkout changes the cache.
locked() { (flock 9; "$@") 9>"$cache/lock"; }

refresh_package_lists() {
    [[ -n $(find "$cache/stamps" -name apt-update -mmin -720) ]] && return
    say "Updating the package lists"
    as_root apt-get update -qq
    touch "$cache/stamps/apt-update"
}

# unpack_into DIRECTORY PACKAGE...
unpack_into() {
    local into=$1 downloads deb
    shift
    say "Unpacking $*"
    downloads=$(mktemp -d)
    chmod 777 "$downloads" # apt downloads as its own user
    (cd "$downloads" && apt-get download -qq "$@")
    for deb in "$downloads"/*.deb; do dpkg-deb -x "$deb" "$into"; done
    rm -r "$downloads"
}

unpack_with_dependencies() {
    local plan package missing=()
    refresh_package_lists
    plan=$(apt-get install --simulate --no-install-recommends "$@")
    while read -r package; do
        [[ -e $cache/stamps/$package ]] || missing+=("$package")
    done < <(awk '$1 == "Inst" { print $2 }' <<<"$plan")
    ((${#missing[@]})) || return 0
    unpack_into "$unpacked" "${missing[@]}"
    # Links to programs, such as modprobe's to kmod, must stay inside the cache.
    find "$unpacked" -path '*bin/*' -lname '/*' ! -lname "$unpacked/*" -printf '%l %p\n' |
        while read -r to from; do ln -sfn "$unpacked$to" "$from"; done
    (cd "$cache/stamps" && touch "${missing[@]}")
}

# need PROGRAM:PACKAGE...
need() {
    local pair packages=()
    for pair; do have "${pair%:*}" || packages+=("${pair#*:}"); done
    ((${#packages[@]})) || return 0
    have apt-get || die "install what Debian calls ${packages[*]}; only Debian and Ubuntu are set up automatically"
    locked unpack_with_dependencies "${packages[@]}"
}

# For what cannot run unpacked. install_missing PROGRAM:PACKAGE...
install_missing() {
    local pair
    for pair; do
        have "${pair%:*}" && continue
        have apt-get || die "install ${pair%:*}"
        locked refresh_package_lists
        say "Installing ${pair#*:}"
        as_root apt-get install -qq --yes "${pair#*:}"
    done
}

need_rust() {
    have cargo || PATH=$PATH:$HOME/.cargo/bin
    have cargo || die "cargo is missing: install Rust 1.95 or later from https://rustup.rs"
    install_missing cc:build-essential
}

project_version() { sed -n 's/^version = "\(.*\)"$/\1/p' Cargo.toml; }

# Builds portway for release, and prints its path.
release_binary() {
    need_rust >&2
    say "Building portway for release"
    cargo build --release --locked --package portway && echo "$target/release/portway"
}

# Called as iptables, ip6tables and so on, through links that only installing would make.
need_iptables() {
    local name
    have iptables && return
    need xtables-nft-multi:iptables
    for name in ip{,6}tables{,-save,-restore}; do ln -sf xtables-nft-multi "$unpacked/usr/sbin/$name"; done
    export XTABLES_LIBDIR=$unpacked/usr/lib/$multiarch/xtables
}
[[ ! -d $unpacked/usr/lib/$multiarch/xtables ]] || export XTABLES_LIBDIR=$unpacked/usr/lib/$multiarch/xtables

# download URL FILE, checked against URL.sha256
download() {
    local sum
    say "Downloading $1"
    curl --fail --location --progress-bar --output "$2" "$1"
    sum=$(curl --fail --location --silent --show-error "$1.sha256")
    sha256sum --check --quiet <<<"${sum%% *}  $2"
}

find_conda() { command -v micromamba || command -v mamba || command -v conda; }

fetch_from_conda() {
    local into=$1 conda
    [[ -e $into/complete ]] && return
    conda=$(find_conda) || die "install $3, or micromamba to have it fetched"
    say "Fetching $2 from conda-forge"
    rm -rf "$into"
    "$conda" create --quiet --yes --prefix "$into" --override-channels --channel conda-forge "$2" >&2
    touch "$into/complete"
}

# For what Debian does not have. need_from_conda PROGRAM PACKAGE VERSION
need_from_conda() {
    have "$1" && return
    locked fetch_from_conda "$cache/$2-$3" "$2=$3" "$1"
    PATH=$PATH:$cache/$2-$3/bin
}

need_helm() { need_from_conda helm kubernetes-helm "$HELM_VERSION"; }
need_cargo_deny() { need_from_conda cargo-deny cargo-deny "$CARGO_DENY_VERSION"; }

fetch_control_plane() {
    local into=$1 conda arch program
    [[ -e $into/complete ]] && return
    rm -rf "$into"
    if conda=$(find_conda); then
        say "Fetching Kubernetes $KUBERNETES_VERSION and CoreDNS from conda-forge"
        "$conda" create --quiet --yes --prefix "$into" --override-channels --channel conda-forge \
            "kubernetes-server=$KUBERNETES_VERSION" "kubernetes-client=$KUBERNETES_VERSION" "coredns=$COREDNS_VERSION"
    else
        arch=$(uname -m | sed 's/x86_64/amd64/; s/aarch64/arm64/')
        mkdir -p "$into/bin"
        for program in "${control_plane[@]}"; do
            [[ $program == coredns ]] ||
                download "https://dl.k8s.io/release/v$KUBERNETES_VERSION/bin/linux/$arch/$program" "$into/bin/$program"
        done
        download "https://github.com/coredns/coredns/releases/download/v$COREDNS_VERSION/coredns_${COREDNS_VERSION}_linux_$arch.tgz" "$into/coredns.tgz"
        tar -xzf "$into/coredns.tgz" -C "$into/bin"
        chmod +x "$into"/bin/*
    fi
    touch "$into/complete"
}

control_plane=(kube-apiserver kube-controller-manager kube-proxy kubeadm kubectl coredns)

need_control_plane() {
    local program into=$cache/kubernetes-$KUBERNETES_VERSION
    PATH=$PATH${KUBEBUILDER_ASSETS:+:$KUBEBUILDER_ASSETS}
    need etcd:etcd-server
    for program in "${control_plane[@]}"; do
        have "$program" && continue
        install_missing curl:curl
        locked fetch_control_plane "$into"
        PATH=$PATH:$into/bin
    done
}
