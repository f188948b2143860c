"""`Result`, the return value of `select_families`."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np
import pandas as pd

from perseo_cv.inference import differences
from perseo_cv.io.store import annotate, manifest
from perseo_cv.prediction import (
    diagnostics,
    normalise,
    outliers,
    parameters,
    predict,
    residuals,
    simulate,
    validation,
    variance,
)
from perseo_cv.prediction.copula import Copula
from perseo_cv.selection import summary
from perseo_cv.selection.analysis import Analysis
from perseo_cv.selection.rules import require_computed_scores


class Result(Analysis):
    """The selected family of each feature, in `best`, and the scores of all candidates, in `scores`."""

    def summary(self) -> str:
        """Return a text summary of the run's settings, the winning families, and any excluded input."""
        return summary.format_summary(self)

    def reselect(
        self, criterion: str | None = None, *, pooling: bool | None = None, gaic_k: float | None = None
    ) -> Self:
        """Return a new result under another selection rule, without refitting. None keeps the current setting."""
        changes: dict[str, Any] = {"criterion": criterion, "pooling": pooling, "gaic_k": gaic_k}
        rule = replace(self.rule, **{name: value for name, value in changes.items() if value is not None})
        require_computed_scores(rule, self.plan)
        return replace(self, rule=rule)

    def pointwise(self, feature: str) -> pd.DataFrame:
        """Return one feature's held-out log-scores, samples x candidates.

        NaN marks an unscored sample, or a candidate without a log-score.
        """
        return diagnostics.compute_pointwise_scores(self, feature)

    def test(
        self,
        contrast: Any = None,
        *,
        term: str | None = None,
        parameter: str = "mu",
        adjust: str | None = "fdr_bh",
        level: float = 0.95,
        threshold: float = 0.0,
        independent: bool = False,
    ) -> pd.DataFrame:
        """Test every feature for a difference under its selected family, by a moderated likelihood ratio test.

        Zeros are included: a family with a point mass or zero inflation gets a hurdle test.

        Args:
            contrast: `[column, tested, reference]`, where a reference of None is the average of the other levels; a
                factor's name, for all pairs of its levels; a coefficient's name; or weights of the coefficients, as a
                list or by name. A design with one variable needs none.
            term: Instead of a contrast, a term to test jointly, together with the interactions that contain it.
            parameter: "sigma" tests `sigma_design`, for a difference in variability, and "tau" tests `tau_design`.
                "nu" tests `nu_design` or, without one, presence alone.
            adjust: A method of statsmodels' `multipletests`, applied within each contrast, or None.
            level: The confidence level of lfcLow and lfcHigh.
            threshold: The minimum effect size of interest. The test is then of whether the absolute effect exceeds it.
            independent: Whether to skip the check for pseudoreplication. That check raises an InputError if an unused
                column of the sample table groups correlated samples, as a donor does, and the tested term is constant
                within each group.

        Returns:
            One row per feature: baseMean, log2FoldChange, lfcSE, stat, pvalue, padj, family, status, the confidence
            limits lfcLow and lfcHigh, lfcShrunk, df, scale, contrast, outlier, and the features' annotation. `scale`
            is the scale of log2FoldChange: for proportions a log2 odds ratio, with an extra column `difference`, and
            for real values a difference. `stat` is a t statistic, or for a joint test an F statistic. A test of a
            parameter other than mu has its name in `parameter`. Several contrasts are stacked. `attrs` has the `label`
            and `scale` for plots.
        """
        return differences.run_differential_test(self, contrast, term, parameter, adjust, level, threshold, independent)

    def validate(
        self,
        matrix: Any,
        samples: pd.DataFrame | None = None,
        *,
        trials: Any = None,
        offset: Any = None,
        layer: str | None = None,
        crps: bool = True,
    ) -> pd.DataFrame:
        """Score new samples with the size-factor reference, transforms, coefficients and weights of this run.

        The arguments are those of `select_families`. Samples or groups from the training data are rejected.
        `crps=False` saves most of the time, and leaves that column NaN.

        Returns:
            One row per feature: the winning `family`; the number `n` of scored values; the sums `log_score` of the
            winner and `log_score_mixture` (higher is better); the winner's mean `crps` (lower is better); the number
            `n_unscored` of values whose design level is not estimable from the feature's training values; the winner's
            cross-validated `cv_log_score`, a sum over `cv_n` values; and `status`. `.attrs["summary"]` is a short text
            that compares the validation and cross-validation scores.
        """
        return validation.validate_on_cohort(self, matrix, samples, crps, trials=trials, offset=offset, layer=layer)

    def predict(
        self,
        samples: pd.DataFrame | None = None,
        *,
        quantiles: float | Sequence[float] = (0.025, 0.975),
        mixture: bool = False,
        features: str | Sequence[str] | None = None,
        matrix: Any = None,
        trials: Any = None,
        offset: Any = None,
        layer: str | None = None,
    ) -> pd.DataFrame:
        """Summarise the predictive distributions of the fits to all training samples, on the original scale.

        Args:
            samples: The covariates of new samples. Without these or a `matrix`, the training samples are predicted.
            quantiles: Probabilities between 0 and 1.
            mixture: Whether to mix all candidates in proportion to `weight`, instead of using the winner alone.
            features: The ids of the features to include. By default, all.
            matrix: The new samples' values, for estimating their size factors. Without it they get a typical size
                factor.
            trials: The new samples' binomial totals, if training used them. Likewise `offset` and `layer`.

        Returns:
            One row per feature and sample: `median`, a column such as `q0.025` per quantile, and `mean`. A heavy tail
            can make the mean infinite, or undefined (NaN) where both tails are heavy; a mixture inherits that from any
            of its candidates. All are NaN for a feature without a winner, and for a sample whose design level is not
            estimable from the feature's training values.
        """
        options = {"trials": trials, "offset": offset, "layer": layer}
        return predict.predict_samples(self, samples, matrix, quantiles, mixture, features, **options)

    def parameters(
        self,
        samples: pd.DataFrame | None = None,
        *,
        features: str | Sequence[str] | None = None,
        matrix: Any = None,
        trials: Any = None,
        offset: Any = None,
        layer: str | None = None,
    ) -> pd.DataFrame:
        """Return the winners' fitted parameters, as the keywords of `pc.family`. The arguments are those of `predict`.

        Returns:
            One row per feature and sample: `family`, `mu`, `sigma`, `nu` and `tau`, and if a candidate needs them the
            probabilities `p0` and `p1` of its point masses, its bounds `lower` and `upper`, and `trials`. They include
            the sample's size factor. NaN marks a parameter that the family lacks, and rows that `predict` leaves NaN.
        """
        return parameters.build_parameter_table(
            self, samples, matrix, features, trials=trials, offset=offset, layer=layer
        )

    def normalise(
        self,
        matrix: Any = None,
        samples: pd.DataFrame | None = None,
        remove: str | Sequence[str] = (),
        scale: str = "stabilised",
        *,
        features: str | Sequence[str] | None = None,
        trials: Any = None,
        offset: Any = None,
        layer: str | None = None,
    ) -> pd.DataFrame:
        """Return the normalised matrix, features x samples, with each value adjusted to a typical size factor.

        Args:
            matrix: The values of new samples, and `samples` their covariates. By default, the training samples.
            remove: Variables or terms to remove from every parameter's design, such as "batch" or "hidden". They are
                fixed at their mean over the training samples, and the effects of the other terms remain.
            scale: "stabilised" is the effect scale: log2 for counts and positive values, log2 odds for proportions, and
                untransformed for real values. On the "original" scale, counts remain counts.
            features: The ids of the features to include. By default, all.
            trials: The new samples' binomial totals, if training used them. Likewise `offset` and `layer`.

        Returns:
            Missing values stay missing, and a feature without a winner is only divided by the size factors.
            `attrs["scale"]` names the scale. `attrs["not_removed"]` lists the features that keep all terms, because
            their missing values confound the removed terms with retained ones.
        """
        options = {"trials": trials, "offset": offset, "layer": layer}
        return normalise.normalise_matrix(self, matrix, samples, remove, scale, features, **options)

    def simulate(
        self,
        samples: pd.DataFrame | None = None,
        rng: int | np.random.Generator | None = 0,
        *,
        size_factors: Any = None,
        features: str | Sequence[str] | None = None,
        trials: Any = None,
        offset: Any = None,
    ) -> pd.DataFrame:
        """Simulate a matrix, features x samples, from the winners' fits, preserving correlations between features.

        Args:
            samples: The covariates of the samples to draw. By default, the training samples with their size factors.
            rng: A seed or a generator. A value depends on it and on the ids of its feature and sample.
            size_factors: One per sample, or a column of `samples`. By default, new samples get a typical size factor.
            features: The ids of the features to include. By default, all.
            trials: The new samples' binomial totals, if training used them. Likewise `offset`.

        Returns:
            A feature without a winner is resampled from its training values. NaN marks a sample whose design level is
            not estimable from the feature's training values, or an entry without trials.
        """
        options = {"trials": trials, "offset": offset}
        return simulate.simulate_matrix(self, lambda: self._copula, samples, rng, size_factors, features, **options)

    @cached_property
    def _copula(self) -> Copula:
        return Copula.from_analysis(self)

    def residuals(
        self,
        matrix: Any = None,
        samples: pd.DataFrame | None = None,
        *,
        trials: Any = None,
        offset: Any = None,
        layer: str | None = None,
    ) -> pd.DataFrame:
        """Return quantile residuals (z-scores) under each winner's predictive distribution, as features x samples.

        A training sample is predicted from the other folds. New samples, passed as for `validate`, are predicted from
        all training samples, independently of each other.

        The residuals are standard normal if the predictions are calibrated. A count, a value at a point mass or an
        undetected value gets a randomised quantile residual, seeded by the run's seed and the feature and sample ids.
        Tail probabilities underflow near 1e-308, so residuals lie between -37.5 and 37.5. NaN marks any other missing
        value, an unscored value, or a feature without a winner.
        """
        return residuals.compute_residuals(self, matrix, samples, trials=trials, offset=offset, layer=layer)

    def outliers(
        self,
        matrix: Any = None,
        samples: pd.DataFrame | None = None,
        padj: float = 0.05,
        *,
        trials: Any = None,
        offset: Any = None,
        layer: str | None = None,
    ) -> pd.DataFrame:
        """List the outlying values of single samples. Each value is scored by fits that exclude it.

        Args:
            matrix: The values of new samples, and `samples` their covariates. By default, the training samples.
            padj: The largest adjusted p-value to list. 1 lists every value.
            trials: The new samples' binomial totals, if training used them. Likewise `offset` and `layer`.

        Returns:
            One row per value, most significant first: `feature`, `sample`, `value`, the `expected` location, `z`, the
            two-sided `pvalue`, and `padj`, which is adjusted over the features of its sample.
        """
        return outliers.find_outliers(self, matrix, samples, padj, trials=trials, offset=offset, layer=layer)

    def variance(self) -> pd.DataFrame:
        """Return, by feature, each term's proportion of the variance on the scale of mu's predictor, under the winner.

        Columns are named after the terms' variables, followed by `hidden`, if there are hidden factors, and
        `residual`. Each row sums to one, or is NaN for a feature without a winner.
        """
        return variance.partition_variance(self)

    def report(
        self,
        path: str | os.PathLike[str],
        *,
        tests: pd.DataFrame | Sequence[pd.DataFrame] | None = None,
        validation: pd.DataFrame | None = None,
        values: bool = True,
    ) -> Path:
        """Write one HTML file that works offline: findings, plots, a table of all features, and methods.

        Args:
            path: The output file, ending in .html. An existing report is replaced atomically.
            tests: A table from `test`, or a list of them.
            validation: A table from `validate`.
            values: Whether the page may contain the values of individual samples. Pass False to share it without them.
        """
        from perseo_cv.report import build  # Imports matplotlib, which a selection does not need.

        return build.build_report(self, path, tests, validation, values)

    def save(self, folder: str | os.PathLike[str], *, overwrite: bool = False) -> None:
        """Save the result and its input to the directory `folder`, for `load`. Also write best.tsv and scores.tsv.

        Saving is atomic. An existing result is replaced only with `overwrite=True`. Other files in the directory are
        never modified, except the old result's report.html, which is removed.
        """
        manifest.save_result(self, folder, overwrite)

    def annotate(
        self,
        adata: Any,
        table: pd.DataFrame | None = None,
        *,
        prefix: str = "perseo_",
        layers: Mapping[str, pd.DataFrame] | None = None,
    ) -> None:
        """Add the columns of `best` to `adata.var`, joined by feature id, with `prefix` before their names.

        `table` is a table indexed by feature to add instead, such as that of `test`. If it has several contrasts, each
        column name ends with the contrast, as in `perseo_padj (arm: b vs a)`. Features that the result lacks get
        missing values.

        `layers` maps names to matrices, such as `{"normalised": result.normalise()}`. Each is joined by feature and
        sample id, and stored in `adata.layers` with `prefix` before its name. Columns and layers of the same names
        are replaced; nothing else changes.
        """
        annotate.annotate_anndata(self, adata, table, prefix, layers)

    def __repr__(self) -> str:
        return self.summary()

    def _repr_html_(self) -> str:
        from perseo_cv.report.html import page

        return page.render_overview(self)
