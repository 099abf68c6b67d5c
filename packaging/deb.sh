#!/usr/bin/env bash
# deb.sh PROGRAMS OUT REVISION PACKAGE...: builds debs that install, upgrade and go as the RPMs do.
set -euo pipefail

programs=$1 out=$2 revision=$3
shift 3
cd "$(dirname "$0")/.."
version=$(sed -n 's/^version = "\(.*\)"/\1/p' Cargo.toml)-$revision
work=$(mktemp -d)
trap 'rm -r "$work"' EXIT
umask 022

# The summary and the description that the RPM has.
description() {
    awk -v name="$1" '
        BEGIN { own = name == "pcie-agent" ? "" : " -n " name; section = "%package" }
        /^%(package|description|prep)/ { section = $0; next }
        section == "%package" own && sub(/^Summary: */, "") { print }
        section == "%description" own && NF { print " " $0 }' pcie-agent.spec
}

# script FILE CONDITION COMMAND
script() {
    [ -e "$1" ] || printf '#!/bin/sh\nset -e\n' >"$1"
    printf 'if %s; then\n    %s\nfi\n' "$2" "$3" >>"$1"
    chmod 755 "$1"
}

# Nothing is enabled or started. Stopping a unit touches no device, and the state outlasts even a purge, since it
# says which drives hold a tenant's data.
# shellcheck disable=SC2016 # The scripts expand them.
maintainer_scripts() {
    local control=$1 units=$2 running='[ -d /run/systemd/system ]'
    script "$control/postinst" "$running" 'systemctl daemon-reload || true'
    script "$control/postinst" "$running"' && [ "$1" = configure ] && [ -n "$2" ]' "systemctl try-restart ${units/ pcie-gate/} || true"
    script "$control/prerm" '[ "$1" = remove ]' "systemctl disable $units || true"
    script "$control/prerm" "$running"' && [ "$1" = remove ]' "systemctl stop $units || true"
    script "$control/postrm" "$running"' && [ "$1" = remove ]' 'systemctl daemon-reload || true'
}

mkdir -p "$out"
for package in "$@"; do
    root=$work/$package control=$work/$package/DEBIAN depends='libc6 (>= 2.34), libgcc-s1'
    packaging/install.sh "$package" "$programs" "$root"
    packaging/licences.sh "$package" | install -Dm644 /dev/stdin "$root/usr/share/doc/$package/copyright"
    mkdir "$control"
    case $package in
    pcie-agent)
        depends+=$', systemd, udev, kmod, procps\nRecommends: pci.ids'
        gzip -9nr "$root/usr/share/man"
        mv "$root"/usr/share/zsh/{site-functions,vendor-completions}
        echo /etc/pcie-agent/config.toml >"$control/conffiles"
        # shellcheck disable=SC2016
        script "$control/postinst" '[ "$1" = configure ]' 'systemd-sysusers pcie-agent.conf'
        maintainer_scripts "$control" 'pcie-agent pcie-shim pcie-gate'
        ;;
    pcie-dra | pcie-cluster)
        depends+=", pcie-agent (= $version)"
        maintainer_scripts "$control" "$package"
        ;;
    esac
    cat >"$control/control" <<END
Package: $package
Version: $version
Architecture: $(dpkg --print-architecture)
Maintainer: ${DEB_MAINTAINER:-pcie-agent maintainers <root@localhost>}
Section: admin
Priority: optional
Installed-Size: $(du -sk "$root" | cut -f1)
Depends: $depends
Description: $(description "$package")
END
    dpkg-deb --root-owner-group -Z"${DEB_COMPRESSION:-xz}" --build "$root" "$out" >/dev/null
done
