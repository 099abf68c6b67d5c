#!/usr/bin/env bash
# Builds the lab's guest and fetches its control plane, unless the cache has them.
# Prints the folder that holds them: base.raw, vmlinuz, initrd.img, etcd and bin/.
set -euo pipefail

here=$(dirname "$(readlink -f "$0")")
cache=${PCIE_LAB_CACHE:-${XDG_CACHE_HOME:-$HOME/.cache}/pcie-lab}
mirror=${PCIE_LAB_MIRROR:-http://deb.debian.org/debian}
guest=${PCIE_LAB_GUEST:-full}
packages=(
    linux-image-amd64 systemd systemd-sysv udev dbus kmod procps iproute2 busybox-static containerd runc catatonit
    e2fsprogs
)
case $guest in
full)
    packages+=(
        rpm pciutils containernetworking-plugins driverctl mdadm dmsetup nvme-cli
        dpdk-dev librte-net-e1000-25 librte-mempool-ring25 qemu-system-x86
    )
    ;;
small | linux-6.1) ;;
*)
    echo "lab: PCIE_LAB_GUEST is $guest; set it to full, small or linux-6.1" >&2
    exit 2
    ;;
esac

# An image with nothing but a static pause program. Pods mount the guest's /usr over its links.
make_container_image() {
    local root=$1 work=$2/container
    mkdir -p "$work/layer/"{usr,tmp,etc}
    chmod 1777 "$work/layer/tmp"
    cp "$root/usr/bin/catatonit" "$work/layer/pause"
    for dir in bin sbin lib lib64; do ln -s "usr/$dir" "$work/layer/$dir"; done
    tar -C "$work/layer" -cf "$work/layer.tar" .
    printf '{"architecture":"amd64","os":"linux","config":{"Cmd":["/pause","-P"],"Env":["PATH=/usr/local/bin:/usr/bin"]},"rootfs":{"type":"layers","diff_ids":["sha256:%s"]}}' \
        "$(sha256sum "$work/layer.tar" | cut -d' ' -f1)" >"$work/config.json"
    echo '[{"Config":"config.json","RepoTags":["lab.test/base:1"],"Layers":["layer.tar"]}]' >"$work/manifest.json"
    tar -C "$work" -cf "$root/var/lib/lab-image.tar" manifest.json config.json layer.tar
}

# It only mounts the root disk: Debian's own takes ten seconds of every emulated boot.
make_initramfs() {
    local root=$1 work=$2/initramfs busybox=$1/usr/bin/busybox module file
    mkdir -p "$work/"{dev,root}
    cp "$busybox" "$work/"
    echo '#!/busybox sh' >"$work/init"
    for module in virtio virtio_ring virtio_pci_{modern,legacy}_dev virtio_{pci,blk} crc32c_generic crc16 mbcache jbd2 ext4; do
        file=$(find "$root/usr/lib/modules" -name "$module.ko*")
        # Some kernels have it built in.
        [ -n "$file" ] || continue
        xz -dcf "$file" >"$work/$module.ko"
        echo "/busybox insmod /$module.ko" >>"$work/init"
    done
    printf '%s\n' '/busybox mount -t devtmpfs dev /dev' '/busybox mount -t ext4 /dev/vda /root' \
        'exec /busybox switch_root /root /sbin/init' >>"$work/init"
    chmod +x "$work/init"
    (cd "$work" && find . | "$busybox" cpio -o -H newc 2>/dev/null)
}

