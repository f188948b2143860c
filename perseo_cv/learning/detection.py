"""The detection model of a training set: which missing values were undetected, and which were never measured."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from scipy import special

from perseo_cv.data.alignment import copy_dense_rows
from perseo_cv.data.chunks import Assay, Chunk
from perseo_cv.data.ids import argsort_ids
from perseo_cv.design.absorbed import build_basis
from perseo_cv.design.basis import Basis, MissingnessPatterns
from perseo_cv.design.terms import ModelMatrix
from perseo_cv.errors import format_count, format_list, inflect
from perseo_cv.fitting.detection import CensoredEntries, DetectionCurve
from perseo_cv.learning.detection_curve import MIN_CURVE_FEATURES, fit_detection_curve
from perseo_cv.learning.subsampling import FeatureBudget, shuffle_features
from perseo_cv.numerics.arrays import Bools, Floats, Ints
from perseo_cv.numerics.reductions import compute_mean_and_sd
from perseo_cv.study.cohorts import Cohort
from perseo_cv.study.study import Study

_DETECTION_BUDGET = FeatureBudget(min_features=200, max_features=5000, max_entries=2_000_000)

# A block must lack at least `_MIN_BLOCK_FEATURES` abundant features, plus `_EXCESS_FACTOR` times the number that chance
# or a visible decrease in abundance would explain.
_MIN_BLOCK_FEATURES = 5
_EXCESS_FACTOR = 3.0
# A block must also lack this fraction of the abundant features.
_MIN_ABSENT_FRACTION = 0.02
# If the design explains membership with this R squared, the samples may truly differ, so a larger fraction is required.
_CONFOUNDED_R_SQUARED = 0.8
_MIN_ABSENT_FRACTION_IF_CONFOUNDED = 0.15
# A sample belongs to a block if it lacks this fraction of the block's signature features.
_MIN_MEMBER_FRACTION = 0.9
# The search for blocks starts from at most this many samples, those with the most missing values.
_MAX_SEED_SAMPLES = 200


@dataclass(frozen=True, eq=False)
class UnmeasuredBlock:
    """Features that were never measured in a group of samples, such as a batch or a TMT plex."""

    feature_indices: Ints
    signature_indices: Ints
    """The indices of the abundant ones, whose absence identifies a sample as a member of the block."""

    def flag_member_samples(self, signature_values: Floats) -> Bools:
        """Flag the samples that belong to the block. `signature_values` is (n_signature_features, n_samples)."""
        return np.isnan(signature_values).mean(axis=0) >= _MIN_MEMBER_FRACTION


@dataclass(frozen=True, eq=False)
class DetectionModel:
    """Classifies each missing value as undetected, and so left-censored, or as unmeasured, and so left out."""

    mechanism: DetectionCurve | Floats
    """A detection curve, or each feature's detection limit, which is NaN where it has none."""
    blocks: tuple[UnmeasuredBlock, ...] = ()
    unmeasured: tuple[tuple[Ints | None, Bools], ...] = ()
    """Pairs of feature indices (None for all) and a mask of the current samples in which those were never measured."""

    def apply_to_samples(self, assay: Assay, absent_features: Ints | None = None) -> Self:
        """Return the model for the samples of `assay`, whose membership of a block depends only on their values.

        `absent_features` are the indices of features that were measured in no sample of `assay`.
        """
        n_samples = len(assay.dataset.sample_ids)
        is_empty = np.ones(n_samples, bool)
        for chunk in assay.iter_chunks():
            is_empty &= np.isnan(chunk.y).all(axis=0)
            if not is_empty.any():
                break
        rule = self.mechanism
        if not isinstance(rule, DetectionCurve) and assay.detection_limits is not None:
            rule = np.where(np.isfinite(assay.detection_limits), assay.detection_limits, rule)
        # An empty sample may be below every limit, so it counts as measured if every feature has a limit.
        unmeasured: list[tuple[Ints | None, Bools]] = [
            (None, is_empty & (isinstance(rule, DetectionCurve) or np.isnan(rule).any()))
        ]
        unmeasured += [
            (block.feature_indices, block.flag_member_samples(assay.get_chunk(block.signature_indices).y))
            for block in self.blocks
        ]
        if absent_features is not None:
            unmeasured.append((absent_features, np.ones(n_samples, bool)))
        if isinstance(assay, Cohort) and isinstance(rule, DetectionCurve):
            unmeasured += _find_cohort_blocks(assay)
        return replace(self, mechanism=rule, unmeasured=tuple(unmeasured))

    def find_undetected(self, chunk: Chunk) -> CensoredEntries:
        """Return the mask of the undetected entries of `chunk`, with the curve or the limits that apply to them."""
        is_undetected = np.isnan(chunk.y)
        for feature_indices, sample_mask in self.unmeasured:
            if feature_indices is None:
                is_undetected &= ~sample_mask
            else:
                is_undetected &= ~(np.isin(chunk.feature_indices, feature_indices)[:, None] & sample_mask)
        if isinstance(self.mechanism, DetectionCurve):
            return CensoredEntries(is_undetected, self.mechanism)
        limits = self.mechanism[chunk.feature_indices, None]
        return CensoredEntries(is_undetected & ~np.isnan(limits), limits)


