"""Interrupting and resuming a run, joblib backends, and restricted environments."""

import errno
import os
import shutil
import signal
import subprocess
import sys
import textwrap
import time
import types
from pathlib import Path

import cloudpickle
import joblib
import numpy as np
import pandas as pd
import pytest
from click.testing import CliRunner

import perseo_cv as pc
from perseo_cv.cli import main
from perseo_cv.families import registry
from perseo_cv.selection import cross_validation, fingerprints
from tests.helpers import USER_FAMILY_SOURCE, assert_results_equal, run_selection, simulate_counts

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[1]
COUNT_MATRIX, SAMPLE_TABLE = simulate_counts()
TIMEOUT_SECONDS = 300  # A process that takes longer is assumed to hang.
SELECTION_DEFAULTS = {
    "matrix": COUNT_MATRIX,
    "samples": SAMPLE_TABLE,
    "design": "~ group + age",
    "families": ["NBI", "PO"],
    "chunk_size": 10,
    "n_jobs": -1,  # With one worker, joblib would bypass the backend under test.
}
SCRIPT_PRELUDE = """
import os
import perseo_cv as pc
from tests.helpers import run_selection, simulate_counts
OPTIONS = {"design": "~ group + age", "families": ["PO"], "chunk_size": 5, "n_jobs": -1}
"""
linux_only = pytest.mark.skipif(sys.platform != "linux", reason="requires Linux's process controls")


def run_script(script, *, command_prefix=(), **options):
    command = [*command_prefix, sys.executable, "-c", textwrap.dedent(script)]
    process = subprocess.run(
        command, capture_output=True, text=True, timeout=TIMEOUT_SECONDS, **{"cwd": ROOT} | options
    )
    assert process.returncode == 0, process.stderr
    return process.stdout


def list_chunk_files(output_directory):
    return sorted(path for path in (output_directory / "chunks").glob("*") if not path.name.startswith(".partial"))


def wait_until(condition):
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.002)


@pytest.fixture
def fitted_chunks(monkeypatch):
    """The feature indices of each chunk that is fitted in this process."""
    chunks, original_score_chunk = [], cross_validation.score_chunk
    monkeypatch.setattr(
        cross_validation,
        "score_chunk",
        lambda chunk, plan: chunks.append(chunk.feature_indices) or original_score_chunk(chunk, plan),
    )
    return chunks


def run_until_disk_full(output_directory, **options):
    """Run a selection that fails with ENOSPC after saving four chunks."""
    original_savez = np.savez

    def save_or_raise_disk_full(file, *arrays):
        if len(list_chunk_files(output_directory)) == 4:
            file.write(b"PK")
            raise OSError(errno.ENOSPC, "No space left on device")
        original_savez(file, *arrays)

    with pytest.MonkeyPatch.context() as patch, pytest.raises(OSError, match="No space"):
        patch.setattr(np, "savez", save_or_raise_disk_full)
        run_selection(defaults=SELECTION_DEFAULTS, out=output_directory, n_jobs=1, **options)


def test_resume_after_disk_full_refits_only_missing_chunks(tmp_path, fitted_chunks, select_families):
    expected = select_families()
    run_until_disk_full(tmp_path)
    with pytest.raises(pc.InputError, match="no finished result"):
        pc.load(tmp_path)
    (tmp_path / "chunks" / "mine.txt").write_text("mine")
    fitted_chunks.clear()
    resumed = select_families(out=tmp_path)
    assert sorted(feature_indices[0] for feature_indices in fitted_chunks) == [40, 50]
    assert_results_equal(expected, resumed)
    assert_results_equal(expected, pc.load(tmp_path))
    assert [path.name for path in list_chunk_files(tmp_path)] == ["mine.txt"]


def test_resume_with_screening_refits_only_missing_chunks(tmp_path, fitted_chunks, select_families):
    options = {"matrix": simulate_counts(200)[0], "screen": 0.2}
    expected, n_chunks = select_families(**options), len(fitted_chunks)
    run_until_disk_full(tmp_path, **options)
    fitted_chunks.clear()
    assert_results_equal(expected, select_families(out=tmp_path, **options))
    assert len(fitted_chunks) == n_chunks - 4


