"""Without a sample table, a gross outlier column raises InputError, but a low-quality sample does not."""

import numpy as np
import pandas as pd
import pytest

from perseo_cv.data.pipeline import as_dataset
from perseo_cv.errors import InputError
from perseo_cv.io.readers.read import read

rng = np.random.default_rng(0)
FEATURE_MEANS = rng.lognormal(4, 2, (60, 1))
COUNTS = (
    pd.DataFrame(rng.negative_binomial(5, 5 / (5 + FEATURE_MEANS), (60, 6))).add_prefix("s").add_prefix("g", axis=0)
)
EQUAL_MEAN_COUNTS = COUNTS * 0 + rng.poisson(50, COUNTS.shape)
INTENSITIES = EQUAL_MEAN_COUNTS * rng.lognormal(10, 0.3, COUNTS.shape)

OUTLIER_FRAMES = {
    "does not rank": COUNTS.assign(outlier=rng.integers(1, 30, 60)),
    "has negative values": EQUAL_MEAN_COUNTS.assign(outlier=rng.normal(size=60)),
    "has fractions": COUNTS.assign(outlier=COUNTS.mean(axis=1) + 0.01),
    "has whole numbers": INTENSITIES.assign(outlier=rng.integers(1, 30, 60)),
    "is on another scale": INTENSITIES.assign(outlier=rng.random(60)),
}


@pytest.mark.parametrize("reason", OUTLIER_FRAMES)
def test_outlier_column_is_rejected_unless_declared_as_sample_or_annotation(tmp_path, reason):
    frame, path = OUTLIER_FRAMES[reason], tmp_path / "matrix.csv"
    frame.to_csv(path)
    for reader, matrix in ((as_dataset, frame), (read, path)):
        with pytest.raises(InputError, match=f"samples: outlier. 'outlier' {reason}"):
            reader(matrix)
        assert "outlier" in reader(matrix, pd.DataFrame(index=frame.columns), kind="real").sample_ids
    assert list(read(path, annotation=["outlier"], kind="real").annotation) == ["outlier"]


@pytest.mark.parametrize(
    "frame",
    [
        COUNTS.assign(shallow=rng.poisson(FEATURE_MEANS[:, 0] / 2000)),
        COUNTS.assign(deep=rng.poisson(FEATURE_MEANS[:, 0] * 5000)),
        COUNTS.assign(empty=0),
        COUNTS / np.linspace(1, 1.7, 6),
        np.log2((COUNTS + 0.5) / [200, 1, 1, 1, 1, 1] * 3),
        COUNTS.assign(deep=COUNTS["s0"] * 50).pipe(lambda frame: frame.sub(frame.mean(axis=1), axis=0)),
    ],
    ids=["shallow", "deep", "empty", "scaled to the first", "logged", "centred"],
)
def test_samples_of_any_depth_are_accepted(frame):
    assert as_dataset(frame, kind="real").values.shape == frame.shape
