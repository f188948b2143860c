"""Cached machine code is reused while the source is unchanged, and invalidated when a callee changes."""

import errno
import importlib
import os
import pickle
import shutil
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import cloudpickle
import numba
import numpy as np
import pytest
from click.testing import CliRunner
from numba.core.ccallback import CFunc

import perseo_cv
from perseo_cv.cli import main
from perseo_cv.families.builtin import no
from perseo_cv.families.kernel import Kernel
from perseo_cv.numerics import code_cache
from perseo_cv.numerics.compile import jit_cached
from perseo_cv.selection import workers

USER_KERNEL_SOURCE = """
import user_constants
from perseo_cv.families.kernel import Kernel, store

def loop(block, n):
    for i in range(n):
        store(block, i, (user_constants.RATE,))

kernel = Kernel(loop)
"""
TIMEOUT_SECONDS = 300  # A thread that takes longer is assumed to hang.


def double_value(x):
    return 2 * x


@pytest.fixture
def cache_directory(tmp_path, monkeypatch):
    """An empty cache directory, with `is_in_package` patched so that the functions of this module are cached."""
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path))
    monkeypatch.setattr("perseo_cv.numerics.code_cache.is_in_package", lambda _: True)
    return tmp_path


@pytest.fixture
def import_user_kernel(tmp_path, monkeypatch):
    """A function that reimports a user's kernel, which reads the constant `rate` from another module."""
    (tmp_path / "user_kernel.py").write_text(USER_KERNEL_SOURCE)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def unload_modules():
        for name in ("user_kernel", "user_constants"):
            sys.modules.pop(name, None)

    def import_kernel(rate):
        unload_modules()
        (tmp_path / "user_constants.py").write_text(f"RATE = {rate}")
        importlib.invalidate_caches()
        return importlib.import_module("user_kernel").kernel

    yield import_kernel
    unload_modules()


def test_user_kernel_is_recompiled_when_imported_constant_changes(import_user_kernel):
    assert [import_user_kernel(rate)(0.0, 0.0).item() for rate in (1.0, 2.0)] == [1.0, 2.0]


def test_kernel_named_differently_from_its_loop_can_be_pickled(import_user_kernel):
    assert pickle.loads(cloudpickle.dumps(import_user_kernel(3.0)))(0.0, 0.0).item() == 3.0


def test_compilation_succeeds_when_cache_disk_is_full(cache_directory, monkeypatch):
    function, kernel = jit_cached(double_value), Kernel(no.kernel._loop)

    def raise_disk_full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "replace", raise_disk_full)
    assert function(2) == 4
    assert kernel(0.0, 0.0, [0.0, 0.0]).item() == pytest.approx(-0.9189385332)
    assert not [path for path in cache_directory.rglob("*") if path.is_file()]


def test_corrupt_cache_file_is_recompiled(cache_directory):
    jit_cached(double_value)(2)
    (path,) = cache_directory.rglob("*.nbc")
    valid_content = path.read_bytes()
    for content in (b"", valid_content[:100], bytes(len(valid_content))):
        path.write_bytes(content)
        assert jit_cached(double_value)(2) == 4
    cached_function = jit_cached(double_value)
    assert cached_function(2) == 4
    assert sum(cached_function.stats.cache_hits.values()) == 1


def test_cache_file_name_depends_on_signature_and_cpu(cache_directory, monkeypatch):
    """Otherwise concurrent processes could write different machine code to the same file."""

    def compile_and_get_file_name(value):
        jit_cached(double_value)(value)
        (path,) = cache_directory.rglob("*.nbc")
        shutil.rmtree(path.parent)
        return path.name

    file_names = [compile_and_get_file_name(value) for value in (1, 1, np.float32(1))]
    codegen = type(jit_cached(double_value).targetctx.codegen())
    triple, cpu, cpu_features = jit_cached(double_value).targetctx.codegen().magic_tuple()
    for target in ((triple, "another", cpu_features), (triple, cpu, "+another")):
        monkeypatch.setattr(codegen, "magic_tuple", lambda _, target=target: target)
        file_names.append(compile_and_get_file_name(1))
    assert file_names[0] == file_names[1]
    assert len(set(file_names)) == 4


