# shellcheck shell=bash
# Creates the virtual environments that the other scripts run in. They source this file.

cd "$(dirname "${BASH_SOURCE[0]}")/.." || exit

# Runs uv. If it is missing, installs it into .venv-uv first.
run_uv() {
  local uv_environment=$PWD/.venv-uv
  if uv --version >/dev/null 2>&1; then # a pyenv shim can be on the PATH and still fail
    uv "$@"
    return
  fi
  if [ ! -x "$uv_environment/bin/uv" ]; then
    # From /, because in this directory pyenv's python3 needs the version in .python-version.
    (cd / && python3 -m venv "$uv_environment")
    "$uv_environment/bin/pip" install --quiet uv
  fi
  "$uv_environment/bin/uv" "$@"
}

# use_environment DIRECTORY EXTRA: puts DIRECTORY first on the PATH, with this checkout and EXTRA installed.
# The environment is recreated when its inputs change. uv downloads the interpreter if the machine lacks it.
use_environment() {
  local directory=$PWD/$1 extra=$2 python=${PYTHON:-$(<.python-version)} fingerprint
  fingerprint="$python $PWD $(cksum <pyproject.toml)"
  if [ "$(cat "$directory/fingerprint" 2>/dev/null)" != "$fingerprint" ]; then
    echo "Installing into $directory" >&2
    run_uv venv --quiet --clear --python "$python" "$directory" >&2
    run_uv pip install --quiet --python "$directory" --editable ".[$extra]" >&2
    echo "$fingerprint" >"$directory/fingerprint"
  fi
  PATH=$directory/bin:$PATH
}

use_development_environment() {
  use_environment .venv dev
}
