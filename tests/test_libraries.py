"""Compatibility with the supported versions of Python and of each library."""

import builtins
import ctypes
import inspect
import multiprocessing
import os
import pickle
import re
import threading
import tomllib
import warnings
from fractions import Fraction
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from packaging.version import Version
from scipy import stats
from scipy.io import mmwrite
from scipy.sparse import coo_array

import perseo_cv as pc
from perseo_cv.families import registry
from perseo_cv.numerics.quadrature import compute_gauss_lobatto
from perseo_cv.selection.fingerprints import compute_fingerprint, compute_input_fingerprint
from perseo_cv.study.study import prepare_study
from tests.helpers import USER_FAMILY_SOURCE

ROOT = Path(__file__).parents[1]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]


def resolve_extra(extra, python_version):
    """Return the requirements that `extra` installs under `python_version`, following references to other extras."""
    requirements = []
    for requirement in map(Requirement, PROJECT["optional-dependencies"][extra]):
        if requirement.name == PROJECT["name"]:  # Hatchling ignores the marker of such a reference.
            requirements += [nested for name in requirement.extras for nested in resolve_extra(name, python_version)]
        elif not requirement.marker or requirement.marker.evaluate({"python_version": python_version}):
            requirements.append(requirement)
    return requirements


def fingerprint_expression(expression, **constants):
    return compute_fingerprint(eval(f"lambda x: {expression}", {"__name__": "user_module", **constants}))


def test_lobatto_nodes_are_real_and_integrate_polynomials_exactly():
    nodes, weights = compute_gauss_lobatto(7)
    assert nodes.dtype == weights.dtype == np.float64
    degrees = np.arange(12)
    np.testing.assert_allclose(weights @ nodes[:, None] ** degrees, 1 / (degrees + 1), rtol=1e-12)


@pytest.mark.parametrize(("python_version", "has_anndata"), [("3.14", True), ("3.15", False)])
def test_extra_all_includes_anndata_only_where_h5py_has_a_wheel(python_version, has_anndata):
    names = {requirement.name for requirement in resolve_extra("all", python_version)}
    assert {"dask", "python-calamine"} <= names
    assert ("anndata" in names) == has_anndata


def test_constraints_pin_a_final_release_of_every_requirement():
    lines = (ROOT / "constraints.txt").read_text("utf-8").splitlines()
    pins = dict(re.fullmatch(r"([\w.-]+)==([\w.]+)", line).groups() for line in lines)
    versions = {canonicalize_name(name): Version(version) for name, version in pins.items()}
    assert not [name for name, version in versions.items() if version.is_prerelease]
    python_version = (ROOT / ".python-version").read_text("utf-8").strip()
    for requirement in [*map(Requirement, PROJECT["dependencies"]), *resolve_extra("dev", python_version)]:
        assert versions[canonicalize_name(requirement.name)] in requirement.specifier


def test_anndata_x_is_not_listed_as_a_layer(count_matrix, sample_table):
    anndata = pytest.importorskip("anndata")
    adata = anndata.AnnData(np.log1p(count_matrix.T), obs=sample_table, uns={"log1p": {}})
    assert prepare_study(adata).kind.name == "real"
    adata.layers["counts"] = count_matrix.T.to_numpy()
    with pytest.raises(pc.InputError, match="counts") as error:
        prepare_study(adata, layer="spliced")
    assert "None" not in str(error.value)


@pytest.mark.parametrize("template", ["x[:{}]", "x[1:9:{}]", "x[..., :{}]", "x in {{1, {}}}", "{{'rate': {}}}[x]"])
def test_fingerprint_covers_literals_in_code(template):
    first, repeated, edited = (fingerprint_expression(template.format(number)) for number in (2, 2, 3))
    assert first == repeated != edited


