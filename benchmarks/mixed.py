"""Random intercepts and smoothers: false positives, power, prediction and speed, against limma, edgeR and glmmTMB.

Run as `python -m benchmarks.mixed DATA_DIRECTORY`. The parts `power` and `speed` need R with edgeR, statmod and
glmmTMB.
"""

import argparse
import itertools
import subprocess
import tempfile
import time
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

import perseo_cv as pc
from benchmarks.datasets import PREDICTION_DATASETS, RealDataset, load_dataset
from benchmarks.rows import Row, run_parts
from benchmarks.testing import compute_average_precision, run_contrast_test
from benchmarks.testing_splits import Split, subsample_features, thin_counts

# By data set: the donor column, a factor that varies within donors, and whether a donor's samples at one level of that
# factor are replicates.
DONOR_DESIGNS = {
    "rnaseq_tb_paired": ("donor", "treatment", False),
    "sc_kang_bcells": ("donor", "condition", True),
    "microbiome_mouse_diet": ("mouseID", "diet", False),
    "proteomics_plaque_diann": ("donor", "group", True),
}
RUN_OPTIONS: dict[str, Any] = {"n_jobs": 1, "progress": False}
_MAX_REPLICATES = 40


def load_donor_dataset(data_directory: Path, name: str) -> RealDataset:
    data = load_dataset(data_directory, name, PREDICTION_DATASETS[name])
    donor_column, within_column, has_replicates = DONOR_DESIGNS[name]
    samples = pd.DataFrame({"donor": data.samples[donor_column].astype(str), "within": data.samples[within_column]})
    design = "~ within + side + (1 | donor)"
    if has_replicates:
        design += " + (1 | donor:within)"
    return replace(data, samples=samples.loc[data.matrix.columns], design=design)


def draw_donor_split(data: RealDataset, donors_per_side: int, between_donors: bool, rng: np.random.Generator) -> Split:
    """Draw `2 * donors_per_side` donors.

    With `between_donors`, whole donors are assigned to sides. Otherwise each donor's samples or sets of replicates are.
    """
    drawn_donors = rng.choice(data.samples["donor"].unique(), 2 * donors_per_side, replace=False)
    samples = data.samples[data.samples["donor"].isin(drawn_donors) & (data.matrix.sum() > 0)].sample(
        frac=1, random_state=rng
    )
    samples = samples.groupby(["donor", "within"]).head(_MAX_REPLICATES)
    if between_donors:
        is_b = samples["donor"].isin(drawn_donors[donors_per_side:])
    elif "donor:within" in data.design or len(samples) == 4 * donors_per_side:
        is_b = samples["donor"].isin(drawn_donors[donors_per_side:]) ^ (samples["within"] == samples["within"].iloc[0])
    else:
        is_b = samples.groupby("donor").cumcount() % 2 == 1
    samples = samples.assign(side=np.where(is_b, "b", "a"))
    return Split(data.matrix[samples.index], samples, data.kind, design=data.design)


def add_effects(split: Split, rng: np.random.Generator) -> Split:
    """Add effects to counts by binomial thinning, and to intensities by multiplying by the same fold changes."""
    if split.kind == "count":
        split = thin_counts(split, rng)
        has_counts = split.matrix.sum() > 0
        return replace(split, matrix=split.matrix.loc[:, has_counts], samples=split.samples[has_counts])
    effects = thin_counts(replace(split, matrix=split.matrix.isna()), rng).effects
    return replace(split, matrix=split.matrix * 2 ** np.outer(effects, split.samples["side"] == "b"), effects=effects)


def list_side_sizes(data: RealDataset) -> list[int]:
    """Return the numbers of donors per side: 4, and the maximum for `data` if that is at least 6."""
    max_per_side = data.samples["donor"].nunique() // 2
    return [4, max_per_side] if max_per_side >= 6 else [4]


def run_peer(method: str, splits: Sequence[Split]) -> list[pd.Series]:
    with tempfile.TemporaryDirectory() as directory:
        for i, split in enumerate(splits):
            split.matrix.to_csv(f"{directory}/{i}.tsv", sep="\t", index=False)
            split.samples.to_csv(f"{directory}/{i}.samples", sep="\t", index=False)
        subprocess.run(["Rscript", Path(__file__).parent / "peers" / "mixed.R", method, directory], check=True)
        return [pd.read_csv(f"{directory}/{i}.csv")["value"] for i in range(len(splits))]


def measure_power(options: argparse.Namespace, rng: np.random.Generator) -> Iterator[Row]:
    """Yield the area under the precision-recall curve, and the percentage of null p-values below 0.05."""
    for name in options.sets or DONOR_DESIGNS:
        data = load_donor_dataset(options.data_directory, name)
        method = "test_pseudobulk" if name.startswith("sc_") else "test_blocked"
        for donors_per_side, between_donors in itertools.product(list_side_sizes(data), (True, False)):
            subsets = (subsample_features(data, options.features, rng) for _ in range(options.splits))
            splits = [
                add_effects(draw_donor_split(subset, donors_per_side, between_donors, rng), rng) for subset in subsets
            ]
            pvalues_by_method = {
                "ours": [run_contrast_test(split)["pvalue"] for split in splits],
                "peer": run_peer(method, splits),
            }
            row: Row = {"set": name, "donors": 2 * donors_per_side, "change": "between" if between_donors else "within"}
            for label, split_pvalues in pvalues_by_method.items():
                pairs = [(pvalues, split.effects != 0) for pvalues, split in zip(split_pvalues, splits, strict=True)]
                null_pvalues = pd.concat([pvalues[~is_changed] for pvalues, is_changed in pairs]).dropna()
                row[f"{label}: area"] = np.mean([compute_average_precision(*pair) for pair in pairs])
                row[f"{label}: % below 0.05"] = 100 * (null_pvalues < 0.05).mean()
            yield row


