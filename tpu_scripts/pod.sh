#!/usr/bin/env bash
# Trains on a TPU slice, from your own machine. No real project or TPU has run this script.
set -euo pipefail

usage() {
  cat <<'END'
Usage: pod.sh [--settings FILE] [--dry-run] COMMAND

  run       All of check, stage, create, install, launch, watch, delete and fetch
  rehearse N [ARGUMENTS]
            Train in N local processes, for free; or run `jaxpriv ARGUMENTS` in them

  check     Test the settings and the bucket
  stage     Upload the data
  create    Request the slice, and wait for it
  install   Put Python, this checkout and the data on every host
  launch    Start or resume training, detached
  bench     Start `jaxpriv bench`, detached
  status    Show the slice and each host's job
  logs      Follow the hosts' logs
  watch     Wait for training to end, and relaunch it after a preemption or a crash
  stop      Have training save and leave; the slice stays
  fetch     Download the model, the report and the logs
  delete    Delete the slice; the bucket's files stay

The settings are in ./pod-settings.sh by default; start from tpu_scripts/settings.example.sh.
--dry-run prints the commands and runs none.
END
}

scripts=$(cd "$(dirname "${BASH_SOURCE[0]}")" && pwd)
settings=pod-settings.sh dry_run=false assumed_state=ready
may_be_billed=false delete_on_failure=false is_launched=true
ATTEMPTS=10
# As jaxpriv's: bad input, a fault that will pass, and one that will recur.
BAD_INPUT=2 PASSING=3 RECURRING=4
NOT_THERE=5 # Of `cloud` alone.

say() { printf '%s\n' "$*" >&2; }
fail() { say "Error: ${*:2}" && exit "$1"; }
die() { fail "$BAD_INPUT" "$@"; }

# The arguments as one line that a shell splits into the same words.
quoted() {
  local line
  printf -v line '%q ' "$@"
  printf '%s' "${line% }"
}

perform() { if $dry_run; then say "+ $(quoted "$@")"; else "$@"; fi; }
cloud_once() { perform gcloud "$@" --project="$PROJECT" --quiet; }
# The answer that a dry run assumes.
pretend() { if $dry_run; then printf '%s\n' "$1"; fi; }
pause() { $dry_run || sleep "$POLL_SECONDS"; }

# The status for an error of the cloud's. Whatever is not known to last is taken to pass.
kind_of() {
  # gcloud advises a new login even when only the network kept it from refreshing its token.
  if grep -qiE 'rate.?limit|per (minute|second)|ConnectionPool|TransportError' <<<"$1"; then
    echo "$PASSING"
  elif grep -qi quota <<<"$1"; then
    echo "$RECURRING"
  elif grep -qiE 'not.?found|matched no objects|no such object|\b404\b' <<<"$1"; then
    echo "$NOT_THERE"
  elif grep -qiE 'permission|denied|invalid|unrecognized|expression|auth login|\b40[013]\b' <<<"$1"; then
    echo "$BAD_INPUT"
  else
    echo "$PASSING"
  fi
}

# Runs gcloud, and again after a fault that may pass. An attempt whose reply was lost may have worked.
# Within a trap, a bare `return` would give the status from before it.
cloud() {
  if $dry_run; then cloud_once "$@" && return 0; fi
  local attempt status files
  files=$(mktemp -d "$scratch/XXXXXX")
  for ((attempt = 1; ; attempt++)); do
    if cloud_once "$@" 2>&1 >"$files/out" | tee "$files/error" >&2; then
      cat "$files/out" && return 0
    fi
    # The names of the user's own files and of the slice say nothing about the fault.
    status=$(kind_of "$(sed -n '/^ERROR/h;/^ERROR/!H;${x;p;}' "$files/error" |
      sed -E "s#(gs|file)://[^ ]*|$SLICE|$PROJECT##g")")
    if [[ " $* " == *' create '* ]] && grep -qiE 'already.exists' "$files/error"; then return 0; fi
    if [[ " $* " =~ \ (delete|rm)\  ]] && ((status == NOT_THERE)); then return 0; fi
    ((status == PASSING && attempt < ATTEMPTS)) || return "$status"
    pause
  done
}

require() {
  local setting
  for setting; do [[ -n ${!setting:-} ]] || die "$settings must set $setting."; done
}

