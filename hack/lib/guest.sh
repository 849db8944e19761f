# shellcheck shell=bash
# Prepares a kernel with IPVS, and the emulator that boots it, for machines whose own has none.
# shellcheck disable=SC2154 # cache, unpacked and multiarch come from tools.sh

build_guest() {
    local version=$1 into=$2 package release module n=10
    [[ -e $into/initrd ]] && return
    refresh_package_lists
    package=$(apt-cache pkgnames "linux-image-$version." | grep -- '-cloud-amd64-unsigned$' | sort -V | tail -1) ||
        die "apt offers no Debian cloud kernel $version; load this machine's ip_vs module and pass --kernel host"
    rm -rf "$into"
    mkdir -p "$into"/initramfs/{bin,modules,host}
    unpack_into "$into" "$package" busybox-static
    [[ -e $into/lib ]] || ln -s usr/lib "$into/lib"
    release=$(ls "$into/lib/modules")
    mv "$into/boot/vmlinuz-$release" "$into/vmlinuz"
    # Decompressing is slow under emulation.
    find "$into/lib/modules/" -name '*.ko.xz' -exec xz --decompress {} +
    depmod --basedir "$into" "$release"

    for module in $(modprobe --dirname "$into" --set-version "$release" --show-depends --all virtio_pci virtiofs |
        awk '$1 == "insmod" && !seen[$2]++ { print $2 }'); do
        cp "$module" "$into/initramfs/modules/$((n++)).ko"
    done
    find "$into"/{,usr/}bin/busybox -exec cp {} "$into/initramfs/bin/" \; 2>/dev/null || true
    cp hack/lib/guest-init "$into/initramfs/init"
    (cd "$into/initramfs" && find . | bin/busybox cpio -o -H newc) >"$into/initrd.new"
    mv "$into/initrd.new" "$into/initrd"
}

# need_guest VERSION: sets $guest to the directory that holds the kernel.
need_guest() {
    [[ $(uname -m) == x86_64 ]] || die "the guest needs an x86-64 machine; load the ip_vs module and pass --kernel host"
    have apt-get || die "the guest's kernel comes from Debian; load the ip_vs module and pass --kernel host"
    PATH=$PATH:/usr/libexec:/usr/lib/qemu:$unpacked/usr/libexec:$unpacked/usr/lib/qemu
    need qemu-system-x86_64:qemu-system-x86 xz:xz-utils
    need virtiofsd:virtiofsd # part of QEMU until Debian 12
    if [[ $(command -v qemu-system-x86_64) == "$unpacked"/* ]]; then
        export QEMU_MODULE_DIR=$unpacked/usr/lib/$multiarch/qemu
        export PORTWAY_LAB_FIRMWARE=$unpacked/usr/share/qemu:$unpacked/usr/share/seabios
    fi
    guest=$cache/linux-$1-$(cksum <hack/lib/guest-init | cut -d' ' -f1)
    locked build_guest "$1" "$guest"
}
