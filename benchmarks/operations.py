"""The cost of every public operation, as a multiple of the selection's, through Python and on the command line."""

import argparse
import subprocess
import sys
import tempfile
import time
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path

import pandas as pd

import perseo_cv as pc
from benchmarks.datasets import PREDICTION_DATASETS, RealDataset, load_dataset

DEFAULT_DATASETS = (
    "rnaseq_geuvadis",
    "sc_mixology_celseq2",
    "microbiome_mouse_diet",
    "bsseq_ra_bank1",
    "proteomics_plasma_age",
    "proteomics_plaque_diann",
    "methyl_tcga_coad",
    "microarray_all",
)
# A small and a large data set, each with the variable of its design.
COMMAND_DATASETS = {"metabolomics_gastric_nmr": "Class", "sc_mixology_celseq2": "cell_line"}


def _measure_cpu_seconds(operation: Callable[[], object]) -> float:
    start = time.process_time()
    operation()
    return time.process_time() - start


def _time_operations(data: RealDataset, matrix: pd.DataFrame, output_directory: Path) -> pd.Series:
    trials = None if data.trials is None else data.trials.loc[matrix.index]
    run_selection = partial(pc.select_families, matrix, data.samples, data.design, groups=data.groups, kind=data.kind)
    start, result = time.process_time(), run_selection(trials=trials, n_jobs=1, progress=False)
    selection_seconds, variable = time.process_time() - start, result.study.designs["mu"].variables[0]
    new_inputs = {"matrix": matrix.add_prefix("new "), "samples": data.samples.add_prefix("new ", axis=0)}
    if data.groups:
        new_inputs["samples"][data.groups] = "new " + new_inputs["samples"][data.groups].astype(str)
    new_inputs["trials"] = None if trials is None else trials.add_prefix("new ")
    operations: dict[str, Callable[[], object]] = {
        "test": partial(result.test, term=variable, independent=True),
        "reselect": lambda: result.reselect("bic").best,
        "pointwise": partial(result.pointwise, result.best["family"].dropna().index[0]),
        "validate": partial(result.validate, **new_inputs),
        "residuals": result.residuals,
        "residuals, new samples": partial(result.residuals, **new_inputs),
        "outliers": result.outliers,
        "normalise": result.normalise,
        "normalise, remove": partial(result.normalise, remove=variable),
        "parameters": result.parameters,
        "variance": result.variance,
        "simulate": result.simulate,
        "predict": result.predict,
        "predict, mixture": partial(result.predict, mixture=True),
        "report": partial(result.report, output_directory / "report.html"),
        "save and load": lambda: (
            result.save(output_directory / "run", overwrite=True),
            pc.load(output_directory / "run"),
        ),
    }
    return pd.Series(
        {"selection, s": selection_seconds}
        | {name: _measure_cpu_seconds(operation) / selection_seconds for name, operation in operations.items()}
    )


def time_python_api(options: argparse.Namespace, output_directory: Path) -> pd.DataFrame:
    """Measure CPU time on one core. A warm-up run on 100 features loads the compiled code."""
    columns = {}
    for name in options.sets or DEFAULT_DATASETS:
        data = load_dataset(options.data_directory, name, PREDICTION_DATASETS[name])
        matrix = data.matrix.sample(min(options.features, len(data.matrix)), random_state=0)
        _time_operations(data, matrix[:100], output_directory)
        columns[name] = _time_operations(data, matrix, output_directory)
    return pd.DataFrame(columns)


def _time_command(arguments: list[str | Path]) -> float:
    start = time.perf_counter()
    subprocess.run([sys.executable, "-m", "perseo_cv", *arguments], check=True, capture_output=True)
    return time.perf_counter() - start


def time_commands(options: argparse.Namespace, output_directory: Path) -> pd.DataFrame:
    """Measure wall time on all cores, including file input and output. The compiled code must be in the cache."""
    columns = {}
    run_directory = output_directory / "run"
    output_arguments = ["--overwrite", "--out", output_directory / "table.tsv"]
    for name, variable in COMMAND_DATASETS.items():
        input_arguments = [
            options.data_directory / name / "matrix.tsv.gz",
            "--samples",
            options.data_directory / name / "samples.tsv",
        ]
        selection_seconds = _time_command(
            ["select", *input_arguments, "--design", f"~ {variable}", "--out", run_directory, "--overwrite"]
        )
        table_commands = ("test", "residuals", "outliers", "normalise", "parameters", "variance", "simulate", "predict")
        operations = {command: [command, run_directory, *output_arguments] for command in table_commands} | {
            "report": ["report", run_directory],
            "--help": ["--help"],
        }
        columns[name] = {"select, s": selection_seconds} | {
            label: _time_command(arguments) / selection_seconds for label, arguments in operations.items()
        }
    return pd.DataFrame(columns)


def main() -> None:
    parts = {"python": time_python_api, "commands": time_commands}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data_directory", type=Path, help="the directory of the data sets")
    parser.add_argument("part", choices=parts)
    parser.add_argument("--features", type=int, default=2000, help="features to draw per matrix, for the part python")
    parser.add_argument("--sets", nargs="+", choices=PREDICTION_DATASETS, help="other data sets, for the part python")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as output_directory, warnings.catch_warnings(action="ignore"):
        print(parts[options.part](options, Path(output_directory)).round(2).to_string())


if __name__ == "__main__":
    main()
