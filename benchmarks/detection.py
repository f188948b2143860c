"""The detection model: power on a spike-in against limma, fold changes under a known detection curve, and cost.

Run as `python -m benchmarks.detection DATA_DIRECTORY`. The part `spike_in` needs R with limma and statmod.
"""

import argparse
import subprocess
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from scipy import special

import perseo_cv as pc
from benchmarks.datasets import PREDICTION_DATASETS, load_dataset
from benchmarks.rows import Row, run_parts
from benchmarks.testing import compute_average_precision

RUN_OPTIONS: dict[str, Any] = {"n_jobs": 1, "progress": False}
AMOUNT_PAIRS = [
    (50000, 25000),
    (50000, 500),
    (25000, 2500),
    (12500, 5000),
    (12500, 125),
    (5000, 500),
    (5000, 2500),
    (2500, 250),
]


def measure_spike_in_power(options: argparse.Namespace, rng: np.random.Generator) -> Iterator[Row]:
    """Yield the area under the precision-recall curve for each pair of amounts, over proteins detected in either."""
    name = "proteomics_ramus_ups1"
    data, rows = load_dataset(options.data_directory, name, PREDICTION_DATASETS[name]), []
    is_spiked = pd.read_csv(options.data_directory / name / "truth.tsv", sep="\t", index_col=0)["changed"] == 1
    for amounts in AMOUNT_PAIRS:
        samples = data.samples[data.samples["ups1_amol"].isin(amounts)]
        matrix = data.matrix[samples.index].dropna(how="all")
        is_changed, pvalues_by_method = is_spiked[matrix.index].to_numpy(), {}
        for label, detection in {"perseo-cv": "auto", "detection=None": None}.items():
            result = pc.select_families(
                matrix, samples, "~ C(ups1_amol)", kind="positive", detection=detection, **RUN_OPTIONS
            )
            pvalues_by_method[label] = result.test()["pvalue"].reset_index(drop=True)
        with tempfile.TemporaryDirectory() as directory:
            matrix.set_axis(samples["ups1_amol"], axis=1).to_csv(f"{directory}/0.tsv", sep="\t", index=False)
            subprocess.run(["Rscript", Path(__file__).parent / "peers" / "detection.R", directory], check=True)
            pvalues_by_method |= dict(pd.read_csv(f"{directory}/0.csv").items())
        row = {method: compute_average_precision(pvalues, is_changed) for method, pvalues in pvalues_by_method.items()}
        row["untested with three values"] = int(
            (is_changed & (matrix.count(axis=1) >= 3).to_numpy() & pvalues_by_method["perseo-cv"].isna()).sum()
        )
        rows.append(row)
        yield {"amol": f"{amounts[0]} against {amounts[1]}", **row}
    yield {"amol": "mean", **pd.DataFrame(rows).mean().to_dict()}


def measure_fold_change_bias(options: argparse.Namespace, rng: np.random.Generator) -> Iterator[Row]:
    """Yield the slope of estimated on true fold changes. Infinite `width` means 20% missing at random."""
    for n_per_side, width in ((3, 0.7), (10, 0.7), (3, 0.1), (10, 0.1), (10, np.inf)):
        n_features, samples = options.features, pd.DataFrame({"side": np.repeat(["a", "b"], n_per_side)})
        effects = (rng.random(n_features) < 0.2) * rng.normal(0, 1.5, n_features)
        noise = rng.lognormal(np.log(0.35), 0.3, (n_features, 1)) * rng.normal(size=(n_features, 2 * n_per_side))
        log_values = (
            rng.normal(15, 1.5, (n_features, 1))
            + np.outer(effects * np.log(2), np.repeat([-0.5, 0.5], n_per_side))
            + noise
        )
        detection_probability = 0.98 * special.ndtr((log_values - 14) / width) if np.isfinite(width) else 0.8
        matrix = np.where(rng.random(log_values.shape) < detection_probability, np.exp(log_values), np.nan)
        row = {"a side": n_per_side, "width": width}
        for label, detection in {"auto": "auto", "None": None}.items():
            result = pc.select_families(matrix, samples, "~ side", detection=detection, **RUN_OPTIONS)
            table = result.test().reset_index(drop=True)
            is_changed = (effects != 0) & table["log2FoldChange"].notna()
            row[f"{label}: slope"] = np.polyfit(effects[is_changed], table["log2FoldChange"][is_changed], 1)[0]
            row[f"{label}: true calls"] = int((table["padj"][effects != 0] < 0.05).sum())
            row[f"{label}: % of nulls below 0.05"] = 100 * (table["pvalue"][effects == 0].dropna() < 0.05).mean()
            if detection:
                curve = result.plan.full_state.detection and result.plan.full_state.detection.mechanism
                row["learned"] = curve and f"{curve.midpoint:.2f}, {curve.width:.2f}, {curve.max_probability:.3f}"
        yield row


def measure_cost(options: argparse.Namespace, rng: np.random.Generator) -> Iterator[Row]:
    """Yield the CPU time of a default run, relative to that with `detection=None`."""
    for name in options.sets or ("proteomics_ramus_ups1", "proteomics_plaque_diann", "metabolomics_gastric_nmr"):
        data, seconds = load_dataset(options.data_directory, name, PREDICTION_DATASETS[name]), []
        design = data.design.replace("ups1_amol", "C(ups1_amol)")
        for detection in ("auto", None, "auto"):
            start = time.process_time()
            pc.select_families(
                data.matrix,
                data.samples,
                design,
                groups=data.groups,
                kind=data.kind,
                detection=detection,
                **RUN_OPTIONS,
            )
            seconds.append(time.process_time() - start)
        yield {"set": name, "ratio": seconds[2] / seconds[1]}


if __name__ == "__main__":
    PARTS = {"spike_in": measure_spike_in_power, "simulated": measure_fold_change_bias, "cost": measure_cost}
    run_parts(__doc__, PARTS, features=2000)
