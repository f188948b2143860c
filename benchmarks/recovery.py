"""Family recovery: how often the default run selects exactly the generating family of a simulated feature.

Run as `python -m benchmarks.recovery`.
"""

import argparse
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from sklearn.metrics import cohen_kappa_score

import perseo_cv as pc
from benchmarks.known_families import FAMILY_FRACTIONS, simulate_dataset


class Case(NamedTuple):
    name: str
    kind: str
    family_fractions: dict[str, float]
    sample_sizes: tuple[int, ...]
    options: tuple[tuple[str, Any], ...] = ()


CASES = [
    Case("NBI, 15% ZINBI", "count", {"NBI": 0.85, "ZINBI": 0.15}, (12, 40)),
    Case("NBI, 30% ZINBI", "count", {"NBI": 0.7, "ZINBI": 0.3}, (12, 40)),
    Case("NBI, 40% PO", "count", {"NBI": 0.6, "PO": 0.4}, (12, 60)),
    Case("NO, 40% TF(3)", "real", {"NO": 0.6, "TF": 0.4}, (12, 60), (("t_df", (3.0, 3.0)),)),
    Case("NO", "real", {"NO": 1.0}, (12, 24, 60)),
    Case("LOGNO", "positive", {"LOGNO": 1.0}, (12, 24, 60)),
    Case("NBI", "count", {"NBI": 1.0}, (12, 24, 60)),
    Case("NBI, dispersion 1 to 4", "count", {"NBI": 1.0}, (12, 24, 60), (("spreads", (1.0, 2.0)),)),
    *(
        Case(f"all {kind} defaults", kind, family_fractions, (12, 50, 200))
        for kind, family_fractions in FAMILY_FRACTIONS.items()
    ),
]


def measure_recovery(case: Case, n_features: int, n_samples: int, rng: np.random.Generator) -> dict[str, float]:
    simulated = simulate_dataset(case.kind, case.family_fractions, n_features, n_samples, rng, **dict(case.options))
    best = pc.select_families(simulated.matrix, simulated.samples, "~ group", kind=case.kind, progress=False).best
    selected_families = best["family"].fillna("none")
    is_correct = selected_families == simulated.truth
    return {
        "exact": is_correct.mean(),
        "kappa": cohen_kappa_score(simulated.truth, selected_families) if len(case.family_fractions) > 1 else np.nan,
        "decisive": best["decisive"].sum(),
        "decisive and exact": (is_correct & best["decisive"]).sum(),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--features", type=int, default=2000)
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--seed", type=int, default=2027)
    options = parser.parse_args()
    rng, rows = np.random.default_rng(options.seed), {}
    for case in CASES:
        for n_samples in case.sample_sizes:
            runs = pd.DataFrame(
                [measure_recovery(case, options.features, n_samples, rng) for _ in range(options.repeats)]
            )
            rows[case.name, n_samples] = {
                "exact": runs["exact"].mean(),
                "least exact": runs["exact"].min(),
                "kappa": runs["kappa"].mean(),
                "least kappa": runs["kappa"].min(),
                **runs.filter(like="decisive").sum(),
            }
    table = pd.DataFrame.from_dict(rows, orient="index")
    print(table.to_string(float_format="{:.3g}".format))
    print(f"Decisive calls that are exact: {table['decisive and exact'].sum() / table['decisive'].sum():.1%}")


if __name__ == "__main__":
    main()
