"""The public API: family selection, feature screening, loading a saved result, and the re-exported names."""

import os
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from perseo_cv.data.cycle_thresholds import reject_cycle_limits
from perseo_cv.data.dataset import Dataset
from perseo_cv.errors import InputError, InputWarning
from perseo_cv.families.registry import register_family
from perseo_cv.io.readers.read import example, read, read_samples
from perseo_cv.io.store.directory import prepare_output_directory
from perseo_cv.io.store.manifest import load_result
from perseo_cv.io.store.output import write_table
from perseo_cv.prediction.parameters import family
from perseo_cv.prediction.summaries import residuals_by_feature, residuals_by_sample, validation_summary
from perseo_cv.result import Result
from perseo_cv.selection.candidates import resolve_candidates
from perseo_cv.selection.checkpoints import Checkpoints
from perseo_cv.selection.cross_validation import score_features
from perseo_cv.selection.fingerprints import compute_engine_fingerprint, compute_fingerprint, compute_input_fingerprint
from perseo_cv.selection.plan import EvaluationPlan
from perseo_cv.selection.rules import SelectionRule, require_computed_scores
from perseo_cv.selection.screening.active_learning import Screening, run_active_learning
from perseo_cv.selection.screening.allocation import score_with_screening
from perseo_cv.selection.screening.ensemble import ScreeningModel
from perseo_cv.selection.screening.settings import Screen
from perseo_cv.selection.workers import Workers, limit_blas_threads
from perseo_cv.study.pseudobulk import pseudobulk
from perseo_cv.study.splitters import KFold, LeaveOneOut, LeavePOut, MonteCarlo
from perseo_cv.study.study import Study, prepare_study
from perseo_cv.version import __version__

if TYPE_CHECKING:  # `perseo_cv.__getattr__` imports it on first use, because it imports matplotlib.
    from perseo_cv import plots

__all__ = [
    "Dataset",
    "InputError",
    "InputWarning",
    "KFold",
    "LeaveOneOut",
    "LeavePOut",
    "MonteCarlo",
    "Result",
    "Screen",
    "ScreeningModel",
    "__version__",
    "example",
    "family",
    "load",
    "plots",
    "pseudobulk",
    "read",
    "read_samples",
    "register_family",
    "residuals_by_feature",
    "residuals_by_sample",
    "screen_features",
    "select_families",
    "shortlist_families",
    "validation_summary",
    "write_table",
]


def select_families(
    matrix: Any,
    samples: pd.DataFrame | None = None,
    design: Any = "~ 1",
    *,
    sigma_design: Any = "~ 1",
    nu_design: Any = "~ 1",
    tau_design: Any = "~ 1",
    families: str | Sequence[str] | None = None,
    criterion: str = "log_score",
    cv: Any = 5,
    groups: Any = None,
    kind: str = "auto",
    trials: Any = None,
    bounds: tuple[float, float] | None = None,
    offset: Any = "auto",
    layer: str | None = None,
    detection: Any = "auto",
    hidden: int | str = 0,
    crps: bool = False,
    priors: str = "learned",
    shrinkage: float = 1.0,
    pooling: bool = True,
    gaic_k: float = 3,
    screen: float | Screen | None = None,
    out: str | os.PathLike[str] | None = None,
    overwrite: bool = False,
    n_jobs: int = -1,
    chunk_size: int | None = None,
    rng: int | np.random.Generator | None = 0,
    progress: bool = True,
) -> Result:
    """Find, for every feature, the family that best predicts held-out samples.

    Args:
        matrix: Features x samples: a `Dataset` from `read`, a DataFrame, an array, a sparse matrix or AnnData.
        samples: Covariates, indexed by sample id. They are joined by id, which also determines the orientation.
        design: Formula or design matrix of the location, mu. `sigma_design`, `nu_design` and `tau_design` take
            the same forms.
        families: None for the defaults of the data's `kind`, "all", or candidate names such as "NBI" and "logTF".
        criterion: "log_score", "crps", "aic", "bic", "gaic", or "auto" (BIC, with cross-validation only for
            features whose best candidates are nearly tied).
        cv: A number of folds, fold labels, a splitter, or None for information criteria alone.
        groups: A column of `samples` whose groups are never split between training and test sets. By default, the
            groups of the design's outermost random intercept; False allows the folds to split them.
        kind: "count", "binomial", "positive", "unit" or "real"; or "ct" for the Ct values of qPCR, which are negated
            and then real. By default it is inferred from the values.
        trials: Binomial totals: a number, one per sample, or one per matrix entry.
        bounds: The known range of the values, for the minmax and shift transforms.
        offset: "auto" for size factors on counts and positive data, None, or log-scale values per sample or per
            matrix entry.
        layer: The layer of an AnnData to use instead of X.
        detection: How to treat missing values in positive or real data. "auto" estimates the detection probability as
            a function of abundance. A number, or one per feature, is a known detection limit, at or below which values
            are left-censored. None excludes missing values.
        hidden: A number of hidden factors, or "auto". They are estimated from the other features, and added to the
            design of mu.
        crps: Whether to compute the held-out CRPS too.
        priors: "learned" across features in each training set, or "fixed" at each family's defaults. With "fixed", a
            feature's scores depend on the other features only through size factors.
        shrinkage: A multiplier of the priors' precision. Zero gives unpenalised maximum likelihood.
        pooling: Whether each feature's selection by log-score uses the candidates' mixture weights in the whole matrix.
        gaic_k: GAIC's penalty per parameter.
        screen: A fraction such as 0.1, or a `Screen`. All candidates are then fitted only to that fraction of the
            features. Each remaining feature is fitted with the candidates that a screening model predicts for it.
        out: A directory to save the result in. Finished chunks are checkpointed there, so repeating the call resumes an
            interrupted run.
        overwrite: Whether a finished result in `out` may be replaced.
        n_jobs: The number of workers, or -1 for all available cores.
        chunk_size: Features per task. Results depend neither on this nor on `n_jobs`.
        rng: The seed or generator for the folds, the subsample of features used to learn the priors, and screening.
        progress: Whether to show a progress bar.
    """
    rule, workers = SelectionRule(criterion, pooling, gaic_k), Workers(n_jobs, progress, chunk_size)
    screen = None if screen is None else Screen.from_option(screen)
    with limit_blas_threads():
        study = prepare_study(
            matrix,
            samples,
            design,
            sigma_design=sigma_design,
            nu_design=nu_design,
            tau_design=tau_design,
            cv=cv,
            groups=groups,
            kind=kind,
            trials=trials,
            offset=offset,
            layer=layer,
            detection=detection,
            rng=rng,
        )
        plan = build_run_plan(study, rule, workers, families, bounds, priors, shrinkage, crps, hidden)
    if out is None:
        return _run_selection(study, plan, rule, workers, screen)
    output_directory = prepare_output_directory(out, overwrite)
    checkpoint_key = compute_fingerprint(compute_engine_fingerprint(), compute_input_fingerprint(study), rule, screen)
    checkpoints = Checkpoints(output_directory / "chunks", checkpoint_key)
    result = _run_selection(study, plan, rule, replace(workers, checkpoints=checkpoints), screen)
    result = replace(result, workers=workers)
    result.save(output_directory, overwrite=overwrite)
    checkpoints.delete_chunks()
    return result