@pytest.mark.parametrize(
    "make_constant",
    [
        slice,
        range,
        Fraction,
        stats.norm,
        np.random.RandomState,
        pytest.param(lambda number: re.compile("a" * number), id="Pattern"),
        pytest.param(lambda number: pd.Series([1.0, number]), id="Series"),
        pytest.param(
            lambda number: builtins.frozendict(rate=number),
            id="frozendict",
            marks=pytest.mark.skipif(not hasattr(builtins, "frozendict"), reason="frozendict needs Python 3.15"),
        ),
    ],
)
def test_fingerprint_covers_library_objects_in_globals(make_constant):
    first, repeated, edited = (fingerprint_expression("C", C=make_constant(number)) for number in (2, 2, 3))
    assert first == repeated != edited


@pytest.mark.parametrize("make_object", [threading.Lock, multiprocessing.Lock, lambda: ctypes.pythonapi.Py_GetVersion])
def test_fingerprint_accepts_objects_that_cannot_be_pickled(make_object):
    first, repeated = (fingerprint_expression("C", C=make_object()) for _ in range(2))
    assert first == repeated


def test_fingerprint_ignores_the_global_random_state():
    expected = fingerprint_expression("norm.cdf(x)", norm=stats.norm)
    stats.norm.rvs()
    assert fingerprint_expression("norm.cdf(x)", norm=stats.norm) == expected


def test_input_fingerprint_ignores_the_system_line_ending(count_matrix, sample_table, monkeypatch):
    study = prepare_study(count_matrix, sample_table, "~ group")
    expected = compute_input_fingerprint(study)
    monkeypatch.setattr(os, "linesep", "\r\n")
    assert compute_input_fingerprint(study) == expected


@pytest.mark.parametrize(
    ("kind", "families"), [("count", ["NBI", "PO", "OWN"]), ("real", None), ("unit", ["BE", "logitNO"])]
)
def test_pickled_result_equals_the_original(kind, families, count_matrix, sample_table, monkeypatch, select_families):
    monkeypatch.setattr(registry, "_registered", {})
    exec(USER_FAMILY_SOURCE, {"__name__": "__main__"})
    matrix = {
        "count": count_matrix,
        "real": np.log(count_matrix + 0.5) - 4,
        "unit": (count_matrix + 0.5) / (count_matrix + 50),
    }[kind]
    result = select_families(matrix, sample_table, "~ group", kind=kind, families=families, n_jobs=-1)
    restored = pickle.loads(pickle.dumps(result))
    assert restored.study.kind is result.study.kind
    for method in ("test", "normalise", "residuals"):
        pd.testing.assert_frame_equal(getattr(restored, method)(), getattr(result, method)(), check_exact=True)
    pd.testing.assert_frame_equal(restored.reselect("bic").best, result.reselect("bic").best)
    pd.testing.assert_frame_equal(restored.scores, result.scores, check_exact=True)


def test_differential_test_and_matrix_market_reader_emit_no_warning(
    count_matrix, sample_table, tmp_path, select_families
):
    mmwrite(tmp_path / "matrix.mtx", coo_array(count_matrix.to_numpy()))
    (tmp_path / "features.tsv").write_text("".join(f"{feature}\t{feature.upper()}\n" for feature in count_matrix.index))
    (tmp_path / "barcodes.tsv").write_text("\n".join(count_matrix.columns))
    with warnings.catch_warnings(action="error"):
        table = select_families(pc.read(tmp_path), sample_table, "~ group", families="NBI", n_jobs=-1).test()
    assert table["name"].tolist() == count_matrix.index.str.upper().tolist()


@pytest.mark.parametrize("category", [DeprecationWarning, PendingDeprecationWarning, FutureWarning])
def test_deprecation_warnings_are_errors(category):
    with pytest.raises(category):
        warnings.warn("deprecated", category, stacklevel=1)


def test_annotations_of_public_callables_can_be_evaluated():
    """`inspect.signature` raises NameError for an annotation that is imported only under TYPE_CHECKING."""
    members = [getattr(namespace, name) for namespace in (pc, pc.plots, pc.Result) for name in dir(namespace)]
    functions = [member for member in members if inspect.isfunction(member) and member.__name__[0] != "_"]
    assert len(functions) > 30
    assert all(inspect.signature(function).return_annotation is not inspect.Signature.empty for function in functions)
