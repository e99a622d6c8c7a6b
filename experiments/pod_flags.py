"""Checks every gcloud command and flag in tpu_scripts/ against the installed gcloud's own help.

    python experiments/pod_flags.py

It takes the calls from `pod.sh --dry-run`, and runs gcloud with nothing but --help.
"""

import collections
import itertools
import os
import re
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path

SCRIPTS = Path(__file__).parents[1] / "tpu_scripts"
SETTINGS = """NAME=a PROJECT=p ZONE=us-east5-b BUCKET=gs://b SPOT=true DATA=(/etc/hosts /etc)
ACCELERATOR_TYPE=v6e-16 MACHINE_TYPE=ct6e-standard-4t TOPOLOGY=4x4 HOSTS=4 ROUTE="""
OFFLINE = {
    "CLOUDSDK_CORE_CHECK_GCE_METADATA": "false",
    "CLOUDSDK_CORE_DISABLE_USAGE_REPORTING": "true",
    "CLOUDSDK_COMPONENT_MANAGER_DISABLE_UPDATE_CHECK": "true",
    "PAGER": "cat",
}
# Flags whose value is one of a list that the help gives.
CHOICES = re.compile(r"--(.*-(action|model|mode|policy|failure)|type|scopes)=[\w-]+")


def calls() -> list[list[str]]:
    # These two run only on the hosts or after a preemption, which a dry run does not meet.
    found = [["storage", "cp"], ["storage", "ls"]]
    with tempfile.TemporaryDirectory() as folder:
        for route in ("tpu-api", "compute"):
            Path(folder, "pod-settings.sh").write_text(SETTINGS + route)
            command = [SCRIPTS / "pod.sh", "--dry-run", "run"]
            said = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=True)
            found += map(shlex.split, re.findall(r"^\+ gcloud (.*)", said.stderr, re.MULTILINE))
    return found


def main() -> None:
    flags = collections.defaultdict(set)
    for words in calls():
        command = itertools.takewhile(re.compile(r"(?!jaxpriv)[a-z][a-z-]*").fullmatch, words)
        flags[tuple(command)] |= {word for word in words if word.startswith("--")}
    wrong = 0
    for command, used in sorted(flags.items()):
        shown = subprocess.check_output(
            ["gcloud", *command, "--help"], env=os.environ | OFFLINE, text=True
        )
        text = re.sub(r"\x1b\[[\d;]*m", "", shown)
        needed = {flag.partition("=")[0] for flag in used}
        needed |= {flag.partition("=")[2] for flag in used if CHOICES.fullmatch(flag)}
        # The help lists only one form of a switch.
        patterns = {word: word.replace("--no-", "--(no-)?") for word in needed}
        unknown = [
            w for w, p in patterns.items() if not re.search(rf"(?<![\w-]){p}(?![\w-])", text)
        ]
        wrong += len(unknown)
        print(f"gcloud {' '.join(command)}: {len(needed)} checked, unknown: {unknown or 'none'}")
    sys.exit(bool(wrong))


if __name__ == "__main__":
    main()