# Under emulation every unit, generator and rule costs a noticeable part of a second at each boot.
prune() (
    cd "$1"
    rm -r etc/systemd/system/*.wants usr/lib/systemd/system-generators
    cd usr/lib/systemd/system
    rm -rf {multi-user,timers,local-fs,getty}.target.wants
    find sysinit.target.wants sockets.target.wants -type l -regextype posix-extended ! -regex \
        '.*/(dbus|dev-hugepages|kmod-static|sys-kernel-tracing|systemd-(journald|journal-flush|modules-load|udev|tmpfiles-setup-dev-early)).*' \
        -delete
    rm -rf ./*.timer systemd-{networkd,pcr,tpm2,logind,sysext,confext,hostnamed,udev-load}* md* nvm* e2scrub*
    find ../../udev/rules.d -type f -regextype posix-extended ! -regex \
        '.*-(driverctl|udev-default|dm|dm-notify|net-description|persistent-storage|drivers|net-setup-link|systemd)\.rules' -delete
)

# The slow part, which depends on the package list alone.
bootstrap() {
    local tarball=$1
    [ -e "$tarball" ] && return
    echo "lab: downloading the guest's packages (once, a few minutes)" >&2
    INITRD=No mmdebstrap --quiet --variant=apt --format=tar --include="${packages[*]}" \
        --dpkgopt='path-exclude=/usr/share/doc/*' --dpkgopt='path-exclude=/usr/share/locale/*' \
        trixie "$tarball.part" "$mirror" >&2
    mv "$tarball.part" "$tarball"
}

# Only the kernel: Debian 12's containerd has no CDI.
use_debian_12_kernel() {
    local root=$1 old=$2/debian-12
    mmdebstrap --quiet --variant=extract --include=linux-image-amd64 bookworm "$old" "$mirror" >&2
    rm -r "$root"/boot/vmlinuz-* "$root"/usr/lib/modules/*
    mv "$old"/boot/vmlinuz-* "$root/boot/"
    mv "$old"/lib/modules/* "$root/usr/lib/modules/"
    PATH=$PATH:/usr/sbin:/sbin depmod --basedir "$root" "$(basename "$root"/usr/lib/modules/*)"
}

# What the scriptlets of an RPM find on Fedora and RHEL: systemd's helper, its file triggers, and no unit enabled by default.
package_systemd_for_rpm() {
    local root=$1 work=$2/rpm source=$cache/systemd-macros
    "$here/../../../packaging/systemd-macros.sh" "$source"
    install -Dm755 -t "$root/usr/lib/systemd" "$source/systemd-update-helper"
    echo 'disable *' >"$root/usr/lib/systemd/system-preset/99-default-disable.preset"
    mkdir "$work"
    printf '%s\n' 'Name: systemd' 'Version: 1' 'Release: 1' 'Summary: Triggers' 'License: LGPL-2.1-or-later' 'BuildArch: noarch' \
        '%description' '%files' "%include $source/triggers.systemd.sh" >"$work/systemd.spec"
    rpmbuild --quiet -bb --define "_topdir $work" "$work/systemd.spec" >&2
    cp "$work"/RPMS/noarch/*.rpm "$root/var/lib/systemd-triggers.rpm"
}

assemble() {
    local tarball=$1 kubernetes=$2 out=$3 work=$cache/work modules
    echo "lab: assembling the guest's disk" >&2
    rm -rf "$work"
    mkdir -p "$work/root" "$work/out"
    tar -C "$work/root" -xf "$tarball" --exclude='./dev/*'
    cp -r --no-preserve=mode "$here/root/." "$work/root/"
    install -m 755 "$kubelet" "$work/root/usr/local/bin/"
    case $guest in
    full)
        modules=$("$here/modules.sh" "$cache" "$mirror" "$(basename "$work/root/usr/lib/modules/"*)")
        cp -r "$modules" "$work/root/usr/local/lib/modules"
        package_systemd_for_rpm "$work/root" "$work"
        ;;
    linux-6.1) use_debian_12_kernel "$work/root" "$work" ;;
    esac
    prune "$work/root"
    systemctl --quiet --root="$work/root" enable lab-{guest,uevents,uplink}.service containerd.service
    make_container_image "$work/root" "$work"
    cp "$work/root/boot/"vmlinuz-* "$work/out/vmlinuz"
    make_initramfs "$work/root" "$work" >"$work/out/initrd.img"
    mke2fs -q -t ext4 -d "$work/root" "$work/out/base.raw" 8G >&2
    ln -s "$kubernetes" "$work/out/bin"
    # Unpacked and not installed, since the package would start a service on this machine.
    (cd "$work" && apt-get -qq -o APT::Sandbox::User=root download etcd-server && dpkg -x etcd-server_*.deb etcd) >&2
    cp "$work/etcd/usr/bin/etcd" "$work/out/"
    mv "$work/out" "$out"
    rm -rf "$work"
}

digest() { sha256sum | cut -c1-16; }

mkdir -p "$cache"
exec 9>"$cache/lock"
flock 9
kubernetes=$("$here/kubernetes.sh" "$cache")
kubelet=$("$here/kubernetes.sh" "$cache" "${PCIE_LAB_KUBELET_VERSION:-}")/kubelet
tarball=$cache/debian-$({ echo "${packages[*]}"; declare -f bootstrap; } | digest).tar
recipe=$(cd "$here" && find . -type f | LC_ALL=C sort | xargs sha256sum)
out=$cache/guest-$(echo "$recipe $guest $kubernetes $("$kubelet" --version)" | digest)
if [ ! -d "$out" ]; then
    bootstrap "$tarball"
    assemble "$tarball" "$kubernetes" "$out"
fi
echo "$out"
