"""How time grows with features and samples, and the peak memory of large runs, on simulated counts.

Run `python -m benchmarks.scaling`, or name some of its parts. It fails if a limit is passed.
"""

import argparse
import multiprocessing
import resource
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import pandas as pd
from scipy import sparse

import perseo_cv as pc

BASE = (2_000, 100)
MOST_GROWTH = 12.0  # at ten times the size
DENSE, SPARSE = (60_000, 1_200), (20_000, 50_000)
NON_ZERO = 0.05
MOST_GB = 2.0


def sample_table(n_samples: int) -> pd.DataFrame:
    return pd.DataFrame({"group": np.resize(["a", "b"], n_samples)}, [f"s{i}" for i in range(n_samples)])


def dense_counts(n_features: int, n_samples: int) -> np.ndarray:
    """Negative binomial, as int64, and made feature by feature so that making it does not set the peak."""
    rng = np.random.default_rng(0)
    sizes, values = rng.lognormal(0, 0.3, n_samples), np.empty((n_features, n_samples), np.int64)
    for row in values:
        row[:] = rng.negative_binomial(5, 5 / (5 + rng.lognormal(4, 1.5) * sizes))
    return values


def sparse_counts(n_features: int, n_samples: int) -> sparse.csr_array:
    """As float64, the widest type that counts come in."""
    rng, width = np.random.default_rng(0), round(NON_ZERO * n_samples)
    values, samples = np.empty((n_features, width)), np.empty((n_features, width), np.int32)
    for feature in range(n_features):
        values[feature] = rng.geometric(0.6, width)
        samples[feature] = np.sort(rng.choice(n_samples, width, replace=False))
    starts = np.arange(n_features + 1, dtype=np.int32) * width
    return sparse.csr_array((values.ravel(), samples.ravel(), starts), (n_features, n_samples))


def cpu_seconds(n_features: int, n_samples: int) -> float:
    """The least of three default runs on one core."""
    values, samples, times = dense_counts(n_features, n_samples), sample_table(n_samples), []
    for _ in range(3):
        start = time.process_time()
        pc.select_families(values, samples, "~ group", n_jobs=1, progress=False).summary()
        times.append(time.process_time() - start)
    return min(times)


def growth() -> bool:
    base, held = cpu_seconds(*BASE), True
    print(f"{BASE[0]:,} x {BASE[1]:,}: {base:.2f} s of CPU")
    for shape in ((10 * BASE[0], BASE[1]), (BASE[0], 10 * BASE[1])):
        ratio = cpu_seconds(*shape) / base
        print(f"{shape[0]:,} x {shape[1]:,}: {ratio:.1f} times that (limit {MOST_GROWTH:g})")
        held &= ratio <= MOST_GROWTH
    return held


def run_and_save(make: Callable[[int, int], object], shape: tuple[int, int], family: str, folder: Path) -> pc.Result:
    return pc.select_families(
        make(*shape), sample_table(shape[1]), "~ group", families=[family], out=folder, progress=False
    )


def _peak(task: Callable[..., pc.Result], *arguments: object) -> tuple[float, float]:
    fitted = (task(*arguments).best["status"] == "ok").mean()
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 1e9, fitted


def memory(make: Callable[[int, int], object], shape: tuple[int, int], family: str) -> bool:
    """Each step has a process of its own, whose peak includes the input."""
    held = True
    with tempfile.TemporaryDirectory() as folder:
        steps = {"run and save": (run_and_save, make, shape, family, Path(folder)), "load": (pc.load, folder)}
        for name, step in steps.items():
            start = time.perf_counter()
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                peak, fitted = process.submit(_peak, *step).result()
            print(
                f"{shape[0]:,} x {shape[1]:,}, {family}, {name}: peak {peak:.2f} GB (limit {MOST_GB:g}), "
                f"{time.perf_counter() - start:.0f} s, {fitted:.1%} of features ok",
                flush=True,
            )
            held &= peak < MOST_GB
    return held


def main() -> None:
    parts = {
        "growth": lambda _: growth(),
        "dense": lambda family: memory(dense_counts, DENSE, family),
        "sparse": lambda family: memory(sparse_counts, SPARSE, family),
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=list(parts), default=list(parts))
    parser.add_argument("--family", default="NBI", help="the one candidate of the large runs")
    options = parser.parse_args()
    if missed := [name for name in options.parts if not parts[name](options.family)]:
        sys.exit(f"Past the limit: {', '.join(missed)}")


if __name__ == "__main__":
    main()
