#!/usr/bin/env bash
# Installs this checkout on the single TPU VM that runs it, and trains on all of that VM's chips.
# It has not been run on a TPU.
#
# Usage, from an SSH session on the VM:
#   tpu_scripts/train_on_vm.sh --data ~/celeba --target Male --private Young --preset paper --out run
#
# The arguments go to `jaxpriv train`. Run the same command again to resume after a preemption.
set -euo pipefail

checkout=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
environment=${JAXPRIV_VENV:-$checkout/.venv-tpu}

# uv brings a Python of its own, since a VM's may be older than 3.11.
PATH=$PATH:$HOME/.local/bin
command -v uv >/dev/null || python3 -m pip install --user uv
uv venv --allow-existing --python 3.12 "$environment"
uv pip install --python "$environment" --editable "${checkout}[tpu]"

# Without this, JAX would fall back to the CPU if it found no TPU.
export JAX_PLATFORMS=tpu,cpu
exec "$environment/bin/jaxpriv" train "$@"
