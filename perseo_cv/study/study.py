"""The `Study`: all input of a run, validated once and converted to the form that fitting needs.

For single-cell counts it also finds the strata: sets of samples that no design and no grouping distinguishes.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from perseo_cv.data.alignment import align_per_sample, reject_ambiguous_order
from perseo_cv.data.chunks import Assay, Chunk, SparseChunk
from perseo_cv.data.ids import argsort_ids
from perseo_cv.data.kind_evidence import is_percentage_or_proportion, is_relative_abundance
from perseo_cv.data.kinds import COUNT, MIN_FEATURES_FOR_SIZE_FACTORS
from perseo_cv.data.pipeline import as_dataset
from perseo_cv.data.values import summarise_values
from perseo_cv.design.basis import has_constant
from perseo_cv.design.covariates import Covariates, find_covariates, reject_misread_columns
from perseo_cv.design.design import Design, build_design, choose_absorbed_factor
from perseo_cv.design.expressions import as_labels, reject_misspelt_levels
from perseo_cv.design.formulas import parse_formula
from perseo_cv.design.random_terms import find_outermost_intercept
from perseo_cv.errors import InputError
from perseo_cv.numerics.arrays import Ints
from perseo_cv.study.detection_limits import CENSORABLE_KINDS, is_auto_detection, resolve_detection_limits
from perseo_cv.study.folds import Split, as_seed, build_splits
from perseo_cv.study.notes import describe_designs, describe_resampling, describe_values
from perseo_cv.study.samples import align_option, select_usable_samples

# With fewer samples, in total or in the average stratum, compression to weighted rows costs more than it saves.
MIN_SAMPLES_FOR_COMPRESSION = 200
_MIN_MEAN_STRATUM_SIZE = 24


@dataclass(frozen=True, eq=False, repr=False)
class Study(Assay):
    """The samples that a run uses, with their designs and splits."""

    mass_points: tuple[float, ...]  # Which of 0 and 1 occur exactly in a continuous matrix, and so need a point mass.
    designs: dict[str, Design]
    splits: tuple[Split, ...]
    has_size_factors: bool  # Whether size factors are to be estimated.
    learns_detection: bool  # Whether to analyse missing values for a detection curve and for unmeasured blocks.
    clusters: np.ndarray  # Each sample's group code, or its index if there are no groups.
    groups: str | None  # The name of the grouping variable.
    group_labels: np.ndarray | None
    source_columns: dict[str, str]  # The sample-table columns that were passed as "trials" and "offset", if any.
    seed: int
    cv_description: str
    notes: tuple[str, ...]

    @cached_property
    def sample_indices(self) -> np.ndarray:
        """The indices of all samples, sorted by id."""
        return argsort_ids(self.dataset.sample_ids)

    @cached_property
    def strata(self) -> np.ndarray | None:
        """Each sample's stratum, or None if the data cannot be compressed.

        Compression needs many samples of mostly zero counts, without missing values or per-feature offsets.
        """
        has_feature_offsets = self.user_offset is not None and self.user_offset.shape[0] > 1
        if (
            self.kind is not COUNT
            or self.dataset.zero_is_missing
            or self.detection_limits is not None
            or has_feature_offsets
        ):
            return None
        if (labels := _find_strata(set(self.designs.values()), self.clusters, self.sample_indices)) is None:
            return None
        n_non_zero, max_counts = self.count_summary
        return labels if 2 * n_non_zero.mean() <= len(labels) and not np.isnan(max_counts).any() else None

    def get_chunk_for_fitting(self, feature_indices: np.ndarray, compressed: bool) -> Chunk | SparseChunk:
        """Return the features at `feature_indices`: sparse if `compressed` and the study has strata, else dense."""
        if not compressed or self.strata is None:
            return self.get_chunk(feature_indices)
        counts = self.get_sparse_counts(feature_indices)
        return SparseChunk(counts, feature_indices, self.strata, self.get_user_offset(feature_indices))

    @property
    def mass_suffix(self) -> str:
        """The suffix of a candidate's name, such as "+0", that adds the point masses that the matrix needs."""
        return "+" + "".join(f"{point:.0f}" for point in self.mass_points) if self.mass_points else ""

    @property
    def conventional_candidate(self) -> str:
        """The name of the candidate that is conventionally fitted to every feature of this kind of data."""
        return self.kind.default_candidates[0] + self.mass_suffix

    @property
    def has_unmodelled_groups(self) -> bool:
        """Whether the samples have groups that are not modelled by a random intercept."""
        return self.groups not in (None, *(term.name for term in self.designs["mu"].model_matrix.random_terms))

    def __repr__(self) -> str:
        return f"<Study of {self.dataset!r}, {self.cv_description}>"


