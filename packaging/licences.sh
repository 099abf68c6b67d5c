#!/usr/bin/env bash
# licences.sh PACKAGE: prints our licence, and those of the crates that the package's programs are made of.
set -euo pipefail
shopt -s nullglob nocaseglob
cd "$(dirname "$0")/.."

roots=(--package "$1")
[ "$1" != pcie-agent ] || roots+=(--package pcie-shim --package agentctl)
# Our own crates have their path in brackets.
crates=$(cargo tree --frozen "${roots[@]}" --edges normal,no-proc-macro --prefix none --format '{p} {l}' |
    sed 's/ (\*)$//' | grep -v -e '^$' -e ' (/' | LC_ALL=C sort -u)

cat LICENSE
declare -A first_with
while read -r name version licence; do
    crate=$name-${version#v}
    printf '\n\n======== %s: %s\n' "$crate" "$licence"
    for file in {vendor,"${CARGO_HOME:-$HOME/.cargo}"/registry/src/*}/"$crate"/{licen[cs]e,copying,notice}*; do
        [ -f "$file" ] || continue
        text=$(<"$file")
        if [ -n "${first_with[_$text]:-}" ]; then
            printf '\n%s is the same as %s.\n' "${file##*/}" "${first_with[_$text]}"
        else
            first_with[_$text]=$crate/${file##*/}
            printf '\n-------- %s\n\n%s\n' "${file##*/}" "$text"
        fi
    done
done <<<"$crates"
