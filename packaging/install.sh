#!/usr/bin/env bash
# install.sh PACKAGE PROGRAMS ROOT: puts one package's files under ROOT, for the RPM and the deb alike.
set -euo pipefail

package=$1 programs=$2 root=$3
share=$root/usr/share
cd "$(dirname "$0")/.."

# RHEL 9 has the oldest C library that the packages are for.
GLIBC=2.34

program() {
    local needed
    needed=$(readelf --version-info "$programs/$1" | grep -o 'GLIBC_[0-9][0-9.]*' | cut -d_ -f2 | sort -V | tail -n 1)
    if [ "$(printf '%s\n' "$needed" "$GLIBC" | sort -V | tail -n 1)" != "$GLIBC" ]; then
        echo "error: $1 needs glibc $needed, and must run on $GLIBC; is RUSTFLAGS hiding .cargo/config.toml?" >&2
        readelf --wide --dyn-syms "$programs/$1" | grep -F "@GLIBC_$needed" >&2
        exit 1
    fi
    install -Dsm755 -t "$root/usr/bin" "$programs/$1"
}

unit() { install -Dm644 -t "$root/usr/lib/systemd/system" "systemd/$1.service"; }

manuals() {
    local shell page
    for shell in bash:bash-completion/completions/agentctl zsh:zsh/site-functions/_agentctl \
        fish:fish/vendor_completions.d/agentctl.fish; do
        "$programs/agentctl" completions "${shell%:*}" | install -Dm644 /dev/stdin "$share/${shell#*:}"
    done
    install -d "$share/man"
    "$programs/agentctl" man "$share/man"
    for page in "$share"/man/*.[1-8]; do
        install -Dm644 -t "$share/man/man${page##*.}" "$page"
        rm "$page"
    done
    install -Dm644 -t "$share/doc/pcie-agent" README.md CONTRIBUTING.md
    install -d "$share/pcie-agent"
    cp -r --no-preserve=mode docs "$share/doc/pcie-agent/"
    cp -r --no-preserve=mode examples packaging/kubernetes "$share/pcie-agent/"
    rm -r "$share/pcie-agent/examples/dra"
    # For the links in the docs.
    install -Dm644 -t "$share/doc/pcie-agent/agent/api/proto" agent/api/proto/agent.proto
    ln -s ../../pcie-agent/examples "$share/doc/pcie-agent/"
}

umask 022
program "$package"
case $package in
pcie-agent)
    program pcie-shim
    program agentctl
    for name in pcie-agent pcie-shim pcie-gate; do unit "$name"; done
    install -Dm644 -t "$root/usr/lib/systemd/network" systemd/*.network
    install -Dm644 -t "$root/usr/lib/udev/rules.d" udev/*.rules
    install -Dm644 systemd/pcie-agent.sysusers "$root/usr/lib/sysusers.d/pcie-agent.conf"
    install -Dm644 systemd/pcie-agent.modules-load "$root/usr/lib/modules-load.d/pcie-agent.conf"
    install -Dm644 -t "$root/etc/pcie-agent" packaging/config.toml
    install -d "$root/etc/pcie-agent/conf.d"
    manuals
    ;;
pcie-dra)
    unit pcie-dra
    install -Dm644 -t "$share/pcie-agent/examples/dra" examples/dra/*
    ;;
pcie-cluster)
    unit pcie-cluster
    install -d "$root/etc/pcie-agent/hooks"
    ;;
esac
