"""A fault at every gcloud call of `pod.sh run` in turn, against the tests' stand-in.

    python -m experiments.pod_faults

After an error or a lost reply, the run must end with its results and no slice. If the cloud stays
down from that call on, it must end with a message, and the last line must delete any slice.
"""

import collections
import tempfile
from pathlib import Path

from tests.pods.cloud import Cloud


def run(route: str, fault: str) -> tuple[str, int]:
    """How it ended, and the number of calls."""
    with tempfile.TemporaryDirectory() as scratch:
        cloud = Cloud(Path(scratch))
        cloud.set(f"ROUTE={route} POLL_SECONDS=0 ATTEMPTS=3 MAX_RELAUNCHES=2")
        cloud.arrange("faults", *filter(None, [fault]))
        said = cloud.pod("run", status=None)  # This checks the last line.
        if cloud.status == 0 and cloud.fetched and not cloud.resources:
            return "results", len(cloud.calls("gcloud"))
        assert fault.startswith("down") and cloud.status > 1 and "ERROR" in said, (fault, said)
        return "a message, and " + ("how to delete" if cloud.resources else "no slice"), 0


if __name__ == "__main__":
    for route in ("tpu-api", "compute"):
        _, calls = run(route, "")
        for kind in ("fail", "lose", "down"):
            ends = (run(route, f"{kind} #{call + 1}")[0] for call in range(calls))
            print(route, kind, dict(collections.Counter(ends)), flush=True)
