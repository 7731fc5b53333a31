#!/usr/bin/env bash
# Installs this kit, or upgrades to it, with no network. The gateway's state and the board's keys are kept.
#
#   sudo bash install.sh               install on this machine, and start the services
#   sudo bash install.sh --root DIR    install into a root file system, without running any program in it
#
#   --check        only check whether the kit can be installed
#   --uninstall    remove Edgeward, except its settings, keys and state
#   --purge        remove those too
set -euo pipefail
shopt -s nullglob
umask 022

kit=$(dirname "$(realpath "$0")")
root='' # empty for the running system
action=install_kit
broker_marker=/usr/lib/systemd/system/mosquitto.service.d/edgeward.conf # exists if a kit configured the broker
broker_config=/etc/mosquitto/conf.d/edgeward.conf
broker_config_backup=/etc/mosquitto/edgeward.conf.removed # holds $broker_config after an uninstall
read -r architecture python_version glibc_minor_version platform_tags <"$kit/target"

print_message() { printf '%s\n' "$*" >&2; }
exit_with_error() { print_message "install.sh: $*" && exit 2; }
is_running_system() { [ -z "$root" ]; }
# With --root, systemctl only edits symlinks, so it works on both an image and the running system.
# SYSTEMCTL_SKIP_SYSV stops it from running the image's update-rc.d for Mosquitto's SysV init script.
run_offline_systemctl() { SYSTEMCTL_SKIP_SYSV=1 systemctl --quiet --root "$root/" "$@"; }

# install_file SOURCE DESTINATION [MODE]: atomically copies SOURCE to DESTINATION under the root.
install_file() {
  local source=$1 destination=$root$2 mode=${3:-644}
  install -D -m "$mode" "$source" "$destination.partial"
  sync "$destination.partial"
  mv "$destination.partial" "$destination"
}

parse_arguments() {
  while [ $# -gt 0 ]; do
    case $1 in
      --root)
        [[ -n ${2-} && -f $2/etc/passwd ]] || exit_with_error "--root '${2-}' is not a root file system"
        root=$(realpath "$2") && root=${root%/} && shift
        ;;
      --check) action=check_prerequisites ;;
      --uninstall) action=uninstall_kit ;;
      --purge) action=purge_kit ;;
      -h | --help) sed -n '2,9s/^# \?//p' "$0" && exit ;;
      *) exit_with_error "unknown option $1. See --help." ;;
    esac
    shift
  done
}