def prepare_study(
    matrix: Any,
    samples: pd.DataFrame | None = None,
    design: Any = "~ 1",
    *,
    sigma_design: Any = "~ 1",
    nu_design: Any = "~ 1",
    tau_design: Any = "~ 1",
    cv: Any = 5,
    groups: Any = None,
    kind: str = "auto",
    trials: Any = None,
    offset: Any = "auto",
    layer: str | None = None,
    detection: Any = "auto",
    rng: int | np.random.Generator | None = 0,
) -> Study:
    """Validate the input of a run, and build its designs and splits. `cv=None` builds no splits."""
    seed = as_seed(rng)
    is_auto_offset = isinstance(offset, str) and offset == "auto"
    offset_argument = None if is_auto_offset else offset
    input_assay = _build_assay(matrix, samples, kind, trials, offset_argument, layer)
    sample_table = input_assay.dataset.samples
    design_options = {"design": design, "sigma_design": sigma_design, "nu_design": nu_design, "tau_design": tau_design}
    reject_ambiguous_order(input_assay.dataset, design_options, {"cv": cv, "groups": groups})
    reject_misread_columns(input_assay.dataset, design_options.values())

    covariates_by_parameter = _find_all_covariates(design_options, sample_table)
    unique_covariates = list(dict.fromkeys(covariates_by_parameter.values()))
    group_table = _build_group_table(groups, sample_table, unique_covariates)
    offset_description = _describe_fixed_offsets(input_assay, is_auto_offset)
    has_size_factors = offset_description is None
    required_tables = [*(covariates.table for covariates in unique_covariates), group_table]
    assay, is_usable = select_usable_samples(input_assay, required_tables, has_size_factors)
    dataset = assay.dataset
    if len(dataset.sample_ids) == 1:
        raise InputError(
            f"The matrix has a single sample, {dataset.sample_ids[0]}, but selecting a family requires variation "
            "between samples. Put all samples in one matrix, with one column per sample."
        )

    designs, scale_notes = _build_designs(covariates_by_parameter, is_usable, assay.kind.has_arbitrary_unit)
    group_name = next(iter(group_table.columns), None)
    group_labels = None if group_name is None else as_labels(group_table.loc[is_usable, group_name]).values
    if groups is None and (outer_term := find_outermost_intercept(designs["mu"].model_matrix.random_terms)):
        columns = [as_labels(dataset.samples[name]).values for name in sorted(outer_term.variables)]
        group_name, group_labels = outer_term.name, np.array(list(map(":".join, zip(*columns, strict=True))), object)
    clusters = np.arange(is_usable.sum()) if group_labels is None else np.unique(group_labels, return_inverse=True)[1]
    unique_designs = list(dict.fromkeys(designs.values()))
    resampling = build_splits(cv, sample_table, is_usable, unique_designs, group_labels, seed, groups is not None)

    summary, limits = summarise_values(dataset.values), resolve_detection_limits(detection, dataset)
    n_entries = len(dataset.features) * len(dataset.sample_ids)
    has_missing = summary.n_observed < n_entries or (dataset.zero_is_missing and summary.n_zeros > 0)
    learns_detection = is_auto_detection(detection) and dataset.kind in CENSORABLE_KINDS and bool(has_missing)
    atoms = () if limits is not None and np.isfinite(limits).all() else assay.kind.atoms

    cv_description = resampling.description
    if group_name and not any(np.isin(clusters[test], clusters[train]).any() for train, test in resampling.splits):
        cv_description += f", never splitting a {group_name}"
    n_clusters = int(clusters.max()) + 1
    notes = (
        *describe_values(assay.kind, summary, n_entries, learns_detection or limits is not None),
        *([] if offset_description is None else [f"Offsets: {offset_description}."]),
        *describe_designs(designs),
        *scale_notes,
        *describe_resampling(resampling, cv_description, n_clusters, "group" if group_name else "sample"),
        *dataset.notes,
    )
    column_options = {"trials": trials, "offset": offset_argument}
    return Study(
        dataset,
        assay.trials,
        assay.user_offset,
        mass_points=tuple(atom for atom in atoms if atom in (summary.minimum, summary.maximum)),
        designs=designs,
        splits=tuple(resampling.splits),
        has_size_factors=has_size_factors,
        detection_limits=limits,
        learns_detection=learns_detection,
        clusters=clusters,
        groups=group_name,
        group_labels=group_labels,
        source_columns={option: name for option, name in column_options.items() if isinstance(name, str)},
        seed=seed,
        cv_description=cv_description,
        notes=notes,
    )


