#!/usr/bin/env bash
# kubernetes.sh CACHE [VERSION]: prints a folder that holds the Kubernetes programs, fetching them if need be.
set -euo pipefail

cache=${1:?usage: kubernetes.sh CACHE [VERSION]}
version=${2:-${PCIE_LAB_KUBERNETES_VERSION:-1.34.3}}
programs=(kubelet kube-apiserver kube-scheduler kube-controller-manager kubectl)

if [ -z "${2:-}" ] && [ -n "${PCIE_LAB_KUBERNETES:-}" ]; then
    for program in "${programs[@]}"; do
        if [ ! -x "$PCIE_LAB_KUBERNETES/$program" ]; then
            echo "lab: $PCIE_LAB_KUBERNETES has no $program; add it, or unset PCIE_LAB_KUBERNETES" >&2
            exit 1
        fi
    done
    readlink -f "$PCIE_LAB_KUBERNETES"
    exit
fi

from_conda_forge() {
    command -v micromamba >/dev/null &&
        micromamba create --quiet --yes --prefix "$1" --override-channels --channel conda-forge \
            "kubernetes-server=$version" "kubernetes-client=$version"
}

from_official_release() {
    mkdir -p "$1/bin"
    for program in "${programs[@]}"; do
        url=https://dl.k8s.io/release/v$version/bin/linux/amd64/$program
        curl --fail --silent --show-error --location --output "$1/bin/$program" "$url"
        echo "$(curl --fail --silent --show-error --location "$url.sha256")  $1/bin/$program" |
            sha256sum --check --quiet
        chmod +x "$1/bin/$program"
    done
}

prefix=$cache/kubernetes-$version
if [ ! -e "$prefix/complete" ]; then
    echo "lab: fetching Kubernetes $version (once)" >&2
    rm -rf "$prefix"
    if ! from_conda_forge "$prefix" >&2; then
        rm -rf "$prefix"
        from_official_release "$prefix" >&2
    fi
    touch "$prefix/complete"
fi
echo "$prefix/bin"
