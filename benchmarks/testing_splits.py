"""The comparisons of the testing benchmark: random splits of real samples, with and without simulated effects."""

from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pandas as pd

from benchmarks.datasets import DATASETS, PREDICTION_DATASETS, RealDataset, load_dataset

# By data set: the column and value that select the samples of one population, or None for all samples.
POPULATIONS = {
    "rnaseq_yeast48": ("condition", "WT"),
    "rnaseq_geuvadis": None,
    "rnaseq_gtex_abeille": None,
    "rnaseq_small_airway": ("dex", "control"),
    "rnaseq_tb_paired": ("treatment", "noninf"),
    "sc_mixology_celseq2": ("cell_line", "H1975"),
    "sc_kang_bcells": ("condition", "ctrl"),
    "sc_pbmc4k_10x": ("cluster", 1),
    "microbiome_mouse_diet": None,
    "microbiome_hmp2_longitudinal": None,
    "bsseq_ra_bank1": ("cell_type", "T_cell"),
    "metabolomics_gastric_nmr": ("Class", "HE"),
    "proteomics_plaque_diann": None,
    "proteomics_plasma_age": None,
    "methyl_tcga_coad": ("group", "tumor"),
    "microarray_all": ("lineage", "B"),
}
DONOR_COLUMNS = {
    "sc_kang_bcells": "donor",
    "microbiome_mouse_diet": "mouseID",
    "microbiome_hmp2_longitudinal": "donor",
    "proteomics_plaque_diann": "donor",
}
_MAX_SAMPLES_PER_DONOR = 6
_CHANGED_FRACTION = 0.1


@dataclass(frozen=True, eq=False)
class Split:
    """`samples` has the column `side`, with the values a and b. `effects` are the true log2 fold changes."""

    matrix: pd.DataFrame
    samples: pd.DataFrame
    kind: str
    trials: pd.DataFrame | None = None
    design: str = "~ side"
    groups: str | None = None
    effects: np.ndarray | None = None


def load_population(data_directory: Path, name: str) -> RealDataset:
    data = load_dataset(data_directory, name, (DATASETS | PREDICTION_DATASETS)[name])
    samples = data.samples.loc[data.matrix.columns]
    if condition := POPULATIONS[name]:
        samples = samples[samples[condition[0]].astype(str) == str(condition[1])]
    return replace(data, matrix=data.matrix[samples.index], samples=samples, groups=DONOR_COLUMNS.get(name))


def subsample_features(data: RealDataset, n_features: int, rng: np.random.Generator) -> RealDataset:
    """Return the data set with up to `n_features` random features, without filtering by abundance."""
    return replace(data, matrix=data.matrix.iloc[np.sort(rng.permutation(len(data.matrix))[:n_features])])


def draw_unpaired_split(data: RealDataset, n_per_side: int, rng: np.random.Generator) -> Split | None:
    if len(data.samples) < 2 * n_per_side:
        return None
    return _build_split(
        data, rng.choice(data.samples.index, 2 * n_per_side, replace=False), np.repeat(["a", "b"], n_per_side)
    )