def test_resume_refits_corrupt_chunks(tmp_path, fitted_chunks, select_families):
    run_until_disk_full(tmp_path)
    empty_file, truncated_file, bit_flipped_file, _ = list_chunk_files(tmp_path)
    content = bit_flipped_file.read_bytes()
    empty_file.write_bytes(b"")
    truncated_file.write_bytes(content[:1000])
    bit_flipped_file.write_bytes(content[:200] + bytes([content[200] ^ 1]) + content[201:])
    fitted_chunks.clear()
    resumed = select_families(out=tmp_path)
    assert len(fitted_chunks) == 5
    assert_results_equal(select_families(), resumed)
    assert not (tmp_path / "chunks").exists()


@pytest.mark.parametrize(
    "changed_options",
    [
        {"matrix": COUNT_MATRIX.mask((COUNT_MATRIX.index == "g59")[:, None] & (COUNT_MATRIX.columns == "s0"), 1)},
        {"samples": SAMPLE_TABLE.assign(age=SAMPLE_TABLE["age"][::-1].to_numpy())},
        {"design": "~ group"},
        {"sigma_design": "~ group"},
        {"families": ["PO", "NBI"]},
        {"rng": 1},
        {"cv": 4},
        {"offset": SAMPLE_TABLE["age"] / 100},
        {"shrinkage": 2},
        {"crps": True},
        {"criterion": "bic"},
    ],
    ids=lambda changed_options: next(iter(changed_options)),
)
def test_changed_data_or_options_invalidate_all_chunks(changed_options, tmp_path, fitted_chunks, select_families):
    run_until_disk_full(tmp_path, offset=None)
    fitted_chunks.clear()
    select_families(out=tmp_path, **{"offset": None} | changed_options)
    assert len(fitted_chunks) == 6


def test_changed_package_version_invalidates_all_chunks(tmp_path, fitted_chunks, monkeypatch, select_families):
    run_until_disk_full(tmp_path)
    monkeypatch.setattr(fingerprints, "__version__", "9.0")
    fitted_chunks.clear()
    select_families(out=tmp_path)
    assert len(fitted_chunks) == 6


@pytest.mark.parametrize(
    ("old_code", "new_code", "expected_n_chunks"),
    [("", "", 2), ("RATE = 1.0", "RATE = 2.0", 6), ("y + 1.0", "y + 2.0", 6)],
)
def test_user_family_reuses_chunks_only_if_code_is_unchanged(
    old_code, new_code, expected_n_chunks, tmp_path, fitted_chunks, monkeypatch, select_families
):
    monkeypatch.setattr(registry, "_registered", {})
    exec(USER_FAMILY_SOURCE, {"__name__": "__main__"})
    run_until_disk_full(tmp_path, families=["OWN"])
    exec(USER_FAMILY_SOURCE.replace(old_code, new_code), {"__name__": "__main__"})
    fitted_chunks.clear()
    select_families(out=tmp_path, families=["OWN"])
    assert len(fitted_chunks) == expected_n_chunks


@pytest.mark.parametrize("attribute_path", ["settings.RATE", "settings.inner.RATE", "settings.Rates.RATE"])
def test_fingerprint_covers_constant_in_another_module(attribute_path):
    def fingerprint_with_rate(rate):
        settings, inner = types.ModuleType("settings"), types.ModuleType("settings.inner")
        base = type("Base", (), {})
        settings.inner, settings.Rates, inner.settings = inner, type("Rates", (base,), {}), settings
        {"settings.RATE": settings, "settings.inner.RATE": inner, "settings.Rates.RATE": base}[
            attribute_path
        ].RATE = rate
        return fingerprints.compute_fingerprint(
            eval(f"lambda mu: {attribute_path} * mu", {"__name__": "user_module", "settings": settings})
        )

    assert fingerprint_with_rate(1.0) == fingerprint_with_rate(1.0) != fingerprint_with_rate(2.0)


def test_unusable_output_directory_is_rejected_before_fitting(tmp_path, fitted_chunks, select_families):
    select_families(out=tmp_path)
    fitted_chunks.clear()
    with pytest.raises(pc.InputError, match="finished result"):
        select_families(out=tmp_path)
    with pytest.raises(pc.InputError, match="cannot be written"):
        select_families(out=tmp_path / "best.tsv" / "run")
    assert not fitted_chunks
    assert_results_equal(select_families(out=tmp_path, overwrite=True, rng=1), pc.load(tmp_path))


