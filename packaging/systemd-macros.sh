#!/usr/bin/env bash
# systemd-macros.sh FOLDER: puts systemd's RPM macros there, with the helper that they call and its file triggers.
# Debian ships them only in its source package of systemd, from which they are fetched once.
set -euo pipefail

mirror=${PCIE_LAB_MIRROR:-http://deb.debian.org/debian}
out=$1

# The files are templates. These are the values that Fedora and RHEL give them.
fill() {
    local name value edits=()
    while read -r name value; do edits+=(-e "s|{{ *$name *}}|$value|g"); done <<END
SYSTEMD_UPDATE_HELPER_PATH /usr/lib/systemd/systemd-update-helper
LIBEXECDIR /usr/lib/systemd
SYSTEM_DATA_UNIT_DIR /usr/lib/systemd/system
USER_DATA_UNIT_DIR /usr/lib/systemd/user
UDEV_RULES_DIR /usr/lib/udev/rules.d
UDEV_HWDB_DIR /usr/lib/udev/hwdb.d
SYSUSERS_DIR /usr/lib/sysusers.d
MODULESLOAD_DIR /usr/lib/modules-load.d
SYSTEMD_CATALOG_DIR /usr/lib/systemd/catalog
BINFMT_DIR /usr/lib/binfmt.d
TMPFILES_DIR /usr/lib/tmpfiles.d
SYSCTL_DIR /usr/lib/sysctl.d
END
    sed "${edits[@]}" "$1"
}

if [ ! -d "$out" ]; then
    if ! command -v apt-get >/dev/null; then
        echo "error: rpm lacks systemd's macros; install the package systemd-rpm-macros" >&2
        exit 1
    fi
    echo "Fetching systemd's RPM macros (once)" >&2
    work=$(mktemp -d)
    trap 'rm -r "$work"' EXIT
    cd "$work"
    mkdir -p lists/partial out
    echo "deb-src [signed-by=/usr/share/keyrings/debian-archive-keyring.gpg] $mirror trixie main" >sources.list
    apt=(apt-get -qq -o "Dir::Etc::SourceList=$work/sources.list" -o Dir::Etc::SourceParts=- -o "Dir::State::Lists=$work/lists"
        -o "Dir::Cache=$work" -o "APT::Sandbox::User=$(id -un)")
    "${apt[@]}" update --error-on=any >&2
    "${apt[@]}" source --download-only systemd >&2
    tar -xf systemd_*.orig.tar.* --strip-components=3 --wildcards '*/src/rpm/*'
    for file in macros.systemd systemd-update-helper triggers.systemd.sh; do fill "$file.in" >"out/$file"; done
    # Some are for a subpackage, which the lab does not have.
    sed -i 's/ udev -- / -- /' out/triggers.systemd.sh
    mkdir -p "$(dirname "$out")"
    mv out "$out"
fi
