"""Commands from empty caches, in turns with another checkout, and the audit on a busy machine.

python experiments/against_release.py OTHER_CHECKOUT digits features busy
python experiments/against_release.py OTHER_CHECKOUT celeba --celeba FOLDER --repeats 1
"""

import argparse
import contextlib
import json
import shutil
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from product_timing import ON_FEATURES, ROLES, Cost, make_inputs, measure


@contextlib.contextmanager
def busy_processes(count: int) -> Iterator[None]:
    processes = [subprocess.Popen([sys.executable, "-c", "while True: pass"]) for _ in range(count)]
    try:
        yield
    finally:
        for process in processes:
            process.kill()
            process.wait()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("other", type=Path)
    parser.add_argument("cases", nargs="+", help="digits, features, no-rivals, celeba or busy")
    parser.add_argument("--celeba", type=Path, default=Path("celeba"))
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--keep", type=Path, help="A folder for the last runs.")
    options = parser.parse_args()
    checkouts = {"this": Path(__file__).parents[1], "other": options.other}
    jobs = {
        "digits": "train",
        "features": f"train {ON_FEATURES}",
        "no-rivals": f"train {ON_FEATURES} --no-rivals",
        "celeba": f"train --data {options.celeba.resolve()} --target Male --private Young",
        "busy": f"audit x.npy --labels x.csv {ROLES}",
    }
    scratch = tempfile.TemporaryDirectory()
    make_inputs(folder := Path(scratch.name), 1)

    def run(case: str, name: str, busy: int) -> Cost:
        with tempfile.TemporaryDirectory() as out, busy_processes(busy):
            path = str(checkouts[name].resolve())
            cost = measure(f"{jobs[case]} --out {out}", folder, PYTHONPATH=path)
            if options.keep:
                shutil.copytree(out, options.keep / f"{case}-{name}", dirs_exist_ok=True)
            targets = json.loads(Path(out, "audit.json").read_text())["target"].values()
        accuracy = statistics.mean(each["accuracy"] for each in targets)
        print(f"  {name}, {busy} busy: {cost}, {cost.core_seconds:.1f} core-s, {accuracy:.2%}")
        return cost

    def medians(case: str, field: str, *turns: tuple[str, int]) -> list[float]:
        rounds = [[run(case, *turn) for turn in turns] for _ in range(options.repeats)]
        return [
            statistics.median(getattr(c, field) for c in cs) for cs in zip(*rounds, strict=True)
        ]

    for case in options.cases:
        if case != "busy":
            this, other = medians(case, "seconds", ("this", 0), ("other", 0))
            print(f"{case}: {this:.1f} s against {other:.1f} s, {other / this:.2f}x", flush=True)
            continue
        quiet, busy = medians(case, "core_seconds", ("this", 0), ("this", 2))
        print(f"audit: {quiet:.1f} core-seconds, and {busy / quiet:.2f}x that when busy")


if __name__ == "__main__":
    main()