# Outside a chroot, an absolute symlink such as opt -> /data/opt resolves to the host's files, not the root's.
check_symlinks() {
  local directory resolved_path
  for directory in "$root"/{opt/edgeward,usr/{local/bin,lib/{systemd/system,sysusers.d}},var/{cache,lib/{dbus,systemd},log}} \
    "$root"/etc/{edgeward,mosquitto/{certs,conf.d},ssh,ssl/{certs,private},systemd/system}; do
    resolved_path=$(realpath -m "$directory")
    [[ $resolved_path == "$root"/* ]] ||
      exit_with_error "$directory resolves to $resolved_path, outside the root. Make that symlink relative."
  done
}

# list_missing_packages COMPONENT: prints the packages that COMPONENT (gateway or gpu) needs and the root lacks.
list_missing_packages() {
  local package component path_pattern matches
  while read -r package component path_pattern; do
    # shellcheck disable=SC2206 # the pattern is a glob
    matches=("$root"/$path_pattern)
    [ "$component" != "$1" ] || [ -e "${matches[0]-}" ] || [ -L "${matches[0]-}" ] || echo "$package"
  done <"$kit/needs" | sort -u | xargs
}

check_platform() {
  local root_architecture=other libc_version
  case $(od -An -tx1 -j18 -N1 "$root/usr/bin/python$python_version") in # e_machine in the ELF header
    ' b7') root_architecture=aarch64 ;;
    ' 3e') root_architecture=x86_64 ;;
  esac
  [ "$root_architecture" = "$architecture" ] ||
    exit_with_error "this kit is for $architecture, and ${root:-this machine} is $root_architecture"
  if is_running_system; then
    libc_version=$(getconf GNU_LIBC_VERSION)
    [ "${libc_version##*.}" -ge "$glibc_minor_version" ] ||
      exit_with_error "this kit needs glibc 2.$glibc_minor_version, and this machine has $libc_version"
    [ -d /run/systemd/system ] || exit_with_error "systemd is not running here. For an image, give --root."
  fi
}

# The kit's broker configuration requires passwords, which would lock out the clients of an existing broker.
check_broker_unused() {
  local file
  [ -d "$kit/broker" ] && [ ! -e "$root$broker_marker" ] || return 0
  for file in "$root"/etc/mosquitto/{mosquitto.con[f],conf.d/*.conf}; do
    if grep -qE '^\s*(listener|port|allow_anonymous|password_file|acl_file|connection|plugin)\s' "$file"; then
      exit_with_error "$file already configures Mosquitto. To share that broker, build the kit with --no-broker."
    fi
  done
}

check_prerequisites() {
  local missing_packages
  (cd "$kit" && sha256sum --check --quiet --strict SHA256SUMS >&2) ||
    exit_with_error "the kit is corrupt: its files do not match SHA256SUMS. Copy it again."
  missing_packages=$(list_missing_packages gateway)
  [ -z "$missing_packages" ] ||
    exit_with_error "${root:-this machine} lacks packages. There, run: apt-get install $missing_packages"
  check_platform
  check_broker_unused
  missing_packages=$(list_missing_packages gpu)
  [ -z "$missing_packages" ] ||
    print_message "The gateway will use the CPU. For a Jetson's GPU, run there: apt-get install $missing_packages"
}

# create_virtualenv DIRECTORY: does without the venv module, so that the target's Python need not run here.
create_virtualenv() {
  local release=$1 python_name=python$python_version python pip_wheels=("$kit"/wheels/pip-*.whl) tags
  local site_packages=$release/lib/$python_name/site-packages include_system_packages=false
  if is_running_system; then python=/usr/bin/$python_name; else python=${PYTHON:-python3}; fi
  read -ra tags <<<"$platform_tags"
  mkdir -p "$release/bin" "$site_packages"
  PIP_CONFIG_FILE=/dev/null "$python" -I "${pip_wheels[0]}/pip" --isolated install --quiet --no-index --no-deps \
    --no-compile --no-cache-dir --disable-pip-version-check --root-user-action ignore --only-binary :all: \
    --find-links "$kit/wheels" --require-hashes --requirement "$kit/requirements.txt" --target "$site_packages" \
    --python-version "$python_version" --implementation cp "${tags[@]/#/--platform=}"
  rm -rf "${site_packages:?}/bin"
  ln -s "$(realpath --relative-to "$release/bin" "$root/usr/bin")/$python_name" "$release/bin/python"
  if [ -d "$kit/gpu" ]; then
    include_system_packages=true # TensorRT is installed in the system's Python
    install -D -m 644 -t "$release/sources" "$kit"/wheels/*.tar.gz
    cp "$kit/requirements-gpu.txt" "$kit/gpu/build-pycuda.sh" "$release"
    echo ../../../gpu >"$site_packages/gpu.pth"
  fi
  printf 'home = /usr/bin\ninclude-system-site-packages = %s\n' "$include_system_packages" >"$release/pyvenv.cfg"
  chmod -R u=rwX,go=rX "$release"
}

# install_release NAME: creates the release's virtual environment, unless a kit with the same packages already
# has. The directory is renamed into place only after it is synced to disk.
install_release() {
  local release=$root/opt/edgeward/$1
  [ ! -d "$release" ] || return 0
  rm -rf "$release.partial"
  create_virtualenv "$release.partial"
  if is_running_system && ! "$release.partial/bin/python" -I -m edgeward run --help >/dev/null; then
    exit_with_error "this kit's gateway does not start on this machine. The existing installation is unchanged."
  fi
  sync --file-system "$release.partial"
  mv "$release.partial" "$release"
}

# activate_release NAME: points `current` at the release. Keeps only the previous one, for a fast rollback.
activate_release() {
  local directory=$root/opt/edgeward previous_name release
  previous_name=$(readlink "$directory/current" || true)
  [ "$previous_name" != "$1" ] || return 0
  ln -sfn "$1" "$directory/next"
  mv -T "$directory/next" "$directory/current"
  for release in "$directory"/release-*; do
    case ${release##*/} in "$1" | "$previous_name") ;; *) rm -rf "$release" ;; esac
  done
}

# install_config_file SOURCE DESTINATION: if DESTINATION was edited on the board, writes DESTINATION.new instead.
install_config_file() {
  local source=$1 destination=$2 shipped_copy=/etc/edgeward/shipped/${2##*/}
  if [ ! -e "$root$destination" ] || cmp -s "$root$destination" "$root$shipped_copy" ||
    cmp -s "$root$destination" "$source"; then
    install_file "$source" "$destination"
  elif ! cmp -s "$source" "$root$shipped_copy"; then
    install_file "$source" "$destination.new"
    print_message "Kept $destination, which was edited on this board. The kit's version is $destination.new."
  fi
  install_file "$source" "$shipped_copy"
}

install_settings() {
  local file
  for file in "$kit"/config/files/*; do install_file "$file" "/etc/edgeward/files/${file##*/}"; done
  install_file "$kit/kit.json" /etc/edgeward/shipped/kit.json
  install_config_file "$kit/config/gateway.yaml" /etc/edgeward/gateway.yaml
  install_config_file "$kit/config/interface" /etc/edgeward/interface
}

install_broker_config() {
  install_file "$kit/broker/mosquitto.service.conf" "$broker_marker"
  install_config_file "$kit/broker/edgeward.acl" /etc/mosquitto/edgeward.acl
  [ ! -e "$root$broker_config_backup" ] || mv "$root$broker_config_backup" "$root$broker_config"
  install_config_file "$kit/broker/edgeward.conf" "$broker_config"
  mkdir -p "$root/etc/mosquitto/certs"
  run_offline_systemctl enable mosquitto.service
}