def measure_false_positives(options: argparse.Namespace, rng: np.random.Generator) -> Iterator[Row]:
    """Yield the percentage of p-values below each alpha when whole donors are assigned to sides at random."""
    for name in options.sets or DONOR_DESIGNS:
        data = load_donor_dataset(options.data_directory, name)
        for donors_per_side in list_side_sizes(data):
            subsets = (subsample_features(data, options.features, rng) for _ in range(options.splits))
            pvalues = pd.concat(
                [
                    run_contrast_test(draw_donor_split(subset, donors_per_side, True, rng))["pvalue"]
                    for subset in subsets
                ]
            ).dropna()
            percentages = {f"% below {alpha}": 100 * (pvalues < alpha).mean() for alpha in (0.05, 0.001)}
            yield {"set": name, "donors a side": donors_per_side, "tests": len(pvalues), **percentages}


def compare_smoothers(options: argparse.Namespace, rng: np.random.Generator) -> Iterator[Row]:
    """Yield each age term's held-out log-score per value over three outer folds, minus that of the linear term."""
    plasma = load_dataset(options.data_directory, "proteomics_plasma_age", PREDICTION_DATASETS["proteomics_plasma_age"])
    age, n_per_shape = rng.uniform(20, 80, 150), options.features // 3
    shapes = [np.zeros((n_per_shape, 150)), np.outer(rng.normal(0, 0.01, n_per_shape), age - 50)]
    shapes.append(
        0.4 * np.sin(np.outer(1 / rng.uniform(3, 12, n_per_shape), age) + rng.uniform(0, 7, (n_per_shape, 1)))
    )
    counts = pd.DataFrame(
        rng.poisson(rng.gamma(10, 0.1 * np.exp(np.vstack(shapes) + rng.normal(4, 1, (3 * n_per_shape, 1)))))
    )
    cases = {
        "proteomics_plasma_age": (subsample_features(plasma, options.features, rng).matrix, plasma.samples, " + sex"),
        "flat, straight and wavy": (counts, pd.DataFrame({"age": age}), ""),
    }
    for name, (matrix, samples, other_terms) in cases.items():
        scores: dict[str, float] = dict.fromkeys(("age", "ns(age, df=3)", "ns(age, df=8)", "pb(age)"), 0.0)
        for test_ids in np.array_split(rng.permutation(matrix.columns), 3):
            for term in scores:
                result = pc.select_families(
                    matrix.drop(columns=test_ids), samples.drop(test_ids), f"~ {term}{other_terms}", **RUN_OPTIONS
                )
                table = result.validate(matrix[test_ids], samples.loc[test_ids], crps=False)
                scores[term] += (table["log_score"] / table["n"]).mean() / 3
        yield {"set": name} | {f"{term}, millinats": 1000 * (score - scores["age"]) for term, score in scores.items()}


def measure_speed(options: argparse.Namespace, rng: np.random.Generator) -> Iterator[Row]:
    """Yield ratios of CPU times: glmmTMB's to perseo-cv's, and each design's to that of `~ within`."""

    def time_selection(matrix: pd.DataFrame, samples: pd.DataFrame, design: str, **selection_options: object) -> float:
        pc.select_families(matrix[:12], samples, design, **RUN_OPTIONS, **selection_options)
        start = time.process_time()
        pc.select_families(matrix, samples, design, **RUN_OPTIONS, **selection_options)
        return time.process_time() - start

    data = subsample_features(load_donor_dataset(options.data_directory, "rnaseq_tb_paired"), 2000, rng)
    peer_seconds = run_peer("time_glmmtmb", [Split(data.matrix[:6], data.samples, "count")])[0][1:].mean()
    for label, selection_options in {"learned priors": {}, "shrinkage=0": {"shrinkage": 0}}.items():
        perseo_seconds = (
            time_selection(data.matrix, data.samples, "~ within + (1 | donor)", families=["NBI"], **selection_options)
            / 2000
        )
        yield {"case": f"glmmTMB over one NBI model, {label}", "ratio": peer_seconds / perseo_seconds}
    for n_donors in (25, 100, 400):
        samples = pd.DataFrame({"donor": np.arange(2 * n_donors) // 2, "within": np.tile(["a", "b"], n_donors)})
        log_mean = rng.normal(4, 1.5, (500, 1)) + rng.normal(0, 0.4, (500, n_donors)).repeat(2, axis=1)
        counts = pd.DataFrame(rng.poisson(rng.gamma(10, 0.1 * np.exp(log_mean))))
        baseline_seconds = time_selection(counts, samples, "~ within")
        for term in ("(1 | donor)", "C(donor)"):
            yield {
                "case": f"{n_donors} donors, {term}",
                "ratio": time_selection(counts, samples, f"~ within + {term}") / baseline_seconds,
            }


if __name__ == "__main__":
    PARTS = {
        "null": measure_false_positives,
        "power": measure_power,
        "curves": compare_smoothers,
        "speed": measure_speed,
    }
    run_parts(__doc__, PARTS, splits=10, features=500)
