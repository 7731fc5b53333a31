#!/usr/bin/env bash
# Builds pycuda, which has no wheel, into this release. The gpu/ directory is renamed into place only after
# it is synced to disk, so the next boot repeats a build that a power failure interrupted.
set -euo pipefail
cd "$(dirname "$0")"
export PATH=$PATH:/usr/local/cuda/bin

rm -rf gpu.partial
bin/python -m pip --isolated install --no-index --no-deps --no-cache-dir --no-build-isolation \
  --disable-pip-version-check --find-links sources --require-hashes --requirement requirements-gpu.txt \
  --target gpu.partial
sync
mv gpu.partial gpu
sync
# The restarted gateway imports pycuda, and builds its engine while it runs on the CPU backend.
systemctl --no-block try-restart edgeward.service