@linux_only
@pytest.mark.parametrize("signal_name", ["SIGKILL", "SIGINT"])
def test_select_command_resumes_after_signal(signal_name, tmp_path, fitted_chunks, select_families):
    matrix, output_directory = simulate_counts(300)[0], tmp_path / "run"
    matrix.to_csv(tmp_path / "counts.csv")
    arguments = [
        "select",
        str(tmp_path / "counts.csv"),
        "--families",
        "NBI,PO",
        "--chunk-size",
        "3",
        "--out",
        str(output_directory),
    ]
    with subprocess.Popen(
        [sys.executable, "-m", "perseo_cv", *arguments],
        cwd=ROOT,
        stderr=subprocess.PIPE,
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # Background jobs inherit SIG_IGN.
    ) as process:
        wait_until(lambda: len(list_chunk_files(output_directory)) >= 5 or process.poll() is not None)
        process.send_signal(signal.Signals[signal_name])
        stderr = process.communicate(timeout=TIMEOUT_SECONDS)[1]
    assert process.returncode == {"SIGKILL": -9, "SIGINT": 130}[signal_name]
    assert "Traceback" not in stderr
    assert ("the same command resumes" in stderr) == (signal_name == "SIGINT")
    n_saved_chunks = len(list_chunk_files(output_directory))
    assert CliRunner().invoke(main, arguments).exit_code == 0
    assert 0 < len(fitted_chunks) == 100 - n_saved_chunks <= 95
    assert_results_equal(select_families(pc.read(tmp_path / "counts.csv"), None, "~ 1"), pc.load(output_directory))


def test_pickled_task_size_is_independent_of_matrix_size(monkeypatch, select_families):
    task_sizes, original_delayed = [], joblib.delayed
    monkeypatch.setattr(
        joblib, "delayed", lambda task: task_sizes.append(len(cloudpickle.dumps(task))) or original_delayed(task)
    )
    select_families(simulate_counts(100)[0], families=["PO"], chunk_size=100, priors="fixed")
    (single_chunk_size,) = task_sizes
    select_families(simulate_counts(3000)[0], families=["PO"], chunk_size=100, priors="fixed")
    assert max(task_sizes) < 1.05 * single_chunk_size


@pytest.mark.parametrize("backend", ["loky", "multiprocessing"])
def test_process_backend_matches_sequential_run(backend, monkeypatch, select_families):
    monkeypatch.setattr(registry, "_registered", {})
    exec(USER_FAMILY_SOURCE, {"__name__": "__main__"})
    families = ["NBI", "ZINBI", "logLO", "NO", "OWN"]
    with joblib.parallel_config(backend=backend):
        actual = select_families(n_jobs=2, families=families)
        residuals = actual.residuals()
    expected = select_families(n_jobs=1, families=families)
    assert_results_equal(expected, actual)
    pd.testing.assert_frame_equal(expected.residuals(), residuals, check_exact=True)


def test_in_process_dask_cluster_matches_thread_backend(select_families):
    from distributed import Client

    client_options = {"host": "127.0.0.1", "protocol": "tcp://", "processes": False, "dashboard_address": None}
    with Client(**client_options), joblib.parallel_config(backend="dask"):
        actual = select_families()
    assert_results_equal(select_families(), actual)


@linux_only
def test_dask_cluster_with_killed_worker_matches_thread_backend(tmp_path, monkeypatch, select_families):
    from distributed import Client, LocalCluster

    matrix = simulate_counts(300)[0]
    matrix.to_csv(tmp_path / "counts.csv")
    cluster_options = {"host": "127.0.0.1", "dashboard_address": None, "worker_dashboard_address": None}
    with (
        LocalCluster(n_workers=2, threads_per_worker=1, local_directory=tmp_path, **cluster_options) as cluster,
        Client(cluster) as client,
    ):
        worker_pid, original_savez = min(client.run(os.getpid).values()), np.savez

        def save_and_kill_worker(file, *arrays):
            original_savez(file, *arrays)
            if len(list_chunk_files(tmp_path / "run")) == 4:
                os.kill(worker_pid, signal.SIGKILL)

        with monkeypatch.context() as patch, joblib.parallel_config(backend="dask"):
            patch.setattr(np, "savez", save_and_kill_worker)
            actual = select_families(matrix, chunk_size=5, out=tmp_path / "run")
        assert worker_pid not in client.run(os.getpid).values()
        assert_results_equal(select_families(matrix), actual)

        # With only one thread in the cluster, joblib would run the tasks in this process.
        client.wait_for_workers(2, timeout=TIMEOUT_SECONDS)
        n_tasks = cluster.scheduler.n_tasks
        arguments = ["select", str(tmp_path / "counts.csv"), "--families", "NBI,PO", "--out", str(tmp_path / "cli")]
        assert CliRunner().invoke(main, [*arguments, "--scheduler", cluster.scheduler_address]).exit_code == 0
        assert cluster.scheduler.n_tasks > n_tasks >= 60
    assert_results_equal(select_families(pc.read(tmp_path / "counts.csv"), None, "~ 1"), pc.load(tmp_path / "cli"))


