"""Normalised matrices, centiles and simulation, on real data and against their peers.

Usage: python benchmarks/uses.py DATA_DIRECTORY {spread,batch,centiles,simulation}

`spread` and `batch` need R with DESeq2, edgeR, limma and sva. docs/using-the-fits.md has the figures.
"""

import argparse
import subprocess
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
from datasets import DATASETS, PREDICTION_DATASETS, RealDataset, load_dataset
from matplotlib import pyplot

import perseo_cv as pc

run_selection = partial(pc.select_families, n_jobs=1, progress=False)


def load_feature_subset(options: argparse.Namespace, name: str) -> tuple[RealDataset, pd.DataFrame]:
    data = load_dataset(options.data_directory, name, (DATASETS | PREDICTION_DATASETS)[name])
    return data, data.matrix.sample(min(options.features, len(data.matrix)), random_state=0)


def run_r_peers(counts: pd.DataFrame, samples: pd.DataFrame, *arguments: str) -> dict[str, pd.DataFrame]:
    with tempfile.TemporaryDirectory() as directory_name:
        directory = Path(directory_name)
        counts.round().astype(int).to_csv(directory / "counts.tsv", sep="\t")
        samples.to_csv(directory / "samples.tsv", sep="\t")
        script = Path(__file__).parent / "peers" / "uses.R"
        subprocess.run(["Rscript", script, directory, *arguments], check=True, capture_output=True)
        outputs = {path.stem: pd.read_csv(path, index_col=0).to_numpy() for path in sorted(directory.glob("*.csv"))}
    return {method: pd.DataFrame(values, counts.index, counts.columns) for method, values in outputs.items()}