def draw_paired_split(data: RealDataset, n_per_side: int, rng: np.random.Generator) -> Split | None:
    """Split each sample's counts binomially into a pair. Pair other data at random, within donors if there are any."""
    if data.kind == "count" and len(data.samples) >= n_per_side:
        counts = data.matrix[rng.choice(data.samples.index, n_per_side, replace=False)].round().astype(int)
        first_half = pd.DataFrame(rng.binomial(counts, 0.5), counts.index, counts.columns)
        matrix = pd.concat([first_half.add_suffix(" a"), (counts - first_half).add_suffix(" b")], axis=1)
        samples = pd.DataFrame({"side": np.repeat(["a", "b"], n_per_side), "pair": [*counts, *counts]}, matrix.columns)
        return Split(matrix, samples, "count", design="~ pair + side")
    if len(data.samples) < 2 * n_per_side:
        return None
    shuffled = data.samples.sample(frac=1, random_state=rng)
    sample_ids = (shuffled.sort_values(data.groups, kind="stable") if data.groups else shuffled).index
    pairs = rng.permutation(sample_ids[: len(sample_ids) // 2 * 2].to_numpy().reshape(-1, 2))[:n_per_side]
    split = _build_split(data, pairs.ravel(), np.tile(["a", "b"], n_per_side))
    return replace(split, samples=split.samples.assign(pair=pairs[:, 0].repeat(2)), design="~ C(pair) + side")


def draw_grouped_split(data: RealDataset, n_per_side: int, rng: np.random.Generator) -> Split | None:
    """Assign donors to sides at random, so that all samples of a donor are on one side."""
    if data.groups is None or data.samples[data.groups].nunique() < 2 * n_per_side:
        return None
    donor_ids = data.samples[data.groups].sample(frac=1, random_state=rng)
    drawn_donors = rng.choice(donor_ids.unique(), 2 * n_per_side, replace=False)
    donor_ids = donor_ids[donor_ids.isin(drawn_donors)].groupby(donor_ids).head(_MAX_SAMPLES_PER_DONOR)
    split = _build_split(data, donor_ids.index, np.where(donor_ids.isin(drawn_donors[:n_per_side]), "a", "b"))
    return replace(split, samples=split.samples.assign(donor=donor_ids), groups="donor")


def thin_counts(split: Split, rng: np.random.Generator) -> Split:
    """Add fold changes of 1.4 to 4 to a tenth of the genes, by binomial thinning of the counts of one side."""
    n_features = len(split.matrix)
    effects = (
        (rng.random(n_features) < _CHANGED_FRACTION) * rng.choice([-1, 1], n_features) * rng.uniform(0.5, 2, n_features)
    )
    keep_probability = 2.0 ** np.minimum(np.outer(effects, np.where(split.samples["side"] == "b", 1, -1)), 0)
    counts = rng.binomial(split.matrix.round().astype(int), keep_probability)
    return replace(split, matrix=pd.DataFrame(counts, split.matrix.index, split.matrix.columns), effects=effects)


def draw_prevalence_split(data: RealDataset, keep_probability: float, rng: np.random.Generator) -> Split:
    """Draw one sample per donor. In 20% of taxa, keep side b's values with `keep_probability`, else zero them."""
    sample_ids = data.samples.sample(frac=1, random_state=rng).groupby(data.groups).head(1).index
    split = _build_split(data, sample_ids, np.resize(["a", "b"], len(sample_ids)))
    is_changed = rng.random(len(split.matrix)) < 0.2
    is_zeroed = np.outer(is_changed, split.samples["side"] == "b") & (rng.random(split.matrix.shape) > keep_probability)
    return replace(split, matrix=split.matrix.mask(is_zeroed, 0.0), effects=is_changed * np.log2(keep_probability))


def draw_split_with_bad_replicates(data: RealDataset, n_per_side: int, n_bad: int, rng: np.random.Generator) -> Split:
    """Draw wild-type yeast samples, with `n_bad` known bad replicates on each side, and add effects by thinning."""
    clean_ids, bad_ids = (
        rng.permutation(data.samples.index[data.samples["bad_replicate"] == flag]) for flag in ("no", "yes")
    )
    sample_ids = [*bad_ids[: 2 * n_bad], *clean_ids[: 2 * (n_per_side - n_bad)]]
    return thin_counts(_build_split(data, sample_ids, np.resize(["a", "b"], len(sample_ids))), rng)


def simulate_heavy_tailed_split(n_per_side: int, n_features: int, rng: np.random.Generator) -> Split:
    """Simulate Poisson counts whose log rates have t noise with 3 degrees of freedom. A tenth have an effect."""
    is_changed = np.arange(n_features) < n_features * _CHANGED_FRACTION
    effect = is_changed * rng.choice([-1, 1], n_features) * rng.uniform(0.3, 1.0, n_features)
    intercept, spread = rng.normal(5, 1.5, (n_features, 1)), rng.lognormal(np.log(0.25), 0.3, (n_features, 1))
    noise = spread * rng.standard_t(3, (n_features, 2 * n_per_side))
    log_rate = intercept + np.outer(effect, np.repeat([0, 1], n_per_side)) + noise + rng.normal(0, 0.2, 2 * n_per_side)
    matrix = pd.DataFrame(rng.poisson(np.exp(np.minimum(log_rate, 20)))).add_prefix("s").add_prefix("g", axis=0)
    samples = pd.DataFrame({"side": np.repeat(["a", "b"], n_per_side)}, matrix.columns)
    return Split(matrix, samples, "count", effects=effect / np.log(2))


def _build_split(data: RealDataset, sample_ids: np.ndarray, sides: np.ndarray) -> Split:
    matrix, samples = data.matrix[sample_ids], pd.DataFrame({"side": sides}, pd.Index(sample_ids))
    return Split(matrix, samples, data.kind, None if data.trials is None else data.trials.loc[matrix.index, sample_ids])
