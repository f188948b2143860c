"""Prints the CPU seconds that a peer needs for one negative binomial model of a whole matrix, after a warm-up.

Usage: python single_model.py pydeseq2|edgepython COUNTS.csv SAMPLES.csv. Each column of the samples is a factor.
"""

import sys
import time
import warnings

import pandas as pd


def fit_pydeseq2(counts: pd.DataFrame, samples: pd.DataFrame) -> None:
    from pydeseq2.dds import DeseqDataSet

    DeseqDataSet(counts=counts.T, metadata=samples, design="~ " + " + ".join(samples), n_cpus=1, quiet=True).deseq2()


def fit_edgepython(counts: pd.DataFrame, samples: pd.DataFrame) -> None:
    import edgepython

    design = pd.get_dummies(samples, drop_first=True).assign(intercept=1).to_numpy(float)
    normalised = edgepython.calc_norm_factors(edgepython.make_dgelist(counts.to_numpy(float)))
    edgepython.glm_ql_fit(normalised, design)


def main() -> None:
    warnings.simplefilter("ignore")
    fit_model = {"pydeseq2": fit_pydeseq2, "edgepython": fit_edgepython}[sys.argv[1]]
    counts, samples = (pd.read_csv(path, index_col=0) for path in sys.argv[2:])
    samples = samples.astype(str)
    fit_model(counts.iloc[counts.sum(axis=1).to_numpy().argsort()[-60:]] + 1, samples)
    start = time.process_time()
    fit_model(counts, samples)
    print(time.process_time() - start)


if __name__ == "__main__":
    main()
