"""Stands in for gcloud, and on the hosts for uv and jaxpriv. It records every call.

The cloud is the folder ``$CLOUD``: a bucket, a file for each resource, and a home for each host, in
which SSH commands really run. Each line of ``states`` is what one look at the slice shows before it
is ready. Each line of ``faults`` is ``KIND TEXT``, and meets the first call that contains the text,
or call number N if that is ``#N``:

    fail, lose     An error before the work, or after it.
    preempt        First takes the slice away.
    deny, down     A refusal, or an outage, of this call and of all later ones that it fits.
    flaky-fail, flaky-lose
                   Meets the first try of each such call.

The states and refusals follow cloud.google.com/tpu/docs/queued-resources.
"""

import fcntl
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import zlib
from pathlib import Path

CLOUD = Path(os.environ["CLOUD"])
HOSTS = ["host-a", "host-b"]
SLICES = ("queued-resources", "instance-groups")
DELETABLE = ("ACCEPTED", "WAITING_FOR_RESOURCES", "SUSPENDED", "FAILED")
UNAVAILABLE = "HTTPError 503: The service is currently unavailable."


def refuse(message):
    sys.exit(f"ERROR: (gcloud) {message}")


def lines_of(name):
    return (CLOUD / name).read_text().splitlines() if (CLOUD / name).exists() else []


def take_line(name, matches=lambda line: True):
    path = CLOUD / name
    with path.open("a+") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        lines = path.read_text().splitlines()
        found = next(filter(matches, lines), None)
        if found is not None:
            lines.remove(found)
            path.write_text("".join(f"{line}\n" for line in lines))
    return found


def local(place):
    return Path(place.replace("gs://", f"{CLOUD}/"))


def listed(value):
    """gcloud splits at commas, or at what a leading ^...^ holds."""
    own = re.match(r"\^([^^]+)\^", value)
    return value[own.end() :].split(own[1]) if own else value.split(",")


def selects(expression, resource):
    """Terms KEY~PATTERN joined by AND. Without quotes, a pattern ends at a parenthesis."""
    terms = [re.fullmatch(r'(\w+)~("[^"]*"|[^\s()"]+)', each) for each in expression.split(" AND ")]
    if not all(terms):
        refuse(f"Term operand expected in the filter expression [{expression}].")
    return all(re.search(term[2].strip('"'), resource[term[1]]) for term in terms)


def show(resources, flags):
    for resource in resources:
        if "--filter" not in flags or selects(flags["--filter"], resource):
            keys = re.fullmatch(r"value\((.*)\)", flags["--format"])[1].split(",")
            print("\t".join(resource[key] for key in keys))


def storage(flags, verb, *places):
    if verb == "buckets":
        if not local(places[1]).is_dir():
            refuse(f"{places[1]} not found: 404.")
        print("US-EAST5" if places[0] == "describe" else "".join(lines_of("policy")))
        return
    source, target = local(places[0]), local(places[-1])
    if not source.exists():
        refuse("One or more URLs matched no objects.")
    if verb == "rm":
        source.unlink()
    elif verb == "cp":
        target.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(source, target)
    elif verb == "rsync":
        excluded = listed(flags["--exclude"]) if "--exclude" in flags else []
        for file in filter(Path.is_file, source.rglob("*")):
            name = file.relative_to(source).as_posix()
            if not any(re.match(pattern, name) for pattern in excluded):
                (target / name).parent.mkdir(parents=True, exist_ok=True)
                shutil.copy(file, target / name)


def state(*, advance=False):
    """The slice's state, and the service's reason for it."""
    if (CLOUD / "preempted").exists():
        return "SUSPENDED", ""
    if advance:
        stays = any(line.startswith("FAILED") for line in lines_of("state"))
        (CLOUD / "state").write_text(lines_of("state")[0] if stays else take_line("states") or "")
    return "".join(lines_of("state") or ["ACTIVE"]).partition(" ")[::2]


def ssh(host, command):
    exists = any((CLOUD / "resources" / kind).exists() for kind in SLICES)
    if not exists or state()[0] != "ACTIVE":
        return 255
    home = CLOUD / "homes" / host
    home.mkdir(parents=True, exist_ok=True)
    environment = os.environ | {"HOME": str(home), "HOSTNAME": host}
    return subprocess.call(["bash", "-c", command], cwd=home, env=environment)


