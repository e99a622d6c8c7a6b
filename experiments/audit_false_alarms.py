"""How often the audit cries "leak" on pure noise, and whether its intervals are the right width.

    python experiments/audit_false_alarms.py [--trials 200] [--rows 2000] [--rows-per-person 1]

The true leak is exactly chance. A right interval's half-width is 1.96 times the standard deviation
of the leak over the trials, and its lower end lies above chance in 2.5% of them.
"""

import argparse
from collections import Counter

import numpy as np

from jaxpriv.audit import audit


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=200)
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--rows", type=int, default=2000)
    parser.add_argument("--columns", type=int, default=16)
    parser.add_argument("--rows-per-person", type=int, default=1)
    parser.add_argument("--rare-share", type=float, default=0.05)
    args = parser.parse_args()

    person = np.arange(args.rows) // args.rows_per_person
    secret = person < args.rare_share * (person[-1] + 1)
    found = []
    for seed in range(args.first_seed, args.first_seed + args.trials):
        rng = np.random.default_rng(seed)
        features = rng.normal(size=(args.rows, args.columns))
        if args.rows_per_person > 1:  # People have a look of their own, unrelated to the secret.
            features += rng.normal(size=(person[-1] + 1, args.columns))[person]
        found.append(audit(features, {"s": secret}, groups=person, seed=seed).private["s"])
        if len(found) % 20 == 0 or len(found) == args.trials:
            print(len(found), "trials:", dict(Counter(f.verdict for f in found)), flush=True)

    leak = np.array([each.leak for each in found])
    low, high = np.array([each.interval for each in found]).T
    print(f"Leak: mean {leak.mean():.4f}, standard deviation {leak.std(ddof=1):.4f}")
    print(f"Half-width that the spread calls for: {1.96 * leak.std(ddof=1):.4f}")
    print(f"Median half-width below the leak: {np.median(leak - low):.4f}")
    print(f"Median half-width above the leak: {np.median(high - leak):.4f}")
    print(f"Trials with a warning: {sum(bool(each.warnings) for each in found)}")


if __name__ == "__main__":
    main()
