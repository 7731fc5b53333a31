#!/usr/bin/env bash
# add-packages.sh ROOT CHIP PACKAGE...: installs packages into an image with the image's own apt.
# An arm64 image runs through qemu-user-static, which NVIDIA's apply_binaries.sh needs too.
set -euo pipefail
root=$(realpath "$1")
chip=$2
shift 2
[ "$root" != / ] || { echo "add-packages.sh: give an image, not this machine's root" >&2 && exit 2; }

# NVIDIA's source list has a placeholder for the chip until a board's first boot.
source_list=$root/etc/apt/sources.list.d/nvidia-l4t-apt-source.list
[ ! -f "$source_list" ] || sed -i "s/<SOC>/$chip/" "$source_list"

# Three files in the image are overridden until this script exits. Each override ends with the marker line,
# and the original is kept as FILE.own.
override_marker='# lent by edgeward flash'
skip_firmware_flag=$root/opt/nvidia/l4t-packages/.nv-l4t-disable-boot-fw-update-in-preinstall
restore_files() {
  local file
  for file in "$root/etc/resolv.conf" "$root/usr/sbin/policy-rc.d" "$skip_firmware_flag"; do
    if [ ! -L "$file" ] && grep -qsx "$override_marker" "$file"; then rm "$file"; fi
    if [ -e "$file.own" ] || [ -L "$file.own" ]; then mv "$file.own" "$file"; fi
  done
}
# override_file PATH MODE CONTENT
override_file() {
  if [ -e "$1" ] || [ -L "$1" ]; then mv "$1" "$1.own"; fi
  printf '%s\n' "$3" "$override_marker" | install -D -m "$2" /dev/stdin "$1"
}
restore_files # in case an earlier run was killed
trap restore_files EXIT
override_file "$root/etc/resolv.conf" 644 "$(cat /etc/resolv.conf)"
override_file "$root/usr/sbin/policy-rc.d" 755 $'#!/bin/sh\nexit 101' # stops packages from starting services
override_file "$skip_firmware_flag" 644 '' # stops NVIDIA's packages from updating boot firmware

# A private mount namespace ensures that no mount outlives this script and is copied into the flashed image.
# shellcheck disable=SC2016 # the inner shell expands these
DEBIAN_FRONTEND=noninteractive LC_ALL=C unshare --mount bash -ec '
  mount -t proc proc "$0/proc"
  mount --rbind /dev "$0/dev"
  chroot "$0" apt-get update
  chroot "$0" apt-get install --yes --no-install-recommends "$@"
  chroot "$0" apt-get clean
' "$root" "$@"
