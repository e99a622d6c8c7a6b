"""tpu_scripts/ against a recording stand-in. experiments/pod_flags.py checks the flags' names."""

import json
import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

SCRIPTS = Path(__file__).parents[2] / "tpu_scripts"
AWKWARD = ["--target", 'it\'s a $(touch gotcha) `b` "c"; *', "--private", "é\nf", "--group", ""]
SETTINGS = f"""
NAME=a PROJECT=p ZONE=us-east5-b BUCKET=gs://bucket SPOT=true POLL_SECONDS=0.05
ACCELERATOR_TYPE=v6e-8 MACHINE_TYPE=ct6e-standard-4t TOPOLOGY=2x4 HOSTS=2
DATA=("my photos/" labels.csv) TRAIN=({shlex.join(AWKWARD)})
"""
both_routes = pytest.mark.parametrize("route", ["tpu-api", "compute"])
pytestmark = pytest.mark.skipif(not shutil.which("flock"), reason="The hosts' part is for Linux.")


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
        assert done.returncode == status, done.stderr
        # Whatever happens, the user is told of a slice that is left.
        left = {"queued-resources", "instance-groups"} & set(self.resources)
        assert "BILLING" in done.stderr or not left
        return done.stdout + done.stderr

    def calls(self, program):
        entries = map(json.loads, (self.folder / "calls").read_text().splitlines())
        return [entry for entry in entries if entry["program"] == program]

    def count(self, text):
        return sum(text in " ".join(call["arguments"]) for call in self.calls("gcloud"))

    @property
    def resources(self):
        return [path.name for path in self.folder.glob("resources/*")]


@pytest.fixture
def cloud(tmp_path):
    return Cloud(tmp_path)


@both_routes
def test_a_run_outlives_preemptions_and_leaves_nothing_to_pay_for(cloud, route):
    cloud.set(f"ROUTE={route}")
    cloud.arrange("waits", "once")
    cloud.arrange(
        "faults", "fail --command=true", "preempt host.sh install", "preempt host.sh state"
    )
    said = cloud.pod("run")
    assert cloud.count("queued-resources create") + cloud.count("managed create") == 3
    assert cloud.count("--spot") + cloud.count("--provisioning-model=SPOT") == 3
    assert not cloud.resources and "BILLING" not in said
    assert "gcloud storage rm --recursive gs://bucket/a" in said
    (fetched,) = cloud.home.glob("runs/a-*/report.html")
    assert fetched.parent.stat().st_mode & 0o077 == 0

    jobs = cloud.calls("jaxpriv")[-2:]
    for job in jobs:
        assert job["arguments"] == ["train", *AWKWARD, "--out", "gs://bucket/a/run"]
        assert job["files"] == ["labels.csv", "my photos"]
    if route == "compute":
        assert sorted(job["place"] for job in jobs) == [["host-a:8476", "2", i] for i in "01"]


def test_a_crash_is_relaunched_on_the_same_slice_but_bad_input_is_not(cloud):
    cloud.set("SPOT=false")
    cloud.arrange("host-a.statuses", 3, 2, 0)
    cloud.arrange("host-b.statuses", 137, 2, 0)
    cloud.pod("run", status=2)
    assert len(cloud.calls("jaxpriv")) == 4 and cloud.count("queued-resources create") == 1
    assert not cloud.resources and not cloud.count("--spot")


@pytest.mark.parametrize(
    ("settings", "fault", "cause"),
    [
        ("ROUTE=compute", "fail managed create", "The service failed"),
        ("", "fail host.sh install", "The installation failed"),
        ("MAX_RELAUNCHES=0", "preempt host.sh state", "Gave up after 0"),
        ("WAIT_MINUTES=0", "fail --command=true", "not granted within 0"),
    ],
)
def test_a_run_that_fails_deletes_what_it_made(cloud, settings, fault, cause):
    cloud.set(settings)
    cloud.arrange("faults", fault)
    assert cause in cloud.pod("run", status=2)
    assert cloud.count(" create ") and not cloud.resources


@both_routes
@pytest.mark.parametrize("fault", ["delete", "list"])
def test_a_slice_that_could_not_be_deleted_is_announced(cloud, route, fault):
    cloud.set(f"ROUTE={route}")
    cloud.pod("create")
    cloud.arrange("faults", f"fail  {fault} ")
    assert "is gone" not in cloud.pod("delete", status=2) and cloud.resources
    assert "is gone" in cloud.pod("delete") and not cloud.resources


def test_step_by_step(cloud):
    for host in ("host-a", "host-b"):
        cloud.arrange(f"{host}.statuses", "wait")
    for command in ("stage", "create", "install", "launch"):
        cloud.pod(command)
    assert "A job is running" in cloud.pod("launch", status=2)
    assert "job running on host-b" in cloud.pod("status")
    cloud.pod("stop")
    assert "host-a: Training" in cloud.pod("logs")
    assert "Training is stopped" in cloud.pod("watch", status=2)
    cloud.pod("bench")
    cloud.pod("stop")
    assert [job["arguments"][0] for job in cloud.calls("jaxpriv")] == 2 * ["train"] + 2 * ["bench"]


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ("BUCKET=gs://gone", "gs://gone cannot be reached"),
        ("BUCKET=gs://bucket/folder", "no folder"),
        ("echo '[\"allUsers\"]' >$CLOUD/policy", "is public"),
        ("echo fail probe >$CLOUD/faults", "cannot write"),
        ("DATA=(gone)", "gone, in DATA, is missing"),
        ("NAME='a; b'", "NAME takes"),
        ("PROJECT=", "must set PROJECT"),
        ("SPOT=yes", "true or false"),
        ("ACCELERATOR_TYPE=v5e-8", "v5litepod-N"),
        ("TRAIN=(--out x)", "Leave --out"),
        ("TRAIN='--target a --private b'", "array of words"),
    ],
)
def test_what_cannot_work_is_refused_before_anything_is_made(cloud, settings, cause):
    cloud.set(settings)
    assert cause in cloud.pod("run", status=2)
    assert not cloud.count("compute")


@both_routes
def test_a_dry_run_calls_nothing(cloud, route):
    cloud.set(f"ROUTE={route}")
    before = set(cloud.home.rglob("*"))
    said = cloud.pod("--dry-run run")
    assert " create jaxpriv-a " in said and " delete jaxpriv-a " in said
    assert not (cloud.folder / "calls").read_text() and set(cloud.home.rglob("*")) == before


def test_a_rehearsal_starts_local_hosts_with_the_pods_arguments(cloud):
    cloud.pod("rehearse 3")
    jobs = cloud.calls("jaxpriv")
    assert sorted(job["place"][1:] for job in jobs) == [["3", i] for i in "012"]
    assert len({job["place"][0] for job in jobs}) == 1 and not cloud.calls("gcloud")
    assert jobs[0]["arguments"] == ["train", *AWKWARD, "--out", f"{cloud.home}/runs/a-rehearsal"]
    assert jobs[0]["files"] == ["labels.csv", "my photos"]
