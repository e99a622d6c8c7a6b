#!/usr/bin/env bash
# Installs this checkout on the single TPU VM that runs it, and trains on all of that VM's chips.
# It has not been run on a TPU. pod.sh does this and more from your own machine.
#
# Usage, from an SSH session on the VM:
#   tpu_scripts/train_on_vm.sh --data ~/celeba --target Male --private Young --preset paper --out run
#
# The arguments go to `jaxpriv train`. Run the same command again to resume after a preemption.
set -euo pipefail

scripts=$(cd "$(dirname "${BASH_SOURCE[0]}")" && pwd)
export JAXPRIV_VENV=${JAXPRIV_VENV:-$(dirname "$scripts")/.venv-tpu}
bash "$scripts/host.sh" install
exec bash "$scripts/host.sh" run train "$@"
