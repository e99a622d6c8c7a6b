"""Runs tpu_scripts/pod.sh against fake_cloud.py."""

import json
import os
import shlex
import subprocess
import sys
from pathlib import Path

SCRIPTS = Path(__file__).parents[2] / "tpu_scripts"
AWKWARD = ["--target", 'it\'s a $(touch gotcha) `b` "c"; *', "--private", "é\nf", "--group", ""]
SETTINGS = f"""
NAME=a PROJECT=p ZONE=us-east5-b BUCKET=gs://bucket SPOT=true POLL_SECONDS=0.02
ACCELERATOR_TYPE=v6e-8 MACHINE_TYPE=ct6e-standard-4t TOPOLOGY=2x4 HOSTS=2
DATA=("my photos/" labels.csv) TRAIN=({shlex.join(AWKWARD)})
"""


class Cloud:
    def __init__(self, folder):
        self.folder, self.home = folder / "cloud", folder / "my home"
        for name in (self.folder / "bin", self.folder / "bucket", self.home / "my photos"):
            name.mkdir(parents=True)
        for name in ("my photos/1.png", "labels.csv"):
            (self.home / name).touch()
        stand_in = shlex.join(
            [sys.executable, "-IS", str(Path(__file__).with_name("fake_cloud.py"))]
        )
        for program in ("gcloud", "uv", "jaxpriv"):
            self.arrange(f"bin/{program}", "#!/bin/bash", f'exec {stand_in} {program} "$@"')
            (self.folder / "bin" / program).chmod(0o755)
        self.arrange("calls")
        self.set("")

    def set(self, settings):
        (self.home / "pod-settings.sh").write_text(SETTINGS + settings)

    def arrange(self, name, *lines):
        (self.folder / name).write_text("".join(f"{line}\n" for line in lines))

    def pod(self, command, status=0):
        path = f"{self.folder}/bin:{os.environ['PATH']}"
        done = subprocess.run(
            [SCRIPTS / "pod.sh", *command.split()],
            cwd=self.home,
            env=os.environ | {"CLOUD": str(self.folder), "PATH": path},
            capture_output=True,
            text=True,
            timeout=300,
        )
        self.status = done.returncode
        assert status in (None, self.status), done.stderr
        # Whatever happens, the user is told of a slice that is left.
        left = {"queued-resources", "instance-groups"} & set(self.resources)
        assert not left or done.stderr.endswith(" --settings pod-settings.sh delete\n"), done.stderr
        return done.stdout + done.stderr

    def calls(self, program):
        entries = map(json.loads, (self.folder / "calls").read_text().splitlines())
        return [entry for entry in entries if entry["program"] == program]

    def count(self, text):
        return sum(text in " ".join(call["arguments"]) for call in self.calls("gcloud"))

    @property
    def fetched(self):
        return list(self.home.glob("runs/a-*/report.html"))

    @property
    def resources(self):
        return [path.name for path in self.folder.glob("resources/*")]
