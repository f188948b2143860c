"""The script that generated the fixtures in this directory: `python -m tests.io.saved_v1.make`.

They represent results that users saved in format version 1. Never regenerate them to fix a failing test.
"""

from pathlib import Path

import numpy as np
import pandas as pd
from scipy import sparse

import perseo_cv as pc
from tests.helpers import simulate_counts

OUTPUT_DIRECTORY = Path(__file__).parent


def main():
    matrix, samples = simulate_counts(24, 16)
    matrix.iloc[0] = 0
    samples["group"] = pd.Categorical(samples["group"], ["b", "a", "unused"])
    samples["donor"] = np.repeat([f"d{i}" for i in range(8)], 2)
    options = {"families": ["NBI", "logLO"], "cv": 3, "progress": False, "overwrite": True}
    design = "~ group + bs(age, df=3)"
    dense_result = pc.select_families(
        matrix, samples, design, groups="donor", crps=True, out=OUTPUT_DIRECTORY / "dense", **options
    )
    sparse_matrix = sparse.csr_array(matrix.iloc[:12] // 40)
    sparse_result = pc.select_families(
        sparse_matrix, samples, "~ scale(age)", criterion="auto", out=OUTPUT_DIRECTORY / "sparse", **options
    )

    new_matrix, new_samples = simulate_counts(24, 3, prefix="new", seed=1)
    new_samples["donor"] = "other"
    for name, result, values in (
        ("dense", dense_result, new_matrix),
        ("sparse", sparse_result, (new_matrix.iloc[:12] // 40).reset_index(drop=True)),
    ):
        pc.write_table(values.rename(index=str), OUTPUT_DIRECTORY / name / "new-matrix.tsv", overwrite=True)
        pc.write_table(new_samples, OUTPUT_DIRECTORY / name / "new-samples.tsv", overwrite=True)
        pc.write_table(result.validate(values, new_samples), OUTPUT_DIRECTORY / name / "validation.tsv", overwrite=True)


if __name__ == "__main__":
    main()