def learn_detection(study: Study, feature_order: Ints, train: Ints, design: ModelMatrix) -> DetectionModel | None:
    """Learn the detection model from the samples `train`, or return None if missing values are to be left out.

    `feature_order` is a random permutation of the feature indices.
    """
    if not study.learns_detection:
        return None if study.detection_limits is None else DetectionModel(study.detection_limits)
    chunk = study.get_chunk(_DETECTION_BUDGET.draw_subsample(feature_order, len(train)))
    with np.errstate(all="ignore"):
        x, is_undetected = study.kind.support.link.forward(chunk.y[:, train]), np.isnan(chunk.y[:, train])
    is_undetected &= ~is_undetected.all(axis=0)
    basis, blocks = build_basis(design.select_samples(train), MissingnessPatterns.create_complete(len(train))), []
    for is_member, signature in _find_unmeasured_blocks(x, is_undetected, basis):
        signature_indices = chunk.feature_indices[signature]
        if study.detection_limits is not None and not np.isnan(study.detection_limits[signature_indices]).any():
            continue  # The input file states that every one of these features was undetected.
        is_absent = _flag_absent_features(study, train[is_member])
        blocks.append(UnmeasuredBlock(np.flatnonzero(is_absent), np.sort(signature_indices)))
        is_in_block = blocks[-1].flag_member_samples(chunk.y[np.ix_(signature, train)])
        is_undetected &= ~np.outer(is_absent[chunk.feature_indices], is_in_block)
    # A feature that is missing in exactly one group may have decreased there, so it is not used to fit the curve.
    shared_basis = replace(basis, pattern_indices=np.zeros(len(x), np.int64))
    mask_residuals = shared_basis.compute_residuals(is_undetected * 1.0)
    is_confounded = is_undetected.any(axis=1) & (np.abs(mask_residuals) < 0.1).all(axis=1)
    rule = (
        fit_detection_curve(x[~is_confounded], is_undetected[~is_confounded])
        if study.detection_limits is None
        else _resolve_limits(study, train)
    )
    return None if rule is None else DetectionModel(rule, tuple(blocks)).apply_to_samples(study)


def _resolve_limits(study: Study, train: Ints) -> Floats:
    """Return the input's detection limits. One of unknown size, as in "<LOD", becomes the lowest training value."""
    assert study.detection_limits is not None
    training_values = (chunk.y[:, train] for chunk in study.iter_chunks())
    minima = np.concatenate(
        [np.fmin.reduce(np.where((y == 0) & bool(study.mass_points), np.nan, y), axis=1) for y in training_values]
    )
    return np.where(np.isinf(study.detection_limits), minima, study.detection_limits)


def _flag_absent_features(assay: Assay, sample_indices: Ints) -> Bools:
    """Flag the features that are missing in all of `sample_indices`."""
    return np.concatenate([np.isnan(chunk.y[:, sample_indices]).all(axis=1) for chunk in assay.iter_chunks()])


@np.errstate(all="ignore")
def _find_cohort_blocks(cohort: Cohort) -> list[tuple[Ints, Bools]]:
    """Search training and new samples together, and return the features and sample mask of each all-new block."""
    study, feature_order = cohort.study, shuffle_features(cohort.study)
    train, new_samples = study.sample_indices, argsort_ids(cohort.dataset.sample_ids)
    feature_indices = _DETECTION_BUDGET.draw_subsample(
        feature_order[~np.isin(feature_order, cohort.absent_feature_indices)], len(train) + len(new_samples)
    )
    y = np.hstack([study.get_chunk(feature_indices).y[:, train], cohort.get_chunk(feature_indices).y[:, new_samples]])
    design = ModelMatrix(
        np.vstack([study.designs["mu"].model_matrix.values[train], cohort.designs["mu"].values[new_samples]])
    )
    is_missing = np.isnan(y) & ~np.isnan(y).all(axis=0)
    basis = build_basis(design, MissingnessPatterns.create_complete(y.shape[1]))
    blocks = _find_unmeasured_blocks(study.kind.support.link.forward(y), is_missing, basis)
    groups = [new_samples[is_member[len(train) :]] for is_member, _ in blocks if not is_member[: len(train)].any()]
    return [
        (np.flatnonzero(_flag_absent_features(cohort, group)), np.isin(np.arange(len(new_samples)), group))
        for group in groups
    ]


