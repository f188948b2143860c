"""Saving and loading of a complete result: the manifest, and the tables whose checksums it records."""

import functools
import json
import os
from dataclasses import replace
from pathlib import Path
from typing import Any

import pyarrow as pa

from perseo_cv.errors import InputError
from perseo_cv.io.store import parquet
from perseo_cv.io.store.directory import (
    FORMAT_NAME,
    MANIFEST_FILE,
    SIZE_FACTORS_FILE,
    TABLE_FILES,
    build_damage_error,
    compute_checksum,
    locate_result_file,
    read_manifest,
    stage_result,
)
from perseo_cv.io.store.migrations import migrate_result
from perseo_cv.io.store.output import write_delimited
from perseo_cv.io.store.scores import deserialise_candidate, read_scores, serialise_candidate, write_scores
from perseo_cv.io.store.states import read_states, write_states
from perseo_cv.io.store.study import read_study, write_study
from perseo_cv.selection.analysis import Analysis
from perseo_cv.selection.plan import EvaluationPlan
from perseo_cv.selection.rules import Choice, SelectionRule
from perseo_cv.selection.workers import Workers
from perseo_cv.version import __version__

FORMAT_VERSION = 2


def save_result(analysis: Analysis, directory: str | os.PathLike[str], overwrite: bool) -> None:
    """Save `analysis` to `directory` atomically. This implements `Result.save`."""
    # A copy has no cached `best` and `scores`, which the user may have edited in place.
    analysis = _set_choice(replace(analysis), analysis.choice)
    with stage_result(directory, overwrite) as staging_directory:

        def resolve_path(name: str) -> Path:
            assert f"{name}.parquet" in TABLE_FILES, "`prepare_output_directory` checks only these names for conflicts."
            return staging_directory / f"{name}.parquet"

        write_scores(analysis, resolve_path)
        write_states(analysis.study, [analysis.plan.full_state, *analysis.plan.fold_states], resolve_path)
        manifest = _serialise_analysis(analysis) | write_study(analysis.study, resolve_path)
        if (size_factors := analysis.size_factors) is not None:
            with (staging_directory / SIZE_FACTORS_FILE).open("wb") as file:
                write_delimited(size_factors.to_frame(), file)
        manifest["files"] = {path.name: compute_checksum(path) for path in sorted(staging_directory.iterdir())}
        for name, table in (("best.tsv", analysis.best), ("scores.tsv", analysis.scores)):
            with (staging_directory / name).open("wb") as file:
                write_delimited(table, file)
        (staging_directory / MANIFEST_FILE).write_text(json.dumps(manifest, indent=1) + "\n", "utf-8")


def load_result[A: Analysis](cls: type[A], path: str | os.PathLike[str], workers: Workers) -> A:
    """Load the result in the directory `path` as an instance of `cls`."""
    directory = Path(path).expanduser()
    manifest = read_manifest(directory)
    try:
        if manifest["format_version"] > FORMAT_VERSION:
            raise InputError(
                f"{directory} was saved by perseo-cv {manifest.get('package_version')}, in format version "
                f"{manifest['format_version']}. This is {__version__}, which reads up to {FORMAT_VERSION}: upgrade it."
            )
        return _deserialise_analysis(cls, directory, manifest, workers)
    except InputError:
        raise
    except (LookupError, TypeError, ValueError, AttributeError, pa.ArrowException) as error:
        reason = f"{MANIFEST_FILE} does not match its tables ({type(error).__name__}: {error})"
        raise build_damage_error(directory, reason) from error


def _serialise_analysis(analysis: Analysis) -> dict[str, Any]:
    """Return the sections of the manifest other than the study's and the checksums."""
    rule, plan, mixture_weights = analysis.rule, analysis.plan, analysis.choice.mixture_weights
    return {
        "format": FORMAT_NAME,
        "format_version": FORMAT_VERSION,
        "package_version": __version__,
        "settings": {
            "criterion": rule.criterion,
            "pooling": bool(rule.pooling),
            "gaic_k": float(rule.gaic_k),
            "shrinkage": plan.full_state.priors.shrinkage,
            "crps": plan.crps,
            "hidden": plan.hidden,
            "only_close_calls": plan.only_bic_ambiguous,
        },
        "candidates": [serialise_candidate(candidate) for candidate in plan.candidates],
        "shares": None if mixture_weights is None else mixture_weights.tolist(),
        "notes": analysis.notes,
    }


def _deserialise_analysis[A: Analysis](cls: type[A], directory: Path, manifest: dict[str, Any], workers: Workers) -> A:
    @functools.cache
    def resolve_path(name: str) -> Path:
        """Return the path of the table `name`, after verifying its checksum."""
        path = locate_result_file(directory, f"{name}.parquet")
        if not path.is_file():
            raise build_damage_error(directory, f"{path.name} is missing")
        if compute_checksum(path) != manifest["files"][path.name]:
            raise build_damage_error(directory, f"{path.name} has changed since it was saved")
        return path

    migrated_manifest, load_table = migrate_result(manifest, lambda name: parquet.read_table(resolve_path(name)))
    settings = migrated_manifest["settings"]
    study = read_study(migrated_manifest, resolve_path)
    candidates = tuple(deserialise_candidate(record, study.kind) for record in migrated_manifest["candidates"])
    full_state, *fold_states = read_states(load_table, study, settings["shrinkage"])
    plan = EvaluationPlan(
        candidates=candidates,
        full_state=full_state,
        fold_states=tuple(fold_states),
        clusters=study.clusters,
        crps=settings["crps"],
        hidden=settings["hidden"],
        only_bic_ambiguous=settings["only_close_calls"],
    )
    scores, choice, pooling_weight = read_scores(load_table, plan, migrated_manifest["shares"])
    rule = SelectionRule(criterion=settings["criterion"], pooling=settings["pooling"], gaic_k=settings["gaic_k"])
    analysis = cls(study, plan, scores, rule, workers, pooling_weight, tuple(migrated_manifest["notes"]))
    return _set_choice(analysis, choice)


def _set_choice[A: Analysis](analysis: A, choice: Choice) -> A:
    """Fill the cached property `choice`, so that the saved winners persist even if a later version would differ."""
    vars(analysis)["choice"] = choice
    return analysis