def compute(words, flags):
    if "ssh" in words:
        hosts = HOSTS if flags.get("--worker") == "all" else [words[-1]]
        sys.exit(max(ssh(host, flags["--command"]) for host in hosts))
    kind = words[words[0] == "tpus"]
    resource = CLOUD / "resources" / kind
    if "create" in words:
        if resource.exists():
            refuse("ALREADY_EXISTS: The resource already exists.")
        if kind == "instance-groups" and not (CLOUD / "resources/instance-templates").exists():
            refuse("The template was not found.")
        resource.parent.mkdir(exist_ok=True)
        resource.touch()
    elif "list" in words:
        look(kind, resource.exists(), flags)
    elif not resource.exists():
        refuse("NOT_FOUND: The resource was not found.")
    elif "list-instances" in words:
        now, reason = state(advance="instanceStatus" in flags["--format"])
        status = {"ACTIVE": "RUNNING", "SUSPENDED": "TERMINATED", "FAILED": ""}.get(now, "STAGING")
        facts = {"instanceStatus": status, "lastAttempt.errors.errors[].message": reason}
        show([{"instance.basename()": host, **facts} for host in reversed(HOSTS)], flags)
    else:
        delete(kind, flags)


def look(kind, exists, flags):
    """Other people's resources have names that start or end as ours does."""
    is_queued = kind == "queued-resources"
    now, reason = state(advance=is_queued and exists and flags["--format"].endswith(".state)"))
    prefix = "projects/p/locations/us-east5-b/queuedResources/" * is_queued
    facts = {"region": "regions/us-east5", "state.failedData.error.message": reason}
    names = {"my-jaxpriv-a": "ACTIVE", "jaxpriv-ab": "ACTIVE"} | (
        {"jaxpriv-a": now} if exists else {}
    )
    show([{"name": prefix + n, "state.state": each, **facts} for n, each in names.items()], flags)


def delete(kind, flags):
    if kind not in SLICES and (CLOUD / "resources/instance-groups").exists():
        refuse("The resource is already being used by a group.")
    allowed = DELETABLE + ("ACTIVE",) * ("--force" in flags)
    if kind == "queued-resources" and state()[0] not in allowed:
        refuse(f"FAILED_PRECONDITION: DeleteQueuedResource is not supported in {state()[0]}.")
    (CLOUD / "resources" / kind).unlink()
    if kind in SLICES:
        shutil.rmtree(CLOUD / "homes", ignore_errors=True)
        for name in ("preempted", "state"):
            (CLOUD / name).unlink(missing_ok=True)


def fault_of(call):
    number = sum('"program": "gcloud"' in line for line in lines_of("calls"))
    for line in lines_of("faults"):
        kind, _, text = line.partition(" ")
        is_reached = text[:1] == "#" and number >= int(text[1:])
        if text not in call and not is_reached:
            continue
        if kind in ("deny", "down"):
            return kind
        if kind.startswith("flaky-"):
            mark = CLOUD / f"met-{zlib.crc32((call + os.environ['HOME']).encode())}"
            was_met = mark.exists()
            mark.touch()
            return None if was_met else kind.removeprefix("flaky-")
        if take_line("faults", line.__eq__):
            return kind
    return None


def gcloud(arguments):
    fault = fault_of(" ".join(arguments))
    if fault in ("fail", "down", "deny"):
        refuse(
            "PERMISSION_DENIED: The caller has no permission." if fault == "deny" else UNAVAILABLE
        )
    if fault == "preempt":
        (CLOUD / "preempted").touch()
    words = [word for word in arguments if not word.startswith("--")]
    flags = dict(word.partition("=")[::2] for word in arguments if word.startswith("--"))
    try:
        storage(flags, *words[1:]) if words[0] == "storage" else compute(words[1:], flags)
    finally:
        if fault == "lose":
            refuse(UNAVAILABLE)


def uv(arguments):
    if arguments[0] == "venv":
        Path(arguments[-1], "bin").mkdir(parents=True, exist_ok=True)
        shutil.copy(CLOUD / "bin/jaxpriv", Path(arguments[-1], "bin"))
    else:
        assert Path(arguments[-1].removesuffix("[tpu]"), "jaxpriv/cli/__init__.py").is_file()


def jaxpriv(arguments):
    """Ends with the status on the next line of ``HOST.statuses``, or waits for a signal."""
    print("Training", flush=True)
    status = take_line(f"{os.environ.get('HOSTNAME')}.statuses") or "0"
    if status == "wait":
        signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))
        signal.alarm(120)
        signal.pause()
    if status == "0" and arguments[-1].startswith("gs://"):
        stages = (f"checkpoints/{stage}/0/weights" for stage in ("encoder", "defence", "model"))
        for file in map(local(arguments[-1]).joinpath, ("report.html", ".lock", *stages)):
            file.parent.mkdir(parents=True, exist_ok=True)
            file.touch()
    sys.exit(int(status))


if __name__ == "__main__":
    program, *arguments = sys.argv[1:]
    entry = {"program": program, "arguments": arguments}
    if program == "jaxpriv":
        entry["files"] = sorted(path.name for path in Path().iterdir())
        entry["place"] = [
            os.environ.get(f"JAXPRIV_{n}") for n in ("COORDINATOR", "HOSTS", "HOST_ID")
        ]
    with (CLOUD / "calls").open("a") as calls:
        calls.write(json.dumps(entry) + "\n")
    {"gcloud": gcloud, "uv": uv, "jaxpriv": jaxpriv}[program](arguments)