@np.errstate(all="ignore")
def _find_unmeasured_blocks(x: Floats, is_missing: Bools, basis: Basis) -> list[tuple[Bools, Ints]]:
    """Return each block's sample mask and signature features. `x` is on the link scale, and `basis` spans the design.

    A block is visible among the abundant features: many are missing in all of the same samples, and the others have
    their usual values there. A true decrease would also leave some features with low or partly missing values.
    """
    mean_abundance = compute_mean_and_sd(x, np.isfinite(x))[0][:, 0]
    if np.isnan(mean_abundance).all():
        return []
    abundant_indices = np.flatnonzero(mean_abundance >= np.nanmedian(mean_abundance))
    low_quantile = np.quantile(x[np.isfinite(x)], 0.02)
    x, is_missing = x[abundant_indices], is_missing[abundant_indices]
    blocks, can_be_seed = [], is_missing.sum(axis=0) >= _MIN_BLOCK_FEATURES
    for seed_sample in np.argsort(-is_missing.sum(axis=0), kind="stable")[:_MAX_SEED_SAMPLES]:
        if not can_be_seed[seed_sample]:
            continue
        overlap = is_missing[is_missing[:, seed_sample]].mean(axis=0)
        is_member = overlap >= 0.75 * np.partition(overlap, -2)[-2]
        n_members, n_missing = is_member.sum(), is_missing[:, is_member].sum(axis=1)
        is_absent = n_missing == n_members

        # Count the absent features that the missing rate of the other samples, or a true decrease, would explain.
        missing_rate = np.median(is_missing[:, ~is_member].mean(axis=0)) if not is_member.all() else 1.0
        member_mean, other_mean = (
            compute_mean_and_sd(x, np.isfinite(x) & mask)[0][:, 0] for mask in (is_member, ~is_member)
        )
        n_half_missing = np.sum((2 * n_missing >= n_members) & ~is_absent)
        expected_half_missing = np.sum(~is_absent) * special.bdtrc((n_members - 1) // 2, n_members, missing_rate)
        n_decreased = np.sum(other_mean - member_mean > (other_mean - low_quantile) / 2)
        n_explained = len(x) * missing_rate**n_members + max(n_half_missing - expected_half_missing, 0.0) + n_decreased

        residual_variance = basis.compute_residuals(is_member[None] * 1.0).var()
        is_confounded = residual_variance < (1 - _CONFOUNDED_R_SQUARED) * is_member.var()
        min_fraction = _MIN_ABSENT_FRACTION_IF_CONFOUNDED if is_confounded else _MIN_ABSENT_FRACTION
        if is_absent.sum() >= max(_MIN_BLOCK_FEATURES + _EXCESS_FACTOR * n_explained, len(x) * min_fraction):
            can_be_seed &= ~is_member
            blocks.append((is_member, abundant_indices[is_absent]))
    return blocks


def describe_detection(study: Study, detection: DetectionModel | None) -> list[str]:
    """Return the summary's notes on missing values."""
    if not (study.learns_detection or study.detection_limits is not None):
        return []
    if detection is None:
        if len(study.dataset.features) < MIN_CURVE_FEATURES:
            return [f"Detection: a curve needs at least {MIN_CURVE_FEATURES} features, so missing cells are left out."]
        return ["Detection: missingness does not depend on level, so missing cells are left out."]
    n_missing = n_undetected = n_censored_numbers = 0
    is_all_undetected = np.ones(len(study.dataset.sample_ids), bool)
    for chunk in study.iter_chunks():
        is_undetected = detection.find_undetected(chunk).mask
        n_missing += int(np.isnan(chunk.y).sum())
        n_undetected += int(is_undetected.sum())
        if study.detection_limits is not None:
            has_number = ~np.isnan(copy_dense_rows(study.dataset.values, chunk.feature_indices))
            n_censored_numbers += int((is_undetected & has_number).sum())
        is_all_undetected &= is_undetected.all(axis=0)
    notes = [
        f"Detection: {format_count(n_undetected, 'cell')} {inflect(n_undetected, 'counts', 'count')} as undetected, "
        f"{_describe_detection_rule(study, detection.mechanism)}."
    ]
    if n_censored_numbers:
        notes.append(
            f"That includes {format_count(n_censored_numbers, 'cell')} with a number in the matrix, which is not used."
        )
    if is_all_undetected.any():
        sample_ids = study.dataset.sample_ids[is_all_undetected]
        notes.append(
            f"Every cell of these samples counts as undetected: {format_list(sample_ids)}. "
            "Drop them if they were never measured."
        )
    if n_unmeasured := n_missing - n_undetected:
        cause = ": some samples alike lack many abundant features, as a batch or a plex can" if detection.blocks else ""
        notes.append(
            f"{format_count(n_unmeasured, 'other missing cell')} {inflect(n_unmeasured, 'is', 'are')} taken as never "
            f"measured, and left out{cause}."
        )
    return notes


def _describe_detection_rule(study: Study, rule: DetectionCurve | Floats) -> str:
    if not isinstance(rule, DetectionCurve):
        n_limits = np.count_nonzero(~np.isnan(rule))
        return f"at or below the known {inflect(n_limits, 'limit', 'limits')} of {format_count(n_limits, 'feature')}"
    normal_quantiles = np.array([-1.2816, 0.0, 1.2816])  # At 10%, 50% and 90%.
    low, median, high = study.kind.support.link.inverse(rule.midpoint + rule.width * normal_quantiles)
    return (
        "under a curve learned anew in each training set. The chance of detection rises to "
        f"{rule.max_probability:.1%}, and is a tenth of that at {low:.4g}, half at {median:.4g} and nine tenths "
        f"at {high:.4g}"
    )
