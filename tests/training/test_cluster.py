import pytest

from jaxpriv._distributed.process import runtime_options
from jaxpriv.errors import JaxprivError

TPU = {"TPU_ML_PLATFORM": "JAX"}
SRUN = {"SLURM_JOB_ID": "1", "SLURM_STEP_NODELIST": "n[1-2]", "SLURM_NTASKS": "2"}


@pytest.mark.parametrize(
    ("environment", "method"),
    [
        ({}, None),
        (TPU, "gcetpu"),
        (TPU | {"JAX_PLATFORMS": "cpu"}, None),
        (TPU | {"TPU_SKIP_MDS_QUERY": "1"}, None),
        (TPU | {"TPU_WORKER_HOSTNAMES": "localhost"}, None),
        (TPU | {"TPU_WORKER_HOSTNAMES": "a,b"}, "gketpu"),
        (SRUN, "slurm"),
        (SRUN | {"SLURM_NTASKS": "1"}, None),
        ({"SLURM_JOB_ID": "1", "SLURM_NTASKS": "2"}, None),  # A batch script without srun.
    ],
)
def test_other_hosts_are_sought_only_where_there_are_signs_of_them(environment, method):
    options = runtime_options(None, None, None, environment)
    assert (options and options["cluster_detection_method"]) == method
    assert runtime_options(None, 1, None, environment) is None


def test_a_slurm_task_with_a_node_to_itself_takes_all_its_devices():
    shared, alone = (
        runtime_options(None, None, None, SRUN | {"SLURM_STEP_NUM_NODES": n}) for n in "12"
    )
    assert "local_device_ids" not in shared and alone["local_device_ids"] == []


@pytest.mark.parametrize(
    ("gpus", "takes_all_it_sees"),
    [
        ({"SLURM_GPUS_PER_TASK": "1", "CUDA_VISIBLE_DEVICES": "0"}, True),
        ({"SLURM_GPUS_PER_TASK": "h100:2", "CUDA_VISIBLE_DEVICES": "0,1"}, True),
        ({"CUDA_VISIBLE_DEVICES": "3"}, True),
        ({"CUDA_VISIBLE_DEVICES": "0,1"}, False),
        ({"SLURM_GPUS_PER_TASK": "1", "CUDA_VISIBLE_DEVICES": "0,1"}, False),  # --gpu-bind=none
    ],
)
def test_d10_slurm_tasks_that_share_a_node(gpus, takes_all_it_sees):
    options = runtime_options(None, None, None, SRUN | {"SLURM_STEP_NUM_NODES": "1"} | gpus)
    assert ("local_device_ids" in options) == takes_all_it_sees


@pytest.mark.parametrize(("listed", "method"), [("a:1,b:1\n", "gketpu"), ("a:1\n", None)])
def test_d10_a_file_may_list_the_hosts(tmp_path, listed, method):
    (tmp_path / "hosts").write_text(listed)
    environment = TPU | {"TPU_PROCESS_ADDRESSES_PATH": str(tmp_path / "hosts")}
    options = runtime_options(None, None, None, environment)
    assert (options and options["cluster_detection_method"]) == method


def test_a_rehearsal_listens_on_the_loopback_address_only():
    assert runtime_options("127.0.0.1:99", 2, 0, {})["coordinator_bind_address"] == "127.0.0.1:99"


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ((None, 2, 0), "go together"),
        (("a:1", 2, 2), "from 0 to 1"),
        (("a:1", 1, 1), "from 0 to 0"),
        (("a", 2, 0), "ADDRESS:PORT"),
        (("a:70000", 2, 0), "ADDRESS:PORT"),
    ],
)
def test_wrong_flags_are_named(flags, cause):
    with pytest.raises(JaxprivError, match=cause):
        runtime_options(*flags, {})
