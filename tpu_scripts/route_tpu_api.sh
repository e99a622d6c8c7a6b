# shellcheck shell=bash
# A slice as a queued resource of the Cloud TPU API. Sourced by pod.sh.

route_check() {
  require ACCELERATOR_TYPE
  [[ -n ${RUNTIME_VERSION:-} ]] && return
  case $ACCELERATOR_TYPE in
    v6e-*) RUNTIME_VERSION=v2-alpha-tpuv6e ;;
    v5p-*) RUNTIME_VERSION=v2-alpha-tpuv5 ;;
    v5litepod-*) RUNTIME_VERSION=v2-alpha-tpuv5-lite ;;
    v4-*) RUNTIME_VERSION=tpu-ubuntu2204-base ;;
    *) die "ACCELERATOR_TYPE is v4-N, v5litepod-N, v5p-N or v6e-N, unless you set RUNTIME_VERSION." ;;
  esac
}

route_create() {
  local flags=(--accelerator-type="$ACCELERATOR_TYPE" --runtime-version="$RUNTIME_VERSION")
  if [[ $SPOT == true ]]; then flags+=(--spot); fi
  cloud compute tpus queued-resources create "$SLICE" --node-id="$SLICE" --zone="$ZONE" "${flags[@]}"
}

# A listing tells a slice that is absent from a request that failed, which `describe` does not.
route_state() {
  local state
  state=$(cloud compute tpus queued-resources list --zone="$ZONE" \
    --filter="name~(^|/)$SLICE\$" --format='value(state.state)') || return
  case $state in
    '') echo absent ;;
    ACTIVE) echo ready ;;
    SUSPENDING | SUSPENDED | FAILED | DELETING) echo lost ;;
    *) echo pending ;;
  esac
}

# JAX finds the other hosts by itself here.
route_on_hosts() {
  cloud compute tpus tpu-vm ssh "$SLICE" --zone="$ZONE" --worker=all --command="$1"
}

route_delete() {
  local state
  state=$(slice_state) || return
  [[ $state == absent ]] ||
    cloud compute tpus queued-resources delete "$SLICE" --zone="$ZONE" --force
}
