import subprocess
import sys

import numpy as np
import pytest

from jaxpriv.audit import audit
from jaxpriv.errors import JaxprivError

CAPPED = (
    "import resource; resource.setrlimit(resource.RLIMIT_AS, (5_500_000_000,) * 2);"
    "from jaxpriv.cli import main; main()"
)


def test_many_classes_on_many_rows_are_refused_at_once():
    rows = np.arange(30_000)
    with pytest.raises(JaxprivError, match="the limit is 24,937 rows, and there are 30,000"):
        audit(rows, {"who": rows % 1000})


@pytest.mark.skipif(sys.platform != "linux", reason="Other systems ignore the cap.")
def test_b16_features_that_do_not_fit_memory_exit_with_2(tmp_path):
    np.lib.format.open_memmap(tmp_path / "x.npy", "w+", np.float32, (12_000, 25_088))
    (tmp_path / "y.csv").write_text("s\n" + "0\n1\n" * 6000)
    command = "audit x.npy --labels y.csv --private s --out audit"
    done = subprocess.run(
        [sys.executable, "-c", CAPPED, *command.split()],
        cwd=tmp_path,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 2 and "Out of memory" in done.stderr, done.stderr
    assert "Traceback" not in done.stderr
