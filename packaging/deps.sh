#!/usr/bin/env bash
# Installs what is missing for a job on Debian 12 or newer: deps.sh build|check|rpm|lab...
set -euo pipefail

sudo=()
[ "$(id -u)" -eq 0 ] || sudo=(sudo)
missing=()

need() { PATH=$PATH:/usr/sbin:/sbin command -v "$1" >/dev/null || missing+=("$2"); }

# The guest and systemd's RPM macros are from Debian 13, whose keys an older machine may lack.
need_debian_13_keys() {
    ! command -v apt-get >/dev/null || compgen -G '/usr/share/keyrings/debian-archive-trixie-*' >/dev/null ||
        missing+=(debian-archive-keyring)
}

apt_install() {
    echo "Installing $*" >&2
    if ! command -v apt-get >/dev/null; then
        echo "error: this machine has no apt-get; on Fedora and RHEL, install gcc, rpm-build and systemd-rpm-macros" >&2
        exit 1
    fi
    # One unreachable third-party source is no reason to stop.
    "${sudo[@]}" apt-get -qq update || true
    "${sudo[@]}" env DEBIAN_FRONTEND=noninteractive apt-get -qq install --no-install-recommends "$@" >/dev/null
}

# Before version 10, QEMU's NVMe and igb models lack some of the SR-IOV that the lab uses.
has_qemu() { [[ $(qemu-system-x86_64 --version 2>/dev/null) =~ version\ [1-9][0-9]\. ]]; }

install_qemu() {
    local backports=()
    if grep -qx VERSION_CODENAME=bookworm /etc/os-release; then
        backports=(--target-release bookworm-backports)
        grep -rqs bookworm-backports /etc/apt/sources.list /etc/apt/sources.list.d ||
            echo 'deb http://deb.debian.org/debian bookworm-backports main' |
            "${sudo[@]}" tee /etc/apt/sources.list.d/bookworm-backports.list >/dev/null
    fi
    apt_install "${backports[@]}" qemu-system-x86 qemu-utils
    if ! has_qemu; then
        echo "error: the lab needs QEMU 10 or newer, which this distribution lacks; put one on PATH" >&2
        exit 1
    fi
}

# Debian 12 has it only in the server's package, which is unpacked and not installed, since it would start a service.
install_promtool() (
    echo "Installing promtool" >&2
    "${sudo[@]}" apt-get -qq update || true
    work=$(mktemp -d)
    trap 'rm -r "$work"' EXIT
    cd "$work"
    apt-get -qq -o APT::Sandbox::User=root download promtool 2>/dev/null ||
        apt-get -qq -o APT::Sandbox::User=root download prometheus
    dpkg -x ./*.deb .
    "${sudo[@]}" install usr/bin/promtool /usr/local/bin/
)

if ! command -v cargo >/dev/null; then
    echo "error: cargo is not on PATH; install Rust from https://rustup.rs, and run make without sudo" >&2
    exit 1
fi
need cc build-essential
for job in "$@"; do
    case $job in
    build) ;;
    check)
        need shellcheck shellcheck
        command -v promtool >/dev/null || install_promtool
        ;;
    rpm)
        need rpmbuild rpm
        need_debian_13_keys
        ;;
    lab)
        # Or root would make it, and own it.
        mkdir -p "${XDG_CACHE_HOME:-$HOME/.cache}"
        need mmdebstrap mmdebstrap
        need mke2fs e2fsprogs
        need ip iproute2
        need openssl openssl
        need curl curl
        need systemctl systemd
        if ! has_qemu || ! command -v qemu-img >/dev/null; then install_qemu; fi
        need dpkg-scanpackages dpkg-dev
        need depmod kmod
        need_debian_13_keys
        ;;
    *)
        echo "error: unknown job $job; the jobs are build, check, rpm and lab" >&2
        exit 2
        ;;
    esac
done
[ ${#missing[@]} -eq 0 ] || apt_install "${missing[@]}"
