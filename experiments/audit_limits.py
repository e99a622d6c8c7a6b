"""Time and peak memory of `jaxpriv audit` on large files, each in a process of its own.

python experiments/audit_limits.py [ROWSxCOLUMNSxCLASSES...]
"""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

for size in sys.argv[1:] or ["200000x512x2", "10000x512x1000", "20000x64x1000"]:
    rows, columns, classes = map(int, size.split("x"))
    rng, secret = np.random.default_rng(0), np.arange(rows) % classes
    with tempfile.TemporaryDirectory() as folder:
        features = rng.standard_normal((rows, columns), np.float32)
        features += rng.standard_normal((classes, columns), np.float32)[secret] / columns**0.5
        np.save(Path(folder, "x.npy"), features)
        del features
        np.savetxt(Path(folder, "y.csv"), secret, "%d", header="secret", comments="")
        command = ["jaxpriv", "audit", "x.npy", "--labels=y.csv", "--private=secret", "--out=audit"]
        start = time.perf_counter()
        process = subprocess.Popen(command, cwd=folder, stdout=subprocess.DEVNULL)
        _, status, usage = os.wait4(process.pid, 0)
    seconds, memory = time.perf_counter() - start, usage.ru_maxrss * 1024 / 1e9
    print(f"{size}: status {status >> 8}, {seconds:.0f} s, {memory:.1f} GB", flush=True)
