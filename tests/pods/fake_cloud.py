"""Stands in for gcloud, and on the hosts for uv and jaxpriv. It records every call.

The cloud is the folder ``$CLOUD``: a bucket, a file for each resource, and a home for each host, in
which SSH commands really run. Each line of ``faults`` is used once, by the first call that contains
its text: ``fail TEXT`` fails that call, and ``preempt TEXT`` first takes the slice away.
"""

import fcntl
import json
import os
import re
import shutil
import signal
import subprocess
import sys
from pathlib import Path

CLOUD = Path(os.environ["CLOUD"])
HOSTS = ["host-a", "host-b"]
SLICES = ("queued-resources", "instance-groups")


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


def storage(verb, *places):
    if verb == "buckets":
        if not local(places[1]).is_dir():
            sys.exit("404")
        policy = CLOUD / "policy"
        print("US-EAST5" if places[0] == "describe" else policy.exists() and policy.read_text())
        return
    source, target = local(places[0]), local(places[-1])
    if not source.exists():
        sys.exit("No such object.")
    if verb == "rm":
        source.unlink()
    elif verb == "cp":
        target.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(source, target)
    elif verb == "rsync":
        target.mkdir(parents=True, exist_ok=True)
        subprocess.check_call(["cp", "-R", f"{source}/.", target])


def ssh(host, command):
    if (CLOUD / "preempted").exists():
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
    resource, preempted = CLOUD / "resources" / kind, (CLOUD / "preempted").exists()
    if "create" in words:
        resource.parent.mkdir(exist_ok=True)
        resource.touch(exist_ok=False)
    elif "delete" in words:
        if kind not in SLICES and (CLOUD / "resources/instance-groups").exists():
            sys.exit("It is in use.")
        resource.unlink()
        if kind in SLICES:
            shutil.rmtree(CLOUD / "homes", ignore_errors=True)
            (CLOUD / "preempted").unlink(missing_ok=True)
    elif "list-instances" in words:
        waiting = take_line("waits")
        for host in reversed(HOSTS):
            print(f"{host}\t{'TERMINATED' if preempted else 'STAGING' if waiting else 'RUNNING'}")
    elif resource.exists() and kind == "queued-resources":
        assert re.search(flags["--filter"][len("name~") :], "projects/p/queuedResources/jaxpriv-a")
        print("SUSPENDED" if preempted else "ACCEPTED" if take_line("waits") else "ACTIVE")
    elif resource.exists():
        print("jaxpriv-a")


def gcloud(arguments):
    call = " ".join(arguments)
    fault = take_line("faults", lambda line: line.partition(" ")[2] in call) or ""
    if fault.startswith("fail"):
        sys.exit("The service failed.")
    if fault:
        (CLOUD / "preempted").touch()
    words = [word for word in arguments if not word.startswith("--")]
    flags = dict(word.partition("=")[::2] for word in arguments if word.startswith("--"))
    storage(*words[1:]) if words[0] == "storage" else compute(words[1:], flags)


def uv(arguments):
    if arguments[0] == "venv":
        Path(arguments[-1], "bin").mkdir(parents=True, exist_ok=True)
        shutil.copy(CLOUD / "bin/jaxpriv", Path(arguments[-1], "bin"))
    else:
        assert Path(arguments[-1].removesuffix("[tpu]"), "jaxpriv/cli/train.py").is_file()


def jaxpriv(arguments):
    """Ends with the status on the next line of ``HOST.statuses``, or waits for a signal."""
    print("Training", flush=True)
    status = take_line(f"{os.environ.get('HOSTNAME')}.statuses") or "0"
    if status == "wait":
        signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))
        signal.alarm(120)
        signal.pause()
    if status == "0" and arguments[-1].startswith("gs://"):
        local(arguments[-1]).mkdir(parents=True, exist_ok=True)
        (local(arguments[-1]) / "report.html").touch()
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
