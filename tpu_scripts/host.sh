#!/usr/bin/env bash
# What pod.sh does on each host of a slice. It works in the folder above the checkout.
set -euo pipefail

checkout=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
home=$(dirname "$checkout")
environment=${JAXPRIV_VENV:-$home/venv}

# uv brings a Python of its own, since a VM's may be too old.
install() {
  PATH=$PATH:$environment-uv/bin
  if ! command -v uv >/dev/null; then
    if ! python3 -m pip --version >/dev/null 2>&1; then
      sudo apt-get -qq -o DPkg::Lock::Timeout=300 update
      sudo apt-get -qq -o DPkg::Lock::Timeout=300 install python3-pip
    fi
    python3 -m pip install --quiet --target "$environment-uv" uv
  fi
  uv venv --quiet --allow-existing --python 3.14 "$environment"
  uv pip install --quiet --python "$environment" --reinstall-package jaxpriv "${checkout}[tpu]"
}

# Without this setting, JAX would fall back to the CPU if it found no TPU.
run() {
  JAX_PLATFORMS=tpu,cpu PYTHONUNBUFFERED=1 exec "$environment/bin/jaxpriv" "$@"
}

# The job holds a lock while it lives, so a repeated SSH command cannot start a second one.
start() {
  exec 9>"$home/lock"
  flock --wait 2 9 || { echo "A job is running on $HOSTNAME already." && return; }
  rm -f "$home/status"
  mkdir -p "$home/data"
  setsid nohup bash "$checkout/tpu_scripts/host.sh" job "$@" </dev/null >>"$home/log" 2>&1 &
}

oom_kills() { grep -s oom_kill /proc/vmstat || true; }

job() {
  local store=$1 status=0 kills
  shift
  kills=$(oom_kills)
  cd "$home/data"
  run "$@" &
  echo $! >"$home/pid"
  wait $! || status=$?
  rm "$home/pid"
  # The kernel ends a job that runs out of memory with SIGKILL, and would end the next one too.
  if ((status == 137)) && [[ $(oom_kills) != "$kills" ]]; then
    echo "Error: The host ran out of memory." && status=4
  fi
  echo "$status" >"$home/status"
  upload "$home/log" "$store/logs/$HOSTNAME.log" || true
  if [[ -f bench.json ]]; then upload bench.json "$store/logs/bench.json" && rm bench.json; fi
}

upload() {
  for _ in 1 2 3; do gcloud storage cp "$@" >/dev/null 2>&1 && return; done
}

is_running() { ! flock --nonblock --shared "$home/lock" true; }

state() {
  local state=idle
  if is_running; then
    state=running
  elif [[ -f $home/status ]]; then
    state=exit-$(<"$home/status")
  fi
  echo "job $state on $HOSTNAME: $(tail -n 1 "$home/log" 2>/dev/null | tr -cd '[:print:]')"
}

# SIGTERM has the run save and leave.
stop() {
  if is_running && [[ -f $home/pid ]]; then kill -TERM "$(<"$home/pid")" || true; fi
  flock --wait 300 --shared "$home/lock" true
}

# Follows the log until the job ends.
logs() {
  local follow=()
  if is_running && [[ -f $home/pid ]]; then follow=(--follow --pid "$(<"$home/pid")"); fi
  tail -n 40 "${follow[@]}" "$home/log" | sed -u "s/^/$HOSTNAME: /"
}

case ${1:-} in
  install | run | start | job | state | stop | logs) "$@" ;;
  *) echo "Use pod.sh, which calls this script." >&2 && exit 2 ;;
esac