read_settings() {
  [[ -f $settings ]] || die "$settings is missing. Copy $scripts/settings.example.sh there."
  # Common names, which must not come from the environment.
  NAME='' PROJECT='' ZONE='' BUCKET='' HOSTS=''
  SPOT=false ROUTE=tpu-api DATA=() TRAIN=()
  WAIT_MINUTES=120 MAX_RELAUNCHES=20 POLL_SECONDS=30 DELETE_POLLS=480 RESULTS=runs
  # shellcheck source=/dev/null
  source "$(dirname "$settings")/$(basename "$settings")"
  require NAME
  [[ $NAME =~ ^[a-z]([-a-z0-9]{0,38}[a-z0-9])?$ ]] ||
    die "NAME takes up to 40 lower-case letters, digits and inner hyphens; got $NAME."
  local word
  for word in ${TRAIN[@]+"${TRAIN[@]}"}; do
    [[ $word != --out && $word != --out=* ]] || die "Leave --out out of TRAIN: NAME decides it."
    [[ $word != --*' '--* ]] || die "TRAIN is an array of words, as in TRAIN=(--target Male)."
  done
}

read_cloud_settings() {
  require PROJECT ZONE BUCKET
  BUCKET=${BUCKET%/}
  [[ $BUCKET =~ ^gs://[a-z0-9._-]+$ ]] || die "BUCKET is gs://NAME, with no folder; got $BUCKET."
  [[ $ZONE =~ ^[a-z]+-[a-z0-9]+-[a-z0-9]+$ ]] || die "ZONE is a name like us-east5-b; got $ZONE."
  [[ $SPOT == true || $SPOT == false ]] || die "SPOT is true or false; got $SPOT."
  [[ $WAIT_MINUTES:$MAX_RELAUNCHES:$DELETE_POLLS =~ ^[0-9]+:[0-9]+:[0-9]+$ ]] ||
    die "WAIT_MINUTES, MAX_RELAUNCHES and DELETE_POLLS are whole numbers."
  # The prefix keeps `delete` away from machines that something else has made.
  SLICE=jaxpriv-$NAME STORE=$BUCKET/$NAME REGION=${ZONE%-*}
  # shellcheck source-path=SCRIPTDIR
  case $ROUTE in
    tpu-api) source "$scripts/route_tpu_api.sh" ;;
    compute) source "$scripts/route_compute.sh" ;;
    *) die "ROUTE is tpu-api or compute; got $ROUTE." ;;
  esac
  route_check
  $dry_run || command -v gcloud >/dev/null || die "gcloud is not installed."
}

check_data() {
  local path names=/
  for path in ${DATA[@]+"${DATA[@]}"}; do
    [[ -e $path ]] || die "$path, in DATA, is missing."
    [[ $path != *[][*?]* ]] || die "gcloud would read $path as a pattern. Rename it."
    [[ $names != */"$(name_of "$path")"/* ]] || die "DATA has two of $(name_of "$path")."
    names+=$(name_of "$path")/
  done
}

absolute() {
  if [[ -d $1 ]]; then (cd -- "$1" && pwd); else echo "$(absolute "$(dirname -- "$1")")/${1##*/}"; fi
}
name_of() { basename "$(absolute "$1")"; }

# absent, pending, ready or lost. It fails if the cloud does not answer.
slice_state() {
  if $dry_run; then route_state >/dev/null && echo "$assumed_state"; else route_state; fi
}

# Runs a shell command, which may be repeated without harm, on every host until it works there.
surely_on_hosts() {
  local attempt
  for ((attempt = 1; ; attempt++)); do
    route_on_hosts "$1" && return 0
    [[ $(slice_state) == ready ]] || return "$PASSING"
    ((attempt < ATTEMPTS)) || return "$BAD_INPUT"
    pause
  done
}

# Runs a command of host.sh on every host at once.
on_hosts() { surely_on_hosts "$(quoted bash "$SLICE/code/tpu_scripts/host.sh" "$@")"; }

# running, idle, interrupted, or the exit status of a job that has come to its own end.
job_state() {
  local lines
  lines=$(route_on_hosts "if [ -d $SLICE/code ]; then bash $SLICE/code/tpu_scripts/host.sh state;
    else echo job idle on a new host; fi" && pretend "job exit-0 on every host") || return
  lines=$(grep '^job ' <<<"$lines") || return
  $dry_run || say "$lines"
  case $(cut -d ' ' -f 2 <<<"$lines" | sort -u | tr '\n' ' ') in
    *running*) echo running ;;
    *'exit-70 '*) echo 70 ;; # A fault of jaxpriv's own.
    *'exit-4 '*) echo "$RECURRING" ;;
    *'exit-2 '*) echo "$BAD_INPUT" ;;
    *'exit-1 '*) echo 1 ;;
    'exit-0 ') echo 0 ;;
    'idle ') echo idle ;;
    *) echo interrupted ;;
  esac
}

