"""Several real processes, against one."""

import json
import os
import signal
import sys
import time

import pytest

from tests.pods.processes import Host, free_port, start_pod
from tests.pods.runs import ON_FEATURES, ON_IMAGES, assert_same, logged, restored, saved_steps

pytestmark = pytest.mark.slow
ENDLESS = f"{ON_FEATURES} --epochs 100000"


def stream_the_encoders_data():
    """The defence's stays on the devices, so one run covers both ways of feeding them."""
    from jaxpriv._training import devices
    from jaxpriv.data import _decoding as decoding

    prepare = decoding.prepare_images
    decoding.prepare_images = lambda files, how: (
        print("decoded\n" * len(files)) or prepare(files, how)
    )
    limits = iter([0, 2**30])
    devices.resident_limit = lambda device: next(limits)


@pytest.fixture(scope="module")
def runs(home, tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs")
    command = f"{ON_IMAGES} --checkpoint-every 0 --out {folder}"
    options = {"prepare": stream_the_encoders_data, "environment": {"JAXPRIV_CACHE": str(folder)}}
    pod = start_pod([f"{command}/pod"] * 2, home, 2, **options)
    for host in pod:
        host.succeed()
    Host(f"{command}/alone", home, 4).succeed()
    return folder / "pod", folder / "alone", pod


def test_two_hosts_of_two_devices_train_as_one_of_four(runs):
    pod, alone, _ = runs
    for stage in ("encoder", "defence", "model"):
        assert_same(restored(pod, stage), restored(alone, stage), rtol=1e-2, atol=1e-3)
    assert len(logged(pod)) == 15 + 2
    for one, other in zip(logged(pod), logged(alone), strict=True):
        assert one.pop("rows_per_second") > 0 < other.pop("rows_per_second")
        assert one.pop("stage") == other.pop("stage")
        assert one == pytest.approx(other, rel=1e-3, abs=1e-4)


def test_each_host_decodes_its_share(runs):
    assert [host.output.count("decoded") for host in runs[2]] == [56, 56]  # Of 111.
    pod, alone = (json.loads((run / "run.json").read_text())["data"] for run in runs[:2])
    assert pod["fingerprint"] == alone["fingerprint"]


def test_the_audit_counts_each_row_once(runs):
    pod, alone = (json.loads((run / "audit.json").read_text()) for run in runs[:2])
    assert pod["data"]["rows"] == 30
    assert pod["target"]["colour"]["accuracy"] == alone["target"]["colour"]["accuracy"] == 0.8
    assert pod["reconstruction"]["ssim"] == pytest.approx(alone["reconstruction"]["ssim"], abs=0.01)


def test_one_host_reports_and_one_checkpoint_is_left(runs):
    pod, _, (leader, other) = runs
    assert "Leak of coin" in leader.output and "Training" in leader.output
    assert "Leak of coin" not in other.output and "Training" not in other.output
    assert [p.name for p in pod.glob("checkpoints/encoder/*")] == ["15"]
    assert [p.name for p in pod.glob(".*")] in ([], [".lock"])


@pytest.mark.parametrize(
    ("second", "cause"),
    [
        ("--out {0}/b", "need a shared directory"),
        ("--out {0}/a --seed 1", "config.seed was 0 and is now 1"),
        ("--out {0}/a --labels gone.csv", "gone.csv"),
    ],
)
def test_hosts_that_differ_all_fail_at_the_start(home, tmp_path, second, cause):
    commands = [f"{ENDLESS} --out {tmp_path}/a", f"{ENDLESS} {second.format(tmp_path)}"]
    for host in start_pod(commands, home):
        assert host.status() == 2 and cause in host.output, host.output
        assert "Traceback" not in host.output
    assert not list(tmp_path.iterdir())


def test_a_batch_that_the_pod_cannot_share_is_refused_with_both_numbers(home, tmp_path):
    for host in start_pod([f"{ENDLESS} --batch-size 6 --out {tmp_path}/run"] * 2, home, 2):
        assert host.status() == 2 and "6 rows cannot be split evenly over 4" in host.output


def gather_rows_and_leave():
    """Replaces training. No private column makes an empty array, and a tiny limit many pieces."""
    import numpy as np

    from jaxpriv import pipeline
    from jaxpriv._distributed import hosts

    def check(*arguments, **options):
        devices, rows, asked = hosts.all_devices(), np.arange(22, dtype=np.int32).reshape(11, 2), []
        hosts._BYTES_PER_GATHER = 1
        found = hosts.map_rows(lambda some: asked.extend(some) or rows[some], 11, devices)
        assert np.array_equal(found, rows) and len(asked) == 6
        assert hosts.gather(np.zeros((6, 0), np.int32), devices).shape == (12, 0)

    pipeline.train = check


def test_each_host_computes_its_share_and_gets_every_row_once(home):
    for host in start_pod([ENDLESS] * 2, home, 2, prepare=gather_rows_and_leave):
        host.succeed()


def fail_once_and_go_on():
    """Replaces the command by two jobs in one process, of which the first fails."""
    from jaxpriv import cli
    from jaxpriv._distributed import hosts
    from jaxpriv._distributed import process as cluster
    from jaxpriv.errors import TransientError

    def main():
        cluster.join(sys.argv[-5], 2, int(sys.argv[-1]), print)
        with pytest.raises(TransientError, match="an outage"), hosts.together():
            if hosts.is_leader():
                raise TransientError("an outage")
            hosts.exchange()
        time.sleep(0.3 * hosts.is_leader())
        with hosts.together():
            assert hosts.exchange(hosts.is_leader()) == [True, False]

    cli.main = main


def test_d8_an_earlier_failure_does_not_end_a_later_job(home):
    for host in start_pod(["train"] * 2, home, prepare=fail_once_and_go_on):
        host.succeed()


def run_out_of_memory():
    import jax

    from jaxpriv._distributed import hosts
    from jaxpriv._training import loop

    def fit(*arguments, **options):
        if not hosts.is_leader():
            raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Error allocating device buffer")
        hosts.exchange()

    loop.fit = fit


def test_d6_out_of_memory_is_not_blamed_on_a_dead_host(home, tmp_path):
    for host in start_pod([f"{ENDLESS} --out {tmp_path}"] * 2, home, prepare=run_out_of_memory):
        assert host.status() == 4 and "smaller --batch-size" in host.output, host.output


def wait_briefly():
    from jaxpriv._distributed import process as cluster

    cluster._SECONDS_TO_ASSEMBLE = 2


def test_d7_a_host_that_never_comes_gets_advice(home):
    flags = f"--coordinator 127.0.0.1:{free_port()} --hosts 3 --host-id"
    for host in [Host(f"{ENDLESS} {flags} {i}", home, prepare=wait_briefly) for i in (1, 0)]:
        assert host.status() == 3 and "did not all come within 2 s" in host.output, host.output


def start_under_slurm(command, home):
    port = free_port()
    job = {
        "SLURM_JOB_ID": "1",
        "SLURM_STEP_NODELIST": "127.0.0.1",
        "SLURM_NTASKS": "2",
        "JAX_COORDINATOR_PORT": str(port),
        "JAX_COORDINATOR_BIND_ADDRESS": f"127.0.0.1:{port}",
    }
    return [Host(command, home, 1, job | {"SLURM_PROCID": i, "SLURM_LOCALID": i}) for i in "01"]


def test_a_run_outlives_a_signal_and_the_death_of_either_host(home, tmp_path):
    command = f"{ENDLESS} --out {tmp_path}"

    def after_a_new_save(hosts):
        before = max(saved_steps(tmp_path), default=0)
        hosts[0].wait_for(lambda: max(saved_steps(tmp_path), default=0) > before)
        return hosts

    hosts = after_a_new_save(start_under_slurm(command, home))
    os.kill(hosts[1].process.pid, signal.SIGTERM)
    assert [host.status() for host in hosts] == [143, 143]
    (step,) = saved_steps(tmp_path)
    assert all(f"Stopped at step {step} " in host.output for host in hosts)

    for victim in (1, 0):
        hosts = after_a_new_save(start_pod([command] * 2, home))
        hosts.pop(victim).process.kill()
        assert hosts[0].status(seconds=120) != 0
        assert "another host dies" in hosts[0].output or "another task died" in hosts[0].output

    (alone,) = after_a_new_save([Host(command, home)])
    os.kill(alone.process.pid, signal.SIGINT)
    assert alone.status() == 130
    steps = [line["step"] for line in logged(tmp_path)]
    assert steps == list(range(5, saved_steps(tmp_path)[-1] + 1, 5))


def time_little():
    from jaxpriv.bench import _timing as steps
    from jaxpriv.bench import suite
    from jaxpriv.config import Schedule

    def time_training(config):
        schedule = Schedule(1, 8, "sgd", 0.1, 0.0)
        encoder = config.encoder.replace(image_size=4, loss="supcon", schedule=schedule)
        return steps.time_training(config.replace(encoder=encoder), seconds=0.01)

    suite.time_training, steps.get_args = time_training, lambda defences: ["none"]
    suite.time_loss = lambda case, backend: suite.LossSpeed(case.loss, case.n, case.d, "", backend)
    suite.product_rate = lambda dtype: 1.0


def test_bench_runs_across_hosts(tmp_path):
    command = "bench --loss supcon --size 62 --width 8 --json"
    for host in start_pod(
        [f"{command} a.json", f"{command} b.json"], tmp_path, prepare=time_little
    ):
        host.succeed()
    (written,) = tmp_path.iterdir()
    figures = json.loads(written.read_text())
    assert (written.name, figures["hosts"], figures["devices"]) == ("a.json", 2, 2)
    assert [(s["n"], s["median_seconds"] > 0) for s in figures["split_losses"]] == [(64, True)]
    assert [s["batch_size"] for s in figures["steps"]] == [8, 8, 8, 8, 128]