@linux_only
def test_selection_runs_with_read_only_installation_and_home(tmp_path):
    # Root ignores file permissions unless the process drops CAP_DAC_OVERRIDE.
    command_prefix = (
        ["setpriv", "--bounding-set=-dac_override", "--inh-caps=-dac_override"] if os.geteuid() == 0 else []
    )
    if command_prefix and not shutil.which("setpriv"):
        pytest.skip("root requires setpriv to drop CAP_DAC_OVERRIDE")
    read_only_directory, temp_directory = tmp_path / "locked", tmp_path / "scratch"
    shutil.copytree(ROOT / "perseo_cv", read_only_directory / "perseo_cv", ignore=shutil.ignore_patterns("__pycache__"))
    temp_directory.mkdir()
    directories = [read_only_directory, *(path for path in read_only_directory.rglob("*") if path.is_dir())]
    for directory in directories:
        directory.chmod(0o555)
    script = """
        import os, numpy, perseo_cv as pc
        assert pc.__file__.startswith(os.environ["HOME"]) and not os.access(os.environ["HOME"], os.W_OK)
        values = numpy.random.default_rng(0).poisson(9, (5, 12))
        print(*set(pc.select_families(values, families="PO", progress=False).best.status))
        try:
            pc.select_families(values, out="perseo_cv")
        except pc.InputError as error:
            print(error)
    """
    environment = {"PATH": os.environ["PATH"], "HOME": str(read_only_directory), "TMPDIR": str(temp_directory)}
    try:
        status, error_message = run_script(
            script, command_prefix=command_prefix, cwd=read_only_directory, env=environment
        ).splitlines()
    finally:
        for directory in directories:
            directory.chmod(0o755)
    assert status == "ok"
    assert "cannot be written (Permission denied)" in error_message
    assert not list(read_only_directory.rglob("__pycache__")) + list(temp_directory.iterdir())


@linux_only
@pytest.mark.parametrize("n_allowed_cpus", [1, 2])
def test_worker_threads_respect_cpu_affinity_and_blas_uses_one_thread(n_allowed_cpus):
    script = f"""
import os, threading, threadpoolctl
os.cpu_count = lambda: 64
os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:{n_allowed_cpus}])
{SCRIPT_PRELUDE}
from perseo_cv import api
from perseo_cv.selection import cross_validation
threadpoolctl.threadpool_limits(8)
worker_thread_ids, blas_thread_counts = set(), set()

def record_threads(function, thread_ids):
    def call_function(*arguments, **options):
        thread_ids.add(threading.get_ident())
        pools = threadpoolctl.threadpool_info()
        blas_thread_counts.update(pool["num_threads"] for pool in pools if pool["user_api"] == "blas")
        return function(*arguments, **options)
    return call_function

api.prepare_study = record_threads(api.prepare_study, set())
cross_validation.score_chunk = record_threads(cross_validation.score_chunk, worker_thread_ids)
run_selection(*simulate_counts(), **OPTIONS)
print(len(worker_thread_ids), max(blas_thread_counts))
"""
    n_workers, n_blas_threads = map(int, run_script(script).split())
    assert n_workers <= n_allowed_cpus
    assert n_blas_threads == 1


@linux_only
def test_selection_in_forked_child_matches_parent(tmp_path):
    script = f"""{SCRIPT_PRELUDE}
import multiprocessing
def select_and_load_scores(name):
    output_directory = os.path.join({str(tmp_path)!r}, name)
    run_selection(*simulate_counts(), out=output_directory, **OPTIONS)
    return pc.load(output_directory).scores
expected = select_and_load_scores("parent")
with multiprocessing.get_context("fork").Pool(1) as pool:
    print(pool.apply(select_and_load_scores, ["child"]).equals(expected))
"""
    assert run_script(script).split() == ["True"]