def _build_assay(matrix: Any, samples: Any, kind: str, trials: Any, offset: Any, layer: str | None) -> Assay:
    if trials is not None and kind not in ("auto", "binomial"):
        raise InputError(f"Trials make the data binomial, but kind is {kind!r}. Omit trials or kind.")
    dataset = as_dataset(matrix, samples, kind=kind if trials is None else "binomial", layer=layer)
    if trials is None and dataset.kind == "binomial":
        raise InputError("Binomial data need trials. Pass trials as a number, or one per sample or per matrix entry.")
    return Assay(
        dataset, align_option(trials, "trials", dataset, matrix), align_option(offset, "offset", dataset, matrix)
    )


def _find_all_covariates(design_options: dict[str, Any], samples: pd.DataFrame) -> dict[str, Covariates]:
    """Return the covariates of each parameter. Parameters with the same formula or design matrix share one object."""
    covariates_by_design: dict[str | int, Covariates] = {}
    covariates_by_parameter = {}
    for option, design in design_options.items():
        key = design.strip() if isinstance(design, str) else id(design)
        if key not in covariates_by_design:
            covariates_by_design[key] = find_covariates(design, samples, option)
        if option != "design" and (formula := covariates_by_design[key].formula) and formula.groupings:
            raise InputError(f"{option} has a random intercept, which only the design of mu can have. Move it there.")
        parameter = "mu" if option == "design" else option.removesuffix("_design")
        covariates_by_parameter[parameter] = covariates_by_design[key]
    return covariates_by_parameter


def _build_group_table(groups: Any, samples: pd.DataFrame, unique_covariates: list[Covariates]) -> pd.DataFrame:
    """Return the option `groups` as a table with one column of labels, or with no column if there are no groups."""
    if groups is None or groups is False:
        return samples.iloc[:, :0]
    column = align_per_sample(groups, samples, "groups")
    name = "group label" if column.name is None else str(column.name)
    if any(
        covariates.formula and name in covariates.formula.fixed_variables and covariates.table[name].equals(column)
        for covariates in unique_covariates
    ):
        raise InputError(
            f"{name!r} is both the groups and a term of the design. A held-out {name} is never in training, so its "
            f"effect cannot be estimated and its samples cannot be predicted. To predict a new {name}, write "
            f"(1 | {name}) in the design; to predict new samples of known ones, omit groups."
        )
    reject_misspelt_levels(column.rename(name), "Spell each group in one way, and different groups differently.")
    return column.to_frame(name)


