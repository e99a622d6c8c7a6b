"""Whether a pass means that the secret is hidden, on populations whose true leak is known.

    python experiments/passing.py [--harmless 10] [--deceptive 6] [--first-seed 0] [KIND...]

Each goes through the whole of `jaxpriv train --features`, with default settings. The harmless ones
have 6,000 people, and the others 1,500 to 20,000. The true leak is that of the best table on the
templates of 150,000 new people, which is a little too high, since the table fits their luck too.
"""

import argparse
import contextlib
import io
import json
import multiprocessing
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import pandas as pd
import populations

from jaxpriv import cli, pipeline

NEW_PEOPLE = 150_000
SIZES = (6000, 3000, 20_000, 1500, 10_000, 6000)


def try_out(kind: populations.Kind, seed: int) -> dict:
    harmless = kind in populations.HARMLESS
    people = 6000 if harmless else SIZES[seed % len(SIZES)]
    rows, said = populations.draw(kind, seed, people), io.StringIO()
    with tempfile.TemporaryDirectory() as scratch:
        run, status = Path(scratch, "run"), None
        sys.argv = ["jaxpriv", *rows.save(Path(scratch)), f"--out={run}"]
        try:
            with contextlib.redirect_stdout(said), contextlib.redirect_stderr(said):
                cli.main()
        except SystemExit as left:
            status = left.code
        if status not in (0, 1):
            raise RuntimeError(said.getvalue())
        figures = json.loads((run / "audit.json").read_text())
        result = {"kind": kind.__name__, "seed": seed, "people": people, "harmless": harmless}
        result |= {"passed": status == 0, "stopped": bool(figures["obstacles"])}
        if status:
            return result | {"reason": figures["reasons"][0]}
        model = pipeline.load_model(run)
    new = populations.draw(kind, seed, NEW_PEOPLE, new=True)
    found = [*figures["private"].values(), *filter(None, [figures["joint"]])]
    true = np.array(new.leaks(model.templates(new.features.astype(np.float32))))
    own = np.array(rows.leaks(model.templates(rows.features.astype(np.float32))))
    bounds, limits = (np.array([each[key] for each in found]) for key in ("bound", "limit"))
    return result | {
        "over bound": max(true - bounds),
        "over limit": max(true - limits),
        "own rows over limit": max(own - limits),
        "accuracy": np.mean([each["accuracy"] for each in figures["target"].values()]),
        "bits": figures["code"]["bits"],
        "constant": figures["code"]["constant_share"],
    }


def summarise(runs: pd.DataFrame) -> None:
    by_kind = runs.groupby("kind", sort=False).agg(
        runs=("seed", "size"),
        passed=("passed", "sum"),
        stopped=("stopped", "sum"),
        constant=("constant", lambda shares: sum(shares == 1)),
        accuracy=("accuracy", "mean"),
        bits=("bits", "mean"),
        over_bound=("over bound", "max"),
        over_limit=("over limit", "max"),
    )
    print(by_kind.round(3).to_string())
    harmless = runs[runs.harmless]
    print(f"Passed: {runs.passed.sum()} of {len(runs)}")
    print(f"Passed with a true leak above the certificate: {sum(runs['over bound'] > 0)}")
    print(f"Most by which a true leak exceeds its limit: {runs['over limit'].max():+.3f}")
    print(f"The same, on the run's own rows: {runs['own rows over limit'].max():+.3f}")
    print(f"Harmless and passed: {harmless.passed.sum()} of {len(harmless)}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("kinds", nargs="*", help="by default, all")
    for name, default in {"harmless": 10, "deceptive": 6, "first-seed": 0, "jobs": 2}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    options = parser.parse_args()
    counts = dict.fromkeys(populations.HARMLESS, options.harmless)
    counts |= dict.fromkeys(populations.DECEPTIVE, options.deceptive)
    jobs = [
        (kind, options.first_seed + number)
        for kind, count in counts.items()
        for number in range(count)
        if kind.__name__ in options.kinds or not options.kinds
    ]
    context, results = multiprocessing.get_context("spawn"), []
    with ProcessPoolExecutor(options.jobs, context) as pool:
        for result in pool.map(try_out, *zip(*jobs, strict=True)):
            results.append(result)
            shown = (f"{v:.3f}" if isinstance(v, float) else v for v in result.values())
            print(*shown, file=sys.stderr, flush=True)
    summarise(pd.DataFrame(results))
