# shellcheck shell=bash
# A slice as a managed instance group of Compute Engine. Sourced by pod.sh.

: "${IMAGE_FAMILY:=ubuntu-accel-2204-amd64-tpu-v5e-v5p-v6e}" "${DISK_SIZE:=200GB}"
COORDINATOR_PORT=8476

route_check() {
  require MACHINE_TYPE TOPOLOGY HOSTS
  [[ $HOSTS =~ ^[1-9][0-9]*$ ]] || die "HOSTS is the number of machines in the slice; got $HOSTS."
}

route_create() {
  route_delete # What an earlier attempt left would be in the way.
  local machine=(--machine-type="$MACHINE_TYPE" --maintenance-policy=TERMINATE)
  local group=(--size="$HOSTS" --default-action-on-vm-failure=do-nothing)
  if [[ $SPOT == true ]]; then
    machine+=(--provisioning-model=SPOT --instance-termination-action=STOP)
  fi
  # The default scopes cannot write to a bucket.
  cloud compute instance-templates create "$SLICE" "${machine[@]}" --scopes=cloud-platform \
    --image-project=ubuntu-os-accelerator-images --image-family="$IMAGE_FAMILY" \
    --boot-disk-size="$DISK_SIZE"
  if ((HOSTS > 1)); then
    cloud compute resource-policies create workload-policy "$SLICE" --region="$REGION" \
      --type=HIGH_THROUGHPUT --accelerator-topology="$TOPOLOGY"
    group+=(--target-size-policy-mode=bulk
      --workload-policy="projects/$PROJECT/regions/$REGION/resourcePolicies/$SLICE")
  fi
  cloud compute instance-groups managed create "$SLICE" --zone="$ZONE" --template="$SLICE" \
    "${group[@]}"
}

# listed FILTER ARGUMENTS: prints the slice's name if `gcloud compute ARGUMENTS` lists it.
listed() {
  cloud compute "${@:2}" --filter="name~^$SLICE\$${1:+ AND $1}" --format='value(name)' || return
  pretend "$SLICE"
}

# Prints a line for each machine: its name and its status.
machines() {
  cloud compute instance-groups managed list-instances "$SLICE" --zone="$ZONE" \
    --format='value(instance.basename(),instanceStatus)' | sort || return
  pretend "EACH_HOST RUNNING"
}

route_refusal() {
  cloud compute instance-groups managed list-instances "$SLICE" --zone="$ZONE" \
    --format='value(lastAttempt.errors.errors[].message)' | sort -u | sed '/^$/d'
}

route_state() {
  local group found
  group=$(listed '' instance-groups managed list --zones="$ZONE") || return
  [[ -n $group ]] || { echo absent && return 0; }
  found=$(machines) || return
  if [[ $found =~ STOPP|TERMINATED|SUSPEND ]]; then
    echo lost
  elif (($(grep -c RUNNING <<<"$found") == HOSTS)); then
    echo ready
  else
    echo pending
  fi
}

route_on_hosts() {
  local found name first='' jobs=() job status=0
  found=$(machines) || return
  [[ -n $found ]] || return 1
  while read -r name _; do
    : "${first:=$name}"
    local place="JAXPRIV_COORDINATOR=$first:$COORDINATOR_PORT JAXPRIV_HOSTS=$HOSTS"
    cloud_once compute ssh "$name" --zone="$ZONE" \
      --command="export $place JAXPRIV_HOST_ID=${#jobs[@]}; $1" </dev/null &
    jobs+=($!)
    # The first connection makes the SSH key, which several at once would each try to.
    if [[ $1 == true && $name == "$first" ]]; then wait $! || return; fi
  done <<<"$found"
  for job in "${jobs[@]}"; do wait "$job" || status=$?; done
  return "$status"
}

# The group first, since it uses the other two.
route_delete() {
  local found
  found=$(listed '' instance-groups managed list --zones="$ZONE") || return
  [[ -z $found ]] || cloud compute instance-groups managed delete "$SLICE" --zone="$ZONE" || return
  found=$(listed "region~$REGION\$" resource-policies list) || return
  [[ -z $found ]] || cloud compute resource-policies delete "$SLICE" --region="$REGION" || return
  found=$(listed '' instance-templates list) || return
  [[ -z $found ]] || cloud compute instance-templates delete "$SLICE"
}