sure_job_state() {
  local attempt
  for ((attempt = 1; attempt < ATTEMPTS; attempt++)); do
    job_state && return 0
    pause
  done
  job_state
}

check() {
  check_data
  local location policy
  location=$(cloud storage buckets describe "$BUCKET" --format='value(location)' &&
    pretend "$REGION") ||
    die "$BUCKET cannot be reached. To make it: gcloud storage buckets create $BUCKET" \
      "--project=$PROJECT --location=$REGION"
  [[ $(tr '[:upper:]' '[:lower:]' <<<"$location") == "$REGION" ]] ||
    say "Warning: $BUCKET is in $location, not $REGION. Traffic between them may be billed."
  policy=$(cloud storage buckets get-iam-policy "$BUCKET" --format=json) ||
    say "Warning: whether $BUCKET is public could not be checked."
  [[ ! $policy =~ \"all(Authenticated)?Users\" ]] ||
    die "$BUCKET is public, and would publish the data and the model."
  { cloud storage cp "$scratch/empty" "$STORE/probe" && cloud storage rm "$STORE/probe"; } ||
    die "You cannot write to $BUCKET."
}

stage() {
  check_data
  local path
  for path in ${DATA[@]+"${DATA[@]}"}; do
    if [[ -d $path ]]; then
      cloud storage rsync "$(absolute "$path")" "$STORE/data/$(name_of "$path")" --recursive \
        --no-ignore-symlinks --delete-unmatched-destination-objects
    else
      cloud storage cp "$(absolute "$path")" "$STORE/data/$(name_of "$path")"
    fi
  done
}

# Ends the script if the cloud has refused the slice for a reason that another request would meet.
stop_if_refused() {
  local reason
  reason=$(route_refusal) && [[ -n $reason ]] || return 0
  say "The cloud says: $reason"
  (($(kind_of "${reason//$SLICE/}") == PASSING)) || fail "$RECURRING" "$SLICE was refused."
}

create() {
  local state deadline=$((SECONDS + 60 * WAIT_MINUTES)) failures=0
  state=$(slice_state)
  may_be_billed=true
  if [[ $state == lost ]]; then route_delete; fi
  if [[ $state == lost || $state == absent ]]; then route_create; fi
  assumed_state=ready
  # A slice is ready a little before its SSH servers are.
  until state=$(slice_state || echo unknown) && [[ $state == ready ]] && route_on_hosts true; do
    stop_if_refused
    [[ $state != lost && $state != absent ]] || fail "$PASSING" "$SLICE was refused or preempted."
    [[ $state == pending ]] || ((++failures < ATTEMPTS)) || fail "$PASSING" "$SLICE does not answer."
    ((SECONDS < deadline)) || die "$SLICE was not granted within $WAIT_MINUTES minutes."
    say "Waiting for $SLICE ($state)."
    pause
  done
}

# A relaunch takes the checkout from the bucket, so later edits do not reach a run under way.
upload_checkout() {
  perform tar -czf "$scratch/code.tar.gz" -C "$scripts/.." --exclude=__pycache__ \
    pyproject.toml README.md LICENSE jaxpriv tpu_scripts/host.sh
  cloud storage cp "$scratch/code.tar.gz" "$STORE/code.tar.gz"
}

install() {
  # The hosts reach the bucket as the project's service account, not as you.
  local steps="storage() { gcloud storage \"\$@\" || gcloud storage \"\$@\"; }
    mkdir -p $SLICE/data && cd $SLICE && date >probe &&
    storage cp probe $STORE/logs/\$HOSTNAME.installed &&
    storage cp $STORE/code.tar.gz code.tar.gz &&
    rm -rf code && mkdir code && tar -xzf code.tar.gz -C code &&
    bash code/tpu_scripts/host.sh install"
  if [[ -n ${DATA[*]:-} ]]; then
    steps+=" && storage rsync $STORE/data data --recursive"
    steps+=" --delete-unmatched-destination-objects"
  fi
  surely_on_hosts "$steps" && return 0
  if (($? == PASSING)) || ! cloud storage ls "$STORE/code.tar.gz" >/dev/null; then
    fail "$PASSING" "The installation was cut off."
  fi
  die "The installation failed. If access was denied, give the project's Compute Engine" \
    "service account the role roles/storage.objectAdmin on $BUCKET."
}

require_no_job() {
  local state
  state=$(sure_job_state)
  [[ $state != running ]] || die "A job is running on $SLICE. Wait for it, or use stop."
}

# `stop` and `delete` remove this mark, so that a `watch` elsewhere does not undo them.
mark_wanted() { cloud storage cp "$scratch/empty" "$STORE/wanted"; }
# A bucket that does not answer has not said stop.
is_wanted() { cloud storage ls "$STORE/wanted" >/dev/null || (($? == PASSING)); }
unmark_wanted() { mark_wanted && cloud storage rm "$STORE/wanted"; }

launch() { on_hosts start "$STORE" train ${TRAIN[@]+"${TRAIN[@]}"} --out "$STORE/run"; }

# From any state to a running job. After a preemption or an outage, `watch` tries again.
bring_up() {
  local status
  may_be_billed=true
  # Within `if` or `||`, a failing step would not end the others.
  set +e
  (
    set -e
    create
    install
    launch
  )
  status=$?
  set -e
  assumed_state=ready is_launched=true
  ((status == 0)) || is_launched=false
  case $status in
    0 | "$PASSING") ;;
    "$RECURRING") exit "$status" ;;
    *) [[ $(slice_state) == lost ]] || exit "$status" ;;
  esac
}