def fit_least_squares(values: pd.DataFrame, design: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the least-squares coefficients (n_columns, n_features) and the residuals (n_features, n_samples)."""
    coefficients = np.linalg.lstsq(design, values.to_numpy(float).T)[0]
    return coefficients, values.to_numpy(float) - (design @ coefficients).T


def measure_variance_stabilisation(options: argparse.Namespace) -> pd.DataFrame:
    """Return the ratio of the maximum to the minimum median residual sd, over deciles of genes with mean count >= 1."""
    rows = {}
    for name in options.sets or [name for name in DATASETS | PREDICTION_DATASETS if name.startswith("rnaseq")]:
        data, counts = load_feature_subset(options, name)
        result = run_selection(counts, data.samples, data.design)
        means = (counts / result.size_factors).mean(axis=1)
        methods = {"perseo-cv": result.normalise(), **run_r_peers(counts, data.samples, "vst", data.design)}
        methods["log2(count + 1)"] = np.log2(counts / result.size_factors + 1)
        rows[name] = {}
        for method, values in methods.items():
            sds = pd.Series(fit_least_squares(values, result.study.designs["mu"].matrix)[1].std(axis=1), counts.index)
            medians = sds[means >= 1].groupby(pd.qcut(means[means >= 1], 10)).median()
            rows[name][method] = medians.max() / medians.min()
    return pd.DataFrame(rows).T


def measure_batch_removal(options: argparse.Namespace) -> pd.DataFrame:
    """Add group and batch effects to real counts by binomial thinning, and measure what remains after each method.

    A fifth of the genes get a group effect with sd 1 in log2. Every gene gets a batch effect with sd 0.5, and in the
    second batch further noise whose sd is uniform from 0 to 0.6.
    """
    all_counts = load_feature_subset(options, "rnaseq_geuvadis")[1]
    rng, n_genes, tables = np.random.default_rng(0), len(all_counts), {}
    for layout, n_samples, overlap in (
        ("balanced", 85, 0.5),
        ("unbalanced", 85, 0.8),
        ("unbalanced, 16 samples", 16, 0.75),
    ):
        real_counts, order = all_counts.iloc[:, :n_samples], rng.permutation(n_samples)
        group = (order % 2).astype(float)
        in_second_batch = np.where(order < overlap * n_samples, group, 1 - group)
        samples = pd.DataFrame(
            {"group": np.where(group, "b", "a"), "batch": np.where(in_second_batch, "y", "x")}, real_counts.columns
        )
        group_effects = rng.normal(0, 1, n_genes) * (rng.random(n_genes) < 0.2)
        batch_effects = rng.normal(0, 0.5, n_genes)
        noise = rng.uniform(0, 0.6, (n_genes, 1)) * rng.normal(size=real_counts.shape)
        group_signal = np.outer(group_effects, group)
        batch_signal = (batch_effects[:, None] + noise) * in_second_batch
        batch_signal -= batch_effects[:, None] * in_second_batch.mean()
        max_signal = np.maximum(group_signal + batch_signal, group_signal).max(axis=1, keepdims=True)
        batch_free_counts, counts = (
            pd.DataFrame(
                rng.binomial(real_counts.to_numpy(int), 2 ** (signal - max_signal)),
                real_counts.index,
                real_counts.columns,
            )
            for signal in (group_signal, group_signal + batch_signal)
        )
        result = run_selection(counts, samples, "~ group + batch", sigma_design="~ batch")
        peer_outputs = run_r_peers(counts, samples, "batch")
        methods = {
            "before the batch was planted": _log_normalise(batch_free_counts),
            "not removed": _log_normalise(counts),
            "perseo-cv, stabilised": result.normalise(remove="batch"),
            "perseo-cv, original": _log_normalise(result.normalise(remove="batch", scale="original")),
            "vst, removeBatchEffect": peer_outputs["vst"],
            "removeBatchEffect": peer_outputs["removeBatchEffect"],
            "ComBat_seq": _log_normalise(peer_outputs["ComBat_seq"]),
        }
        expected = methods["before the batch was planted"]
        metrics = {
            name: _measure_remaining_effects(values, expected, group, in_second_batch, group_effects, batch_effects)
            for name, values in methods.items()
        }
        tables[layout] = pd.DataFrame(metrics).T
    return pd.concat(tables)


def _log_normalise(counts: pd.DataFrame) -> pd.DataFrame:
    logs = np.log2(counts + 0.5)
    return logs - logs.sub(logs.mean(axis=1), axis=0).median()


def _measure_remaining_effects(
    values: pd.DataFrame,
    expected: pd.DataFrame,
    group: np.ndarray,
    in_second_batch: np.ndarray,
    group_effects: np.ndarray,
    batch_effects: np.ndarray,
) -> dict[str, float]:
    design = np.column_stack([np.ones(len(group)), group, in_second_batch])
    coefficients, residuals = fit_least_squares(values, design)
    log_ratios = np.log2(
        residuals[:, in_second_batch == 1].std(axis=1) / residuals[:, in_second_batch == 0].std(axis=1)
    )
    # As in a downstream analysis, the design omits the batch.
    (_, estimated_effects), group_residuals = fit_least_squares(values, design[:, :2])
    probabilities = np.linspace(0.02, 0.98, 49)
    first_quantiles, second_quantiles = (
        np.quantile(group_residuals[:, in_second_batch == batch_index], probabilities, axis=1) for batch_index in (0, 1)
    )
    error = (values - expected).sub((values - expected).mean(axis=1), axis=0)
    return {
        "distance": np.abs(first_quantiles - second_quantiles).mean(),  # Wasserstein distance of the batches, in log2.
        "location": np.sqrt(np.square(coefficients[2]).mean()),
        "location slope": np.polyfit(batch_effects, coefficients[2], 1)[0],
        "scale": np.sqrt(np.square(log_ratios).mean()),
        "error": np.sqrt(np.square(error - error.mean()).to_numpy().mean()),
        "group slope": np.polyfit(group_effects, estimated_effects, 1)[0],
    }


def measure_centile_coverage(options: argparse.Namespace) -> pd.DataFrame:
    """Return the held-out coverage of the 90% prediction interval, by third of the age range, over five outer folds."""
    data, matrix = load_feature_subset(options, "proteomics_plasma_age")
    samples, rows = data.samples, {}
    folds, age_bins = np.random.default_rng(0).permutation(len(samples)) % 5, pd.cut(samples["age"], 3, precision=0)
    for design, sigma_design in (
        ("~ age + sex", "~ 1"),
        ("~ age + sex", "~ age"),
        ("~ bs(age, df=4) + sex", "~ bs(age, df=4)"),
        ("~ age + sex + cohort", "~ age + cohort"),
    ):
        coverage = pd.Series(np.nan, samples.index)
        for fold in range(5):
            result = run_selection(matrix.loc[:, folds != fold], samples, design, sigma_design=sigma_design)
            test_matrix = matrix.loc[:, folds == fold]
            band = result.predict(samples, matrix=test_matrix, quantiles=(0.05, 0.95))
            lower, upper = (band[name].unstack().reindex_like(test_matrix) for name in ("q0.05", "q0.95"))
            coverage[test_matrix.columns] = ((lower <= test_matrix) & (test_matrix <= upper)).mean()
        rows[design, sigma_design] = (100 * coverage).groupby(age_bins).agg(["mean", "sem"]).stack()
    return pd.DataFrame(rows).T


def compare_simulated_counts(options: argparse.Namespace) -> pd.DataFrame:
    """Compare simulated matrices with the real ones, by summary statistics and by the families selected on each."""
    names, rows = options.sets or ["rnaseq_geuvadis", "sc_pbmc4k_10x"], {}
    figure, axes = pyplot.subplots(len(names), 4, figsize=(12, 3.1 * len(names)), layout="constrained", squeeze=False)
    for name, panels in zip(names, axes, strict=True):
        data, real = load_feature_subset(options, name)
        result = run_selection(real, data.samples, data.design)
        simulated = result.simulate()
        abundant_ids = real.mean(axis=1).nlargest(200).index
        statistics_pair = [
            _compute_statistics(counts, result.size_factors, abundant_ids) for counts in (real, simulated)
        ]
        rows[name] = {}
        for ax, statistic in zip(panels, statistics_pair[0], strict=True):
            x, y = (statistics[statistic] for statistics in statistics_pair)
            x, y = x[np.isfinite(x + y)], y[np.isfinite(x + y)]
            rows[name] |= {
                f"{statistic}: real": x.mean(),
                f"{statistic}: simulated": y.mean(),
                f"{statistic}: r": np.corrcoef(x, y)[0, 1],
            }
            rows[name][f"{statistic}: ratio of sds"] = y.std() / x.std()
            ax.scatter(x, y, s=3, linewidths=0, alpha=0.3, color="#0072b2", rasterized=True)
            ax.axline((x.mean(), x.mean()), slope=1, color="#333333", linewidth=0.7)
            ax.set(title=statistic, xlabel="real", ylabel=f"{name}\nsimulated" if ax is panels[0] else None)
        for source, source_result in (
            ("real", result),
            ("simulated", run_selection(simulated, data.samples, data.design)),
        ):
            win_fractions = (
                source_result.best["family"].value_counts(normalize=True).reindex(result.candidates, fill_value=0)
            )
            rows[name] |= {f"share of {family}: {source}": fraction for family, fraction in win_fractions.items()}
    figure.savefig(options.figure, dpi=80)
    return pd.DataFrame(rows).sort_index()


@np.errstate(all="ignore")
def _compute_statistics(counts: pd.DataFrame, size_factors: pd.Series, abundant_ids: pd.Index) -> dict[str, np.ndarray]:
    scaled = counts / size_factors
    return {
        "log10 mean": np.log10(scaled.mean(axis=1).to_numpy()),
        "log10 variance": np.log10(scaled.var(axis=1).to_numpy()),
        "share of zeros": (counts == 0).mean(axis=1).to_numpy(),
        "correlation": np.corrcoef(np.log1p(scaled.loc[abundant_ids]))[np.triu_indices(len(abundant_ids), 1)],
    }


def main() -> None:
    parts = {
        "spread": measure_variance_stabilisation,
        "batch": measure_batch_removal,
        "centiles": measure_centile_coverage,
        "simulation": compare_simulated_counts,
    }
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data_directory", type=Path)
    parser.add_argument("part", choices=parts)
    parser.add_argument("--features", type=int, default=2000, help="The number of features to draw from each matrix.")
    parser.add_argument("--sets", nargs="+", help="Other data sets, for spread and simulation.")
    parser.add_argument("--figure", type=Path, default=Path("simulation.png"))
    options = parser.parse_args()
    print(parts[options.part](options).round(3).to_string())


if __name__ == "__main__":
    main()
