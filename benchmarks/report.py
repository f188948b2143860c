"""The size of a large report, the time to write it, and its load time and response times in each browser.

    python -m benchmarks.report DIRECTORY [--features 30000] [--samples 100] [--groups 2] [--browsers chromium firefox]

The counts are simulated. The run and its report are cached in DIRECTORY, so a second call only repeats the browser
measurements; delete report.html there to regenerate it. A response time is from the event to the end of the next frame.
"""

import argparse
import statistics
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd

import perseo_cv as pc
from tests.report.browsers import BROWSERS, Page

N_REPEATS = 5
# JavaScript statements that replace ACTION in `TIMER_SCRIPT`. `round` is the index of the repeat.
ACTIONS = {
    "filter by family": "set('[aria-label=\"Filter family\"]', round % 2)",
    "filter by number": "set('[aria-label=\"Filter baseMean\"]', `> ${round + 1}`)",
    "search for one id": "set('#search', `G0000000${round}`)",
    "search for 500 ids": "set('#search', Array.from({ length: 500 }, (_, i) => id(i * 7 + round)).join('\\n'))",
    "clear the filters": "find('#clear').click()",
    "sort": "find('#listing thead tr:nth-last-child(2) th:nth-last-child(4) button').click()",
    "open a feature": "find(`#listing .feature:nth-child(${round + 1})`).click(); await waitForDialog()",
    "move a limit": "set('#effect-limit', 0.2 * (round + 1))",
    "colour the samples": "set('#colour-by', round % 2)",
}
TIMER_SCRIPT = """(round) => {
  const find = (css) => document.querySelector(css);
  const id = (n) => "ENSG" + String(n).padStart(11, "0");
  const set = (css, value) => Object.assign(find(css), { value }).dispatchEvent(new Event("input", { bubbles: true }));
  const waitForFrame = () => new Promise((resolve) => requestAnimationFrame(() => setTimeout(resolve)));
  const waitForDialog = async () => { while (!find("#feature").open) await waitForFrame(); };
  document.body.dataset.seconds = "";
  find("#feature").close();
  find("SECTION_SELECTOR").scrollIntoView();
  waitForFrame().then(waitForFrame).then(async () => {
    const start = performance.now();
    ACTION;
    await waitForFrame();
    document.body.dataset.seconds = (performance.now() - start) / 1000;
  });
}"""


def simulate_counts(n_features: int, n_samples: int, n_groups: int) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Simulate negative binomial counts with gene symbols. A tenth of the genes have effects, a third heavy tails."""
    rng, groups = np.random.default_rng(0), np.arange(n_samples) % n_groups
    effects = rng.normal(0, 0.7, (n_features, n_groups)) * (rng.random((n_features, 1)) < 0.1)
    noise = 0.2 * rng.standard_t(4, (n_features, n_samples)).clip(-9, 9) * (rng.random((n_features, 1)) < 1 / 3)
    means = np.exp(rng.normal(4, 2, (n_features, 1)) + rng.normal(0, 0.3, n_samples) + effects[:, groups] + noise)
    sample_ids = [f"s{i}" for i in range(n_samples)]
    matrix = pd.DataFrame(rng.negative_binomial(10, 10 / (10 + means)), columns=sample_ids).rename("ENSG{:011}".format)
    symbols = [
        "".join(letters) + str(rng.integers(20)) for letters in rng.choice([*"ABCDEFGHKLMNPRST"], (n_features, 4))
    ]
    samples = pd.DataFrame(
        {"group": [f"g{group}" for group in groups], "age": rng.integers(20, 80, n_samples)}, sample_ids
    )
    return matrix.assign(gene_name=symbols), samples


def write_report(output_directory: Path, n_features: int, n_samples: int, n_groups: int) -> None:
    run_options = {"n_jobs": 1, "progress": False}
    if not (output_directory / "tests.parquet").exists():
        (matrix, samples), start = simulate_counts(n_features, n_samples, n_groups), time.process_time()
        result = pc.select_families(matrix, samples, "~ group", **run_options)
        print(f"Selection: {time.process_time() - start:.1f} s of CPU")
        result.save(output_directory, overwrite=True)
        result.test("group").to_parquet(output_directory / "tests.parquet")
    result, start = pc.load(output_directory, **run_options), time.process_time()
    result.report(output_directory / "report.html", tests=pd.read_parquet(output_directory / "tests.parquet"))
    print(f"Report: {time.process_time() - start:.1f} s of CPU")


def time_page_load(page: Page, path: Path) -> float:
    start = time.perf_counter()
    page.open(path)
    return time.perf_counter() - start


def time_action(page: Page, action: str, repeat: int) -> float:
    section_selector = "#differences" if "-limit" in action else "#samples" if "#colour-by" in action else "#features"
    page.run(TIMER_SCRIPT.replace("ACTION", action).replace("SECTION_SELECTOR", section_selector), repeat)
    page.wait("() => document.body.dataset.seconds")
    return float(page.run("() => document.body.dataset.seconds"))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("output_directory", type=Path)
    for name, default in {"features": 30_000, "samples": 100, "groups": 2}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument("--browsers", nargs="*", choices=BROWSERS, default=list(BROWSERS))
    options = parser.parse_args()
    if not (path := options.output_directory.absolute() / "report.html").exists():
        write_report(options.output_directory, options.features, options.samples, options.groups)
    print(f"Size: {path.stat().st_size / 1e6:.1f} MB")
    for name in options.browsers:
        with (
            tempfile.TemporaryDirectory() as temporary_directory,
            BROWSERS[name].started(Path(temporary_directory)) as page,
        ):
            times = {"open": [time_page_load(page, path) for _ in range(N_REPEATS)]}
            for label, action in ACTIONS.items():
                page.run("() => document.querySelector('#clear').click()")
                times[label] = [time_action(page, action, repeat) for repeat in range(N_REPEATS)]
            if errors := page.errors():
                raise SystemExit(f"The page failed in {name}: {errors}")
        print(f"\n{name:<20} median  slowest (s)")
        for label, seconds in times.items():
            print(f"{label:<20} {statistics.median(seconds):6.3f}  {max(seconds):7.3f}")


if __name__ == "__main__":
    main()
