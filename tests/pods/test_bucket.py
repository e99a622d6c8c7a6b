"""A run at gs://, through the real clients and a stand-in for the service."""

import json
import re
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from tests.pods import bucket
from tests.pods.processes import Host, start_pod
from tests.pods.runs import ON_FEATURES

pytestmark = pytest.mark.slow
pytest.importorskip("gcsfs")
COMMAND = f"{ON_FEATURES} --epochs 6 --out gs://{bucket.NAME}/a/run"


def hang_after_two_saves():
    import time

    from jaxpriv._checkpoints import Checkpoints

    bucket.anonymous()
    save = Checkpoints.save
    Checkpoints.save = lambda self, step, tree: (
        save(self, step, tree) if step <= 10 else time.sleep(3600)
    )


@pytest.fixture
def storage():
    with bucket.serve() as served:
        yield served


def test_a_run_in_a_bucket_is_locked_resumed_and_used(home, storage, tmp_path):
    objects, environment = storage
    options = {"environment": environment, "prepare": bucket.anonymous}
    first = Host(COMMAND, home, environment=environment, prepare=hang_after_two_saves)
    first.wait_for(lambda: "a/run/checkpoints/defence/10/commit_success.txt" in objects)
    second = Host(COMMAND, home, **options)
    assert second.status() == 2 and "Another run is using" in second.output, second.output
    first.process.kill()
    objects["a/run/checkpoints/defence/15/default/_METADATA"] = (1, b"of a save cut short")

    leader, other = start_pod([COMMAND] * 2, home, **options)
    leader.succeed()
    other.succeed()
    assert "defence: 5/" not in leader.output and "defence: 30/30" in leader.output
    assert "Report: gs://runs/a/run/report.html" in leader.output
    names = {name.removeprefix("a/run/").split("/")[0] for name in objects if name[-1] != "/"}
    assert names >= {"run.json", "tensorboard", "audit.json", "report.html"}
    assert not [name for name in names if name.startswith(".")]
    assert {name.split("/")[4] for name in objects if "checkpoints/defence/" in name} <= {"30", ""}
    lines = objects["a/run/metrics.jsonl"][1].splitlines()
    assert [json.loads(line)["step"] for line in lines] == [5, 10, 15, 20, 25, 30]

    Host(f"encode gs://runs/a/run features.npy --out {tmp_path}/t.npy", home, **options).succeed()
    assert len(np.load(tmp_path / "t.npy")) == 111
    assert not (home / "gs:").exists()


@pytest.mark.parametrize(
    ("options", "cause"),
    [("--out gs://gone/run", "gs://gone/run"), ("--out gs://runs/run --learning-rate 1e30", "NaN")],
)
def test_an_early_failure_gets_one_message_and_leaves_nothing(home, storage, options, cause):
    objects, environment = storage
    host = Host(f"{ON_FEATURES} {options}", home, environment=environment, prepare=bucket.anonymous)
    assert host.status() == 2, host.output
    assert cause in host.output and "Traceback" not in host.output
    assert not objects


def test_d5_a_run_outlives_a_fault_at_every_request(home):
    with ThreadPoolExecutor() as pool:  # Both at once, since the clients mostly wait to try again.
        list(pool.map(outlive_faults, [home] * 2, ["fail", "lose"]))


def outlive_faults(home, kind):
    met = set()

    def at_first_try(method, path, body):
        # TensorStore's tries differ in a random parameter, and in the version that they expect.
        plain = re.sub(r"(tensorstore|ifGeneration\w+)=\w+", "", path)
        request = method, plain, body if ".lock" in path else b""
        is_new = request not in met
        met.add(request)
        return kind if is_new else None

    with bucket.serve(at_first_try) as (objects, environment):
        command = f"{ON_FEATURES} --epochs 2 --out gs://{bucket.NAME}/run"
        for _ in range(3):  # As pod.sh relaunches.
            host = Host(command, home, environment=environment, prepare=bucket.anonymous)
            if host.status() != 3:
                break
        host.succeed()
        assert "run/report.html" in objects and len(met) > 50


def test_d5_an_outage_is_a_fault_that_will_pass(home):
    def of_records(method, path, body):
        return "fail" if "run.json" in path else None

    with bucket.serve(of_records) as (_, environment):
        host = Host(COMMAND, home, environment=environment, prepare=bucket.anonymous)
        assert host.status() == 3 and "cannot be used" in host.output, host.output


def test_d14_the_default_defence_runs_on_two_hosts_in_a_bucket(storage, tmp_path):
    objects, environment = storage
    rng = np.random.default_rng(0)
    codes = rng.integers(2, size=(2000, 2))
    np.save(tmp_path / "x.npy", 9 * codes + rng.normal(size=codes.shape))
    np.savetxt(tmp_path / "y.csv", codes, "%d", ",", header="y,s", comments="")
    command = (
        "train --features x.npy --labels y.csv --target y --private s --one-row-per-person "
        "--epochs 20 --out gs://runs/run"
    )
    options = {"environment": environment, "prepare": bucket.anonymous}
    for host in start_pod([command] * 2, tmp_path, **options):
        host.succeed()
    figures = json.loads(objects["run/audit.json"][1])
    assert figures["passed"] and 0.5 < figures["private"]["s"]["bound"] <= 0.6
    assert figures["target"]["y"]["accuracy"] > 0.95
    Host("encode gs://runs/run x.npy --keep-order --out t.npy", tmp_path, **options).succeed()
    assert np.mean(np.load(tmp_path / "t.npy")[:, 1] == codes[:, 0]) > 0.95