def load(folder: str | os.PathLike[str], *, n_jobs: int = -1, progress: bool = True) -> Result:
    """Load the result that `Result.save` or `select_families(out=...)` wrote to the directory `folder`.

    It may have been saved by this version or an earlier one. `n_jobs` and `progress` apply to later computations on the
    loaded result.
    """
    return load_result(Result, folder, Workers(n_jobs, progress))


def build_run_plan(
    study: Study,
    rule: SelectionRule,
    workers: Workers,
    families: str | Sequence[str] | None,
    bounds: tuple[float, float] | None,
    priors: str,
    shrinkage: float,
    crps: bool = False,
    hidden: int | str = 0,
) -> EvaluationPlan:
    """Build the plan of the fits and scores that are needed to select among `families` by `rule`."""
    reject_cycle_limits(study.dataset, study.detection_limits)
    plan = EvaluationPlan.from_study(
        study,
        resolve_candidates(study, families, bounds),
        run_tasks=workers.run_learning_tasks,
        run_locally=workers.run_in_threads,
        priors=priors,
        shrinkage=shrinkage,
        crps=crps or rule.criterion == "crps",
        only_bic_ambiguous=rule.criterion == "auto",
        hidden=hidden,
    )
    require_computed_scores(rule, plan)
    return plan


def _run_selection(
    study: Study, plan: EvaluationPlan, rule: SelectionRule, workers: Workers, screen: Screen | None
) -> Result:
    if screen is None:
        return Result(study, plan, score_features(study, plan, workers), rule, workers)
    scores, pooling_weight, notes = score_with_screening(study, plan, workers, screen, rule)
    return Result(study, plan, scores, rule, workers, pooling_weight, notes)


def screen_features(
    matrix: Any,
    samples: pd.DataFrame | None = None,
    design: Any = "~ 1",
    *,
    screen: float | Screen = 0.1,
    acquisition: str | None = None,
    families: str | Sequence[str] | None = None,
    criterion: str = "log_score",
    bounds: tuple[float, float] | None = None,
    priors: str = "learned",
    shrinkage: float = 1.0,
    pooling: bool = True,
    gaic_k: float = 3,
    n_jobs: int = -1,
    chunk_size: int | None = None,
    progress: bool = True,
    **options: Any,
) -> Screening:
    """Learn which families a large matrix needs by evaluating all candidates on a fraction of its features.

    Nothing is fitted to the remaining features.

    Args:
        screen: The fraction of features, or a `Screen` with all settings.
        acquisition: The acquisition function that chooses the features, overriding that of `screen`. With "random",
            the shortlist is an unweighted vote.
        options: `cv`, `groups`, `kind`, `trials`, `offset`, `layer`, `rng` and the other parameters' designs. These
            and the remaining arguments are those of `select_families`.

    Returns:
        A `Screening` with the evaluated `subset`, a `shortlist` of families and a trained `model`.
    """
    screen = Screen.from_option(screen)
    if acquisition is not None:
        screen = replace(screen, acquisition=acquisition)
    rule, workers = SelectionRule(criterion, pooling, gaic_k), Workers(n_jobs, progress, chunk_size)
    with limit_blas_threads():
        study = prepare_study(matrix, samples, design, **options)
        plan = build_run_plan(study, rule, workers, families, bounds, priors, shrinkage)
        return Screening.from_subset(study, run_active_learning(study, plan, workers, screen, rule))


def shortlist_families(
    matrix: Any, samples: pd.DataFrame | None = None, design: Any = "~ 1", **options: Any
) -> list[str]:
    """Return a shortlist of families for `matrix`, in descending order of wins, to pass as `families=`.

    `options` are those of `screen_features`, such as `screen=0.1` and `acquisition="random"`.
    """
    return screen_features(matrix, samples, design, **options).shortlist
