"""The command `compile`, which fills the compile cache by running small analyses of simulated data.

Numba compiles a function when it is first called, once for each combination of argument types. Running the public
operations is therefore the reliable way to compile exactly what they need.
"""

import math
import warnings
from functools import partial
from typing import Any, NamedTuple

import click

import perseo_cv as pc
from perseo_cv.data import KIND_NAMES
from perseo_cv.errors import InputError


class _Analysis(NamedTuple):
    """The kind and shape of some simulated data, and the options of `select_families` for it."""

    kind: str
    options: dict[str, Any]
    shape: tuple[int, int] = (24, 24)
    mean: float = 20.0
    low_value: float = 0.0
    """What replaces the lowest values of positive data: zero for a point mass, or NaN for undetected values."""


# The first two compile the two solvers, which take longest, and so start together.
_ANALYSES = (
    _Analysis("count", {"design": "~ group + (1 | donor)"}),
    *(_Analysis(kind, {"families": "all", "crps": True}) for kind in KIND_NAMES),
    _Analysis("count", {}, shape=(24, 300), mean=0.3),  # Many sparse counts, which are compressed.
    _Analysis("count", {"hidden": 1, "sigma_design": "~ group"}),
    _Analysis("positive", {"detection": 8.0}),
    _Analysis("positive", {}, shape=(200, 24), low_value=math.nan),  # Enough features for a detection curve.
)


@click.command("compile")
@click.option("--n-jobs", "-j", default=-1, help="The number of processes; -1 for all available cores.")
@click.option("--progress/--no-progress", default=True, help="Whether to show a progress bar.")
def compile_package(n_jobs: int, progress: bool) -> None:
    """Compile all families and routines now, so that later runs start at once.

    Run it when you build a container image. It takes a few minutes.
    """
    import joblib

    from perseo_cv.numerics.code_cache import find_writable_directory
    from perseo_cv.selection.workers import Workers

    if (directory := find_writable_directory()) is None:
        raise InputError("No compile cache is writable. Set NUMBA_CACHE_DIR to a writable directory, here and in runs.")
    tasks = [partial(_run_analysis, analysis) for analysis in _ANALYSES]
    with joblib.parallel_config(backend="loky"):  # Numba compiles one function at a time in each process.
        list(Workers(n_jobs, progress).run_tasks(tasks, [1] * len(tasks), "Compiling", "analyses"))
    click.echo(f"The compiled code is cached by subpackage, in directories such as {directory}")


def _run_analysis(analysis: _Analysis) -> None:
    """Select families for the simulated data of `analysis`, and run each operation of the result."""
    with warnings.catch_warnings(action="ignore", category=pc.InputWarning):
        result = pc.select_families(**_simulate_inputs(analysis) | analysis.options, cv=2, n_jobs=1, progress=False)
        result.summary()
        result.test(independent=True)
        result.predict()
        result.predict(mixture=True)
        result.normalise(remove="group")
        result.simulate()
        result.residuals()
        result.outliers()
        result.variance()


def _simulate_inputs(analysis: _Analysis) -> dict[str, Any]:
    """Return the arguments of `select_families` for two groups of paired samples."""
    import numpy as np
    import pandas as pd

    (n_features, n_samples), kind, mean = analysis.shape, analysis.kind, analysis.mean
    rng, sample_indices = np.random.default_rng(0), np.arange(n_samples)
    samples = pd.DataFrame({"group": sample_indices % 2, "donor": sample_indices // 2}).astype(str)
    intensities = mean * rng.lognormal(rng.normal(0, 0.5, (n_features, 1)), 0.5, (n_features, n_samples))
    inputs = {"samples": samples, "design": "~ group", "kind": kind}
    match kind:
        case "count":
            return inputs | {"matrix": rng.poisson(intensities)}
        case "binomial":
            return inputs | {"matrix": rng.binomial(30, intensities / (intensities + mean)), "trials": 30}
        case "unit":  # Clipping gives exact zeros and ones, which need point masses.
            return inputs | {"matrix": np.clip(np.log(intensities / mean) / 3 + 0.5, 0, 1)}
        case "positive":
            return inputs | {"matrix": np.where(intensities > mean / 3, intensities, analysis.low_value)}
        case _:
            return inputs | {"matrix": np.log(intensities)}
