"""The script that generated the fixtures in this directory: `python -m tests.io.saved_v2.make`.

They represent results that users saved in format version 2. Never regenerate them to fix a failing test.
"""

from pathlib import Path

import numpy as np
import pandas as pd

import perseo_cv as pc

OUTPUT_DIRECTORY = Path(__file__).parent
OPTIONS_BY_FIXTURE = {
    "mixed": {"design": "~ group + pb(age) + (1 | donor)", "families": ["NBI", "logLO"]},
    "undetected": {"design": "~ group", "families": ["LOGNO", "GA"], "hidden": 1},
}


def main():
    rng = np.random.default_rng(0)
    samples = pd.DataFrame({"group": ["a", "b"] * 14, "age": rng.uniform(20, 80, 28)}).rename("s{:02}".format)
    samples["donor"] = np.repeat([f"d{i}" for i in range(14)], 2)
    log_values = (
        rng.normal(5, 1, (50, 1)) + np.outer(rng.normal(0, 0.4, 50), rng.normal(size=28)) + rng.normal(0, 0.3, (50, 28))
    )
    matrices = {
        "mixed": rng.poisson(np.exp(log_values[:12])),
        "undetected": np.where(log_values + rng.normal(0, 0.4, log_values.shape) > 4, np.exp(log_values), np.nan),
    }
    for name, options in OPTIONS_BY_FIXTURE.items():
        matrix = pd.DataFrame(matrices[name], columns=samples.index).rename("f{}".format)
        result = pc.select_families(
            matrix.iloc[:, :24], samples[:24], cv=3, out=OUTPUT_DIRECTORY / name, progress=False, **options
        )
        pc.write_table(matrix.iloc[:, 24:], OUTPUT_DIRECTORY / name / "new-matrix.tsv")
        pc.write_table(samples[24:], OUTPUT_DIRECTORY / name / "new-samples.tsv")
        pc.write_table(result.validate(matrix.iloc[:, 24:], samples[24:]), OUTPUT_DIRECTORY / name / "validation.tsv")


if __name__ == "__main__":
    main()