# Leaves the exit status of training in `outcome`.
watch() {
  local state relaunches=0 failures=0
  while true; do
    state=$(slice_state) || state=unknown
    if [[ $state == ready ]]; then state=$(job_state) || state=unknown; fi
    [[ $state == unknown ]] || failures=0
    if [[ $state == running ]]; then is_launched=true; fi
    if [[ $state == [0-9]* ]] && ! $is_launched; then state=idle; fi # That was an earlier job.
    case $state in
      0 | 1 | 2 | 4 | 70) outcome=$state && return ;;
      running) ;;
      unknown) ((++failures < ATTEMPTS)) || fail "$PASSING" "$SLICE does not answer." ;;
      *)
        [[ $state != absent ]] || $delete_on_failure || # Only `run` makes a slice unasked.
          { may_be_billed=false && die "There is no slice $SLICE."; }
        is_wanted || { delete_on_failure=false && die "Training is stopped, or was never launched."; }
        ((++relaunches <= MAX_RELAUNCHES)) || fail "$PASSING" "Gave up after $MAX_RELAUNCHES relaunches."
        say "Relaunching ($state), $relaunches of at most $MAX_RELAUNCHES."
        bring_up
        ;;
    esac
    pause
  done
}

# Into a new folder, so that no earlier model is overwritten.
fetch() {
  local folder status=0
  folder=$RESULTS/$NAME-$(date +%Y%m%d-%H%M%S)
  [[ $folder == /* ]] || folder=$PWD/$folder
  perform mkdir -p "$RESULTS"
  perform mkdir -m 700 "$folder" "$folder/logs"
  cloud storage rsync "$STORE/logs" "$folder/logs" --recursive || status=$?
  cloud storage rsync "$STORE/run" "$folder" --recursive \
    --exclude='checkpoints/(encoder|defence|flow)/,\.lock$' || status=$?
  say "Fetched into $folder."
  return "$status"
}

delete() {
  may_be_billed=true
  unmark_wanted || true # The slice must go even if the bucket has.
  route_delete || return
  assumed_state=absent
  [[ $(slice_state) == absent ]] || return
  may_be_billed=false
  say "$SLICE is gone. The files in $STORE stay, and are billed until you remove them:"
  say "  gcloud storage rm --recursive $STORE"
}

run() {
  local state
  assumed_state=absent
  check
  state=$(slice_state)
  if [[ $state != absent ]]; then may_be_billed=true; fi
  if [[ $state == ready ]]; then state=$(sure_job_state); fi
  if [[ $state != running ]]; then
    stage
    upload_checkout
    mark_wanted
    delete_on_failure=true
    bring_up
  fi
  delete_on_failure=true
  watch
  delete_on_failure=false
  delete || say "Error: $SLICE could not be deleted."
  fetch || ((outcome)) || outcome=$PASSING
  if $may_be_billed && ((outcome == 0)); then outcome=$PASSING; fi
}

rehearse() {
  local hosts=${1:-} port host path processes=() status
  [[ $hosts =~ ^[1-9][0-9]?$ ]] || die "rehearse takes a number of processes, such as 2."
  shift
  if (($# == 0)); then
    read_settings
    check_data
    [[ $RESULTS == /* ]] || RESULTS=$PWD/$RESULTS
    set -- train ${TRAIN[@]+"${TRAIN[@]}"} --out "$RESULTS/$NAME-rehearsal"
    mkdir "$scratch/data"
    for path in ${DATA[@]+"${DATA[@]}"}; do ln -s "$(absolute "$path")" "$scratch/data/"; done
    cd "$scratch/data"
  fi
  port=$(python3 -c 'import socket; print(socket.create_server(("127.0.0.1", 0)).getsockname()[1])')
  # In groups of their own the processes get one signal, from here, and not the terminal's too.
  set -m
  trap 'kill -TERM "${processes[@]}" 2>/dev/null || true' INT TERM HUP
  for ((host = 0; host < hosts; host++)); do
    local command=(env JAX_PLATFORMS=cpu JAXPRIV_COORDINATOR="127.0.0.1:$port"
      JAXPRIV_HOSTS="$hosts" JAXPRIV_HOST_ID="$host" jaxpriv "$@")
    if $dry_run; then perform "${command[@]}" & else "${command[@]}" </dev/null & fi
    processes+=($!)
  done
  set +m
  for host in "${processes[@]}"; do
    # A signal ends `wait` before the process.
    while status=0 && { wait "$host" || status=$?; } && kill -0 "$host" 2>/dev/null; do :; done
    ((outcome)) || outcome=$status
  done
}

say_billing() {
  say "BILLING: $SLICE in $ZONE may exist or be granted later, and costs money until you run:"
  say "  $(quoted "$0" --settings "$settings" delete)"
}

on_exit() {
  local status=$?
  set +e
  # gcloud fails with 1, which is kept for a run that did not pass.
  if ((status == 1 && outcome == 0 || status == NOT_THERE)); then status=$BAD_INPUT; fi
  if ((status)) && $delete_on_failure; then
    trap 'say_billing; exit 130' INT TERM HUP # Deleting can take long.
    say "Deleting $SLICE. Run the same command to go on from the last checkpoint."
    delete
  fi
  if $may_be_billed && ! $dry_run; then say_billing; fi
  rm -rf "$scratch"
  exit "$status"
}

words=()
while (($#)); do
  case $1 in
    --settings) (($# > 1)) || die "--settings takes a file."; settings=$2; shift ;;
    --settings=*) settings=${1#*=} ;;
    --dry-run) dry_run=true ;;
    -h | --help) usage && exit ;;
    *) words+=("$1") ;;
  esac
  shift
done
((${#words[@]})) || { usage >&2 && exit 2; }
set -- "${words[@]}"

outcome=0
scratch=$(mktemp -d)
touch "$scratch/empty"
trap on_exit EXIT
# Someone who interrupts is there to read the notice, and may want training to go on.
trap 'delete_on_failure=false; exit 130' INT
trap 'delete_on_failure=false; exit 143' TERM HUP

if [[ $1 == rehearse ]]; then
  "$@"
  exit "$outcome"
fi
(($# == 1)) || die "One command at a time; got $*."
read_settings
read_cloud_settings
case $1 in install | launch | bench | status | logs | watch | stop) may_be_billed=true ;; esac
case $1 in
  run) run; exit "$outcome" ;;
  watch) watch; exit "$outcome" ;;
  check | stage | fetch | delete) "$1" ;;
  create) assumed_state=absent; check; create ;;
  install) require_no_job; upload_checkout; install ;;
  launch) require_no_job; mark_wanted; launch ;;
  bench) require_no_job; unmark_wanted; on_hosts start "$STORE" bench --json bench.json ;;
  logs) route_on_hosts "bash $SLICE/code/tpu_scripts/host.sh logs" ;;
  stop) unmark_wanted; on_hosts stop ;;
  status)
    state=$(slice_state)
    say "$SLICE is $state."
    if [[ $state == absent ]]; then may_be_billed=false; fi
    if [[ $state == ready ]]; then sure_job_state >/dev/null; fi
    ;;
  *) die "There is no command $1. See --help." ;;
esac