def _describe_fixed_offsets(assay: Assay, is_auto_offset: bool) -> str | None:
    """Describe the offsets, or why there are none. Return None if size factors are to be estimated instead."""
    values, features = assay.dataset.values, assay.dataset.features
    if assay.user_offset is not None:
        return f"as given, per {'sample' if assay.user_offset.shape[0] == 1 else 'cell'}, on the log scale"
    if not is_auto_offset or not assay.kind.has_size_factors:
        return "none"
    if not assay.kind.discrete and (
        is_percentage_or_proportion(values, summarise_values(values)) or is_relative_abundance(values, features)
    ):
        return "none, as the values are shares of a whole"
    if len(features) < MIN_FEATURES_FOR_SIZE_FACTORS:
        return (
            f"none, as size factors need at least {MIN_FEATURES_FOR_SIZE_FACTORS} features. Pass offset if sizes differ"
        )
    return None


def _build_designs(
    covariates_by_parameter: dict[str, Covariates], is_usable: np.ndarray, has_arbitrary_unit: bool
) -> tuple[dict[str, Design], list[str]]:
    """Return each parameter's design for the samples in `is_usable`, and notes. Shared covariates share a design."""
    design_by_covariates = {
        covariates: build_design(covariates.formula, covariates.table.loc[is_usable])
        for covariates in dict.fromkeys(covariates_by_parameter.values())
    }
    designs = {parameter: design_by_covariates[covariates] for parameter, covariates in covariates_by_parameter.items()}
    notes = _ensure_scale_intercept(designs) if has_arbitrary_unit else []
    has_random_terms = any(design.model_matrix.random_terms for design in designs.values())
    if not has_random_terms and (factor_name := choose_absorbed_factor(designs["mu"])):
        designs["mu"] = replace(designs["mu"], absorbed_term=factor_name)
    return designs, notes


def _ensure_scale_intercept(designs: dict[str, Design]) -> list[str]:
    """Add an intercept to `designs["sigma"]` in place if it has none, and return a note on that.

    Without an intercept, the baseline sigma would be fixed at 1 in the arbitrary unit of the values.
    """
    design = designs["sigma"]
    if has_constant(design.matrix):
        return []
    reason = "since without one the results would depend on the unit of the values"
    if design.formula is None:
        raise InputError(f"The sigma_design matrix needs an intercept, {reason}. Add a column of ones.")
    designs["sigma"] = build_design(parse_formula(f"{design.formula} + 1", design.variables), design.table)
    return [f"An intercept was added to the design of sigma, {reason}."]


def _find_strata(designs: Iterable[Design], clusters: Ints, sample_indices: Ints) -> Ints | None:
    """Return each sample's stratum, numbered in the order of `sample_indices`, or None if the strata are too small."""
    if len(sample_indices) < MIN_SAMPLES_FOR_COMPRESSION:
        return None
    labels = np.zeros(len(sample_indices), np.int64)
    for column in _iter_stratifying_columns(designs, clusters):
        codes, unique_values = pd.factorize(column[sample_indices], use_na_sentinel=False)
        labels = pd.factorize(labels * len(unique_values) + codes)[0]
        if (labels.max() + 1) * _MIN_MEAN_STRATUM_SIZE > len(sample_indices):
            return None
    return labels[np.argsort(sample_indices)]


def _iter_stratifying_columns(designs: Iterable[Design], clusters: Ints) -> Iterator[np.ndarray]:
    """Yield `clusters`, if any has several samples, and each covariate of `designs`."""
    if len(np.unique(clusters)) < len(clusters):
        yield clusters
    for design in designs:
        if design.parsed_formula is None:
            yield from design.matrix.T
        else:
            yield from (column.to_numpy() for _, column in design.table.items())
