# shellcheck shell=bash
# A slice as a queued resource of the Cloud TPU API. Sourced by pod.sh.

route_check() {
  require ACCELERATOR_TYPE
  [[ -n ${RUNTIME_VERSION:-} ]] && return 0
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
  # A request that nobody waits for any longer must not be granted and billed.
  flags+=(--valid-until-duration="$((WAIT_MINUTES + 5))m")
  if [[ $SPOT == true ]]; then flags+=(--spot); fi
  cloud compute tpus queued-resources create "$SLICE" --node-id="$SLICE" --zone="$ZONE" "${flags[@]}"
}

# A listing tells a slice that is absent from a request that failed, which `describe` does not.
queued() {
  cloud compute tpus queued-resources list --zone="$ZONE" --filter="name~\"(^|/)$SLICE\$\"" \
    --format="value($1)"
}

route_refusal() { queued state.failedData.error.message; }

route_state() {
  local state
  state=$(queued state.state) || return
  case $state in
    '') echo absent ;;
    ACTIVE) echo ready ;;
    SUSPENDING | SUSPENDED | FAILED | DELETING) echo lost ;;
    *) echo pending ;;
  esac
}

# JAX finds the other hosts by itself here.
route_on_hosts() {
  cloud_once compute tpus tpu-vm ssh "$SLICE" --zone="$ZONE" --worker=all --command="$1"
}

# The service refuses while the request is changing state, which can take hours.
route_delete() {
  local state poll failures=0
  for ((poll = 0; poll <= DELETE_POLLS; poll++)); do
    state=$(queued state.state && pretend ACTIVE) || return
    case $state in
      '') return 0 ;;
      CREATING | PROVISIONING | SUSPENDING | DELETING)
        say "$SLICE is $state, and cannot be deleted until that ends."
        ;;
      *)
        cloud_once compute tpus queued-resources delete "$SLICE" --zone="$ZONE" --force && return 0
        ((++failures < ATTEMPTS)) || break
        ;;
    esac
    pause
  done
  return "$PASSING"
}