remove_broker_config() {
  [ -e "$root$broker_marker" ] || return 0
  [ ! -e "$root$broker_config" ] || mv "$root$broker_config" "$root$broker_config_backup"
  rm -f "$root$broker_marker" "$root"/etc/mosquitto/certs/edgeward.{key,crt}
  if is_running_system; then systemctl daemon-reload && systemctl try-restart mosquitto.service; fi
}

remove_gpu_services() {
  [ -e "$root/usr/lib/systemd/system/edgeward-gpu.service" ] || return 0
  run_offline_systemctl disable edgeward-gpu.service
  rm -f "$root"/usr/lib/{systemd/system/{edgeward-gpu.service,edgeward.service.d/20-gpu.conf},sysusers.d/edgeward-gpu.conf}
}

install_services() {
  local file unit_directory=/usr/lib/systemd/system
  for file in "$kit"/{systemd,gpu}/*.service; do install_file "$file" "$unit_directory/${file##*/}"; done
  install_file "$kit/systemd/hardening.conf" "$unit_directory/edgeward.service.d/10-hardening.conf"
  install_file "$kit/systemd/hardening.conf" "$unit_directory/edgeward-meter.service.d/10-hardening.conf"
  install_file "$kit/systemd/users.conf" /usr/lib/sysusers.d/edgeward.conf
  install_file "$kit/edgeward.sh" /usr/local/bin/edgeward 755
  run_offline_systemctl enable edgeward.service edgeward-meter.service
  if [ -d "$kit/gpu" ]; then
    install_file "$kit/gpu/edgeward.service.conf" "$unit_directory/edgeward.service.d/20-gpu.conf"
    install_file "$kit/gpu/users.conf" /usr/lib/sysusers.d/edgeward-gpu.conf
    run_offline_systemctl enable edgeward-gpu.service
  else
    remove_gpu_services
  fi
  SYSTEMD_LOG_LEVEL=warning systemd-sysusers --root "$root/" "$root"/usr/lib/sysusers.d/edgeward*.conf
}

# Deletes the ids, keys and random seed that all boards flashed from this image would otherwise share.
remove_machine_identity() {
  rm -f "$root"/etc/{machine-id,ssh/ssh_host_*} "$root"/var/lib/{dbus/machine-id,systemd/random-seed} \
    "$root"/etc/ssl/{private/ssl-cert-snakeoil.key,certs/ssl-cert-snakeoil.pem}
  touch "$root/etc/machine-id" # systemd generates an id at boot if this file is empty
}

start_services() {
  print_message "Starting. The first start of a release compiles for this machine, which takes some minutes."
  systemctl daemon-reload
  systemctl start edgeward-setup.service
  if [ -d "$kit/broker" ]; then systemctl restart mosquitto.service; fi
  systemctl restart edgeward.service
  systemctl --no-block restart edgeward-meter.service
  if [ -d "$kit/gpu" ]; then systemctl --no-block restart edgeward-gpu.service; fi
  print_message "The gateway is running. See: sudo edgeward doctor"
}

install_kit() {
  local release_name
  check_prerequisites
  release_name=release-$(cat "$kit"/requirements*.txt "$kit/target" | sha256sum | cut -c1-12)
  install_release "$release_name"
  if is_running_system && [ -e /usr/lib/systemd/system/edgeward.service ]; then
    systemctl stop edgeward-meter.service edgeward.service
  fi
  install_settings
  if [ -d "$kit/broker" ]; then install_broker_config; else remove_broker_config; fi
  install_services
  activate_release "$release_name"
  if is_running_system; then
    sync
    start_services
  elif [ -d "$root/etc/edgeward/board" ]; then
    print_message "Upgraded $root. It keeps one board's name and keys, so do not copy it to other boards."
  else
    remove_machine_identity
    print_message "Installed into $root. Each board generates its name and keys on first boot."
  fi
}

uninstall_kit() {
  local unit
  for unit in "$root"/usr/lib/systemd/system/edgeward*.service; do
    if is_running_system; then systemctl stop "${unit##*/}"; fi
    run_offline_systemctl disable "${unit##*/}"
  done
  remove_broker_config
  rm -rf "$root"/usr/lib/{systemd/system,sysusers.d}/edgeward* "$root/opt/edgeward" \
    "$root/usr/local/bin/edgeward" "$root"/var/cache/edgeward{,-meter}
  if is_running_system; then systemctl daemon-reload; fi
  [ "$action" = purge_kit ] ||
    print_message "Removed. Settings and keys remain in /etc/edgeward, and state in /var/lib/edgeward."
}

purge_kit() {
  uninstall_kit
  [ ! -e "$root$broker_config_backup" ] || rm -f "$root"/etc/mosquitto/edgeward.*
  rm -rf "$root"/{etc,var/lib,var/log}/edgeward
  print_message "Removed, with its settings, keys and state."
}

parse_arguments "$@"
check_symlinks
[ "$action" = check_prerequisites ] || [ -w "$root/etc/passwd" ] || exit_with_error "run it with sudo"
"$action"
