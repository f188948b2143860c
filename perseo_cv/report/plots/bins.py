"""Bins for one feature's histogram. An asinh axis keeps extreme values from forcing all others into one bin."""

from dataclasses import dataclass, replace

import numpy as np
from matplotlib.axes import Axes

from perseo_cv.data.kinds import COUNT, Kind
from perseo_cv.numerics.arrays import Floats
from perseo_cv.report.plots import canvas

_MAX_LINEAR_RANGE = 10  # In interquartile ranges. Values with a wider range get an asinh axis.


@dataclass(frozen=True, eq=False)
class HistogramBins:
    """Bins of equal width in axis coordinates, except that the edges for counts are rounded to half-integers."""

    edges: Floats
    origin: float
    """The bound of the support that is nearer to the median."""
    linear_width: float | None
    """The distance from `origin` at which the axis becomes logarithmic, or None for a linear axis."""

    @classmethod
    def from_values(cls, values: Floats, kind: Kind) -> HistogramBins:
        """Choose the axis and the edges for `values`, which must be finite."""
        support, min_width = kind.support.link.domain, 2.0 if kind is COUNT else 0.0
        lower_quartile, median, upper_quartile = np.quantile(values, [0.25, 0.5, 0.75])
        origin = min(support, key=lambda bound: abs(bound - median))
        if np.isfinite(origin) and np.ptp(values) > _MAX_LINEAR_RANGE * max(upper_quartile - lower_quartile, min_width):
            axis = cls(np.empty(0), origin, max(np.abs(values - origin)[values != origin].min() / 2, min_width))
        else:
            axis = cls(np.empty(0), origin, None)
        limits = axis.to_coordinates(np.array([values.min(), values.max()]))
        padding = 0.1 * (np.ptp(limits) or abs(limits[0]) or 1)
        low, high = np.clip(axis.to_values(limits + padding * np.array([-1, 1])), *support)
        n_bins = int(np.clip(2.5 * np.sqrt(len(values)), 8, 40))
        if kind is COUNT:
            low, high = np.floor(low) - 0.5, np.ceil(high) + 0.5
        if kind is COUNT and axis.linear_width is None:
            width = np.ceil((high - low) / n_bins)
            return replace(axis, edges=np.arange(low, high + width, width))
        interior = axis.build_grid(low, high, n_bins + 1)[1:-1]
        return replace(axis, edges=np.unique([low, *(np.floor(interior) + 0.5 if kind is COUNT else interior), high]))

    @property
    def midpoints(self) -> Floats:
        """The value at each bin's centre in axis coordinates."""
        coordinates = self.to_coordinates(self.edges)
        return self.to_values((coordinates[:-1] + coordinates[1:]) / 2)

    def to_coordinates(self, values: Floats) -> Floats:
        return values if self.linear_width is None else np.arcsinh((values - self.origin) / self.linear_width)

    def to_values(self, coordinates: Floats) -> Floats:
        return coordinates if self.linear_width is None else self.origin + self.linear_width * np.sinh(coordinates)

    def build_grid(self, low: float, high: float, n_points: int) -> Floats:
        """Return `n_points` values from `low` to `high`, evenly spaced in axis coordinates."""
        start, stop = self.to_coordinates(np.array([low, high]))
        return self.to_values(np.linspace(start, stop, n_points))

    def configure_axis(self, ax: Axes) -> None:
        """Set the scale, ticks and limits of the x axis."""
        if self.linear_width is None:
            ax.locator_params(axis="x", nbins=4, integer=bool((self.edges % 1 == 0.5).all()))
        else:
            ax.set_xscale("function", functions=(self.to_coordinates, self.to_values))
            ticks = self.build_grid(self.edges[0], self.edges[-1], 11)[1::2]
            # Round each tick to the coarsest power of ten that its spacing allows.
            resolution = 10 ** np.floor(np.log10(np.gradient(ticks) / 2))
            ticks = np.unique(np.round(ticks / resolution) * resolution) + 0.0
            ax.set_xticks(ticks, [canvas.format_number(tick, 6) for tick in ticks])
            ax.set_xlabel(ax.get_xlabel() + " (logarithmic axis)")
        ax.set_xlim(self.edges[0], self.edges[-1])
