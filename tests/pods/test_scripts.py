"""tpu_scripts/ against a recording stand-in. experiments/pod_flags.py checks the flags' names."""

import shutil

import pytest

from tests.pods.cloud import AWKWARD, Cloud

both_routes = pytest.mark.parametrize("route", ["tpu-api", "compute"])
pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not shutil.which("flock"), reason="The hosts' part is for Linux."),
]


@pytest.fixture
def cloud(tmp_path):
    return Cloud(tmp_path)


@both_routes
def test_a_run_outlives_preemptions_and_leaves_nothing_to_pay_for(cloud, route):
    cloud.set(f"ROUTE={route}")
    cloud.arrange("states", "ACCEPTED", "PROVISIONING")
    cloud.arrange(
        "faults", "fail --command=true", "preempt host.sh install", "preempt host.sh state"
    )
    said = cloud.pod("run")
    assert cloud.count("queued-resources create") + cloud.count("managed create") == 3
    assert cloud.count("--spot") + cloud.count("--provisioning-model=SPOT") == 3
    assert not cloud.resources and "BILLING" not in said
    assert "gcloud storage rm --recursive gs://bucket/a" in said
    (fetched,) = cloud.fetched
    assert [path.name for path in fetched.parent.glob("checkpoints/*")] == ["model"]  # D2
    assert not (fetched.parent / ".lock").exists()
    assert fetched.parent.stat().st_mode & 0o077 == 0

    jobs = cloud.calls("jaxpriv")[-2:]
    for job in jobs:
        assert job["arguments"] == ["train", *AWKWARD, "--out", "gs://bucket/a/run"]
        assert job["files"] == ["labels.csv", "my photos"]
    if route == "compute":
        assert sorted(job["place"] for job in jobs) == [["host-a:8476", "2", i] for i in "01"]


@pytest.mark.parametrize("lasting", [2, 4, 70])
def test_only_a_fault_that_will_pass_is_relaunched(cloud, lasting):
    cloud.set("SPOT=false")
    cloud.arrange("host-a.statuses", 3, lasting, 0)
    cloud.arrange("host-b.statuses", 134, 3, 0)
    cloud.pod("run", status=lasting)
    assert len(cloud.calls("jaxpriv")) == 4 and cloud.count("queued-resources create") == 1
    assert not cloud.resources and not cloud.count("--spot")


@both_routes
@pytest.mark.parametrize("kind", ["fail", "lose"])
def test_a_run_outlives_a_fault_at_every_call(cloud, route, kind):
    cloud.set(f"ROUTE={route}")
    cloud.arrange("faults", f"flaky-{kind} ")
    cloud.pod("run")
    assert cloud.fetched and not cloud.resources


@pytest.mark.parametrize(
    ("settings", "fault", "status", "cause"),
    [
        ("ROUTE=compute", "deny managed create", 2, "PERMISSION_DENIED"),
        ("", "deny host.sh install", 2, "The installation failed"),
        ("MAX_RELAUNCHES=0", "preempt host.sh state", 3, "Gave up after 0"),
        ("WAIT_MINUTES=0", "fail --command=true", 2, "not granted within 0"),
    ],
)
def test_a_run_that_fails_deletes_what_it_made(cloud, settings, fault, status, cause):
    cloud.set(settings)
    cloud.arrange("faults", fault)
    assert cause in cloud.pod("run", status=status)
    assert cloud.count(" create ") and not cloud.resources


def test_d3_a_request_is_deleted_once_it_is_no_longer_provisioning(cloud):
    cloud.set("WAIT_MINUTES=0")
    cloud.arrange("states", *["PROVISIONING"] * 14)
    assert "cannot be deleted until" in cloud.pod("run", status=2)
    assert cloud.count("--valid-until-duration=5m") == 1 and not cloud.resources
    cloud.set("WAIT_MINUTES=0 DELETE_POLLS=2")
    cloud.arrange("states", *["PROVISIONING"] * 14)
    assert "BILLING" in cloud.pod("run", status=2) and cloud.resources


@both_routes
def test_d4_a_quota_refusal_is_shown_and_not_requested_again(cloud, route):
    cloud.set(f"ROUTE={route}")
    cloud.arrange("states", "FAILED Quota limit 'TPUV6EPerProjectPerZone' has been exceeded.")
    assert "TPUV6EPerProjectPerZone" in cloud.pod("run", status=4)
    assert cloud.count("queued-resources create") + cloud.count("managed create") == 1
    assert not cloud.resources


def test_an_earlier_jobs_status_is_not_taken_for_this_runs(cloud):
    cloud.set("ATTEMPTS=1")
    for command in ("stage", "create", "install", "launch", "watch"):
        cloud.pod(command)
    cloud.arrange("faults", "fail host.sh install", "fail ls gs://bucket/a/code.tar.gz")
    assert "Relaunching (idle)" in cloud.pod("run")
    assert len(cloud.calls("jaxpriv")) == 4


def test_a_lack_of_capacity_is_requested_again(cloud):
    cloud.arrange("states", "FAILED There is no more capacity in the zone.")
    assert "no more capacity" in cloud.pod("run")
    assert cloud.count("queued-resources create") == 2


@both_routes
@pytest.mark.parametrize("fault", ["delete", "list"])
def test_a_slice_that_could_not_be_deleted_is_announced(cloud, route, fault):
    cloud.set(f"ROUTE={route}")
    cloud.pod("create")
    cloud.arrange("faults", f"down  {fault} ")
    assert "is gone" not in cloud.pod("delete", status=3) and cloud.resources
    cloud.arrange("faults")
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
        ("echo deny probe >$CLOUD/faults", "cannot write"),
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