def test_kernel_compiles_once_and_can_be_pickled_during_compilation(monkeypatch):
    """Dask pickles one task while a worker runs another, and hangs if pickling fails."""
    monkeypatch.setattr(no, "kernel", kernel := Kernel(no.kernel._loop))
    compile_started, compile_released, calls, original_compile = threading.Event(), threading.Event(), [], CFunc.compile

    def compile_when_released(self):
        calls.append(self)
        compile_started.set()
        assert compile_released.wait(TIMEOUT_SECONDS)
        original_compile(self)

    monkeypatch.setattr(CFunc, "compile", compile_when_released)
    with ThreadPoolExecutor(2) as pool:
        addresses = [pool.submit(lambda: kernel.address) for _ in range(2)]
        try:
            assert compile_started.wait(TIMEOUT_SECONDS)
            assert pickle.loads(pickle.dumps(kernel)) is kernel
        finally:
            compile_released.set()
    assert addresses[0].result() == addresses[1].result()
    assert len(calls) == 1


def test_source_digest_covers_modules_in_subdirectories(tmp_path, monkeypatch):
    monkeypatch.setattr(code_cache, "_PACKAGE", tmp_path)
    (module := tmp_path / "families" / "builtin" / "no.py").parent.mkdir(parents=True)
    digests = set()
    for text in ("A = 1", "A = 2"):
        module.write_text(text)
        digests.add(code_cache.compute_source_digest.__wrapped__("families"))
    assert len(digests) == 2


@pytest.mark.slow
def test_editing_callee_invalidates_cached_callers(tmp_path):
    package = tmp_path / "perseo_cv"
    shutil.copytree(Path(perseo_cv.__file__).parent, package, ignore=shutil.ignore_patterns("__pycache__", "examples"))
    cache_directory = tmp_path / "cache"

    def compute_log_density_at_zero():
        code = "import perseo_cv as pc; print(pc.family('NO').logpdf(0, mu=0, sigma=1))"
        environment = os.environ | {"NUMBA_CACHE_DIR": str(cache_directory), "PYTHONPATH": str(tmp_path)}
        return float(subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path, env=environment))

    assert compute_log_density_at_zero() == pytest.approx(-0.9189385332)
    modification_times = {path: path.stat().st_mtime_ns for path in cache_directory.rglob("*.nbc")}
    compute_log_density_at_zero()
    assert modification_times
    assert {path: path.stat().st_mtime_ns for path in cache_directory.rglob("*.nbc")} == modification_times

    callee_module = package / "families" / "location_scale.py"
    callee_module.write_text(callee_module.read_text().replace("value - eta_sigma,", "value - eta_sigma + 1.0,"))
    assert compute_log_density_at_zero() == pytest.approx(1 - 0.9189385332)


def test_read_only_cache_is_still_read(cache_directory, monkeypatch):
    jit_cached(double_value)(2)

    def deny_permission(*_, **__):
        raise PermissionError(errno.EACCES, "Permission denied")

    # File permissions do not stop root, so the calls that would write are patched.
    for target in ("os.makedirs", "os.mkdir", "os.replace", "tempfile.TemporaryFile"):
        monkeypatch.setattr(target, deny_permission)
    function = jit_cached(double_value)
    assert (function(2), function(2.5)) == (4, 5.0)
    assert (sum(function.stats.cache_hits.values()), sum(function.stats.cache_misses.values())) == (1, 1)
    outcome = CliRunner().invoke(main, ["compile"])
    assert outcome.exit_code == 1
    assert "Set NUMBA_CACHE_DIR" in outcome.stderr


@pytest.mark.parametrize("progress", [True, False])
def test_compilation_is_announced_once_and_only_on_a_cache_miss(cache_directory, capsys, progress):
    def count_notices(*values):
        workers._print_compilation_notice.cache_clear()
        tasks = [partial(jit_cached(double_value), value) for value in values]
        assert workers.Workers(1, progress).run_learning_tasks(tasks, len(tasks)) == [2 * value for value in values]
        return capsys.readouterr().err.count("Compiling for this machine")

    assert count_notices(1, 1.5) == int(progress)
    assert count_notices(1, 1.5) == 0
