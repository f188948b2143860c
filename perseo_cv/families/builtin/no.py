"""NO, the normal with mean mu and standard deviation sigma. SciPy's `norm(mu, sigma)`."""

import math

import numpy as np
from scipy import special

from perseo_cv.families.kernel import MU, OUT, SIGMA, WIDTH, Block, Kernel, Y, store
from perseo_cv.families.location_scale import LOCATION, Derivatives, of_density, of_interval, scale
from perseo_cv.families.record import Family
from perseo_cv.families.shared.shape_terms import store_inverse_sigma
from perseo_cv.numerics.arrays import Floats
from perseo_cv.numerics.compile import jit_inline
from perseo_cv.numerics.elementary import clip, exp, log
from perseo_cv.numerics.special import HALF_LOG_2PI, compute_mills_ratio

# Where the width times (1 + |x|) is below this, the midpoint series is more accurate than a difference of cdfs.
_MAX_SERIES_WIDTH = 2e-3
# Beyond this width in standard deviations, the far end of an interval does not affect its probability.
_MAX_WIDTH = 1e6


@jit_inline
def compute_derivatives(y: float, eta_mu: float, eta_sigma: float) -> Derivatives:
    inv_sigma = exp(-eta_sigma)
    x = (y - eta_mu) * inv_sigma
    return of_density(x, eta_sigma, inv_sigma, -0.5 * x * x - HALF_LOG_2PI, -x, -1.0)


@jit_inline
def compute_interval_derivatives(upper: float, width: float, eta_mu: float, inv_sigma: float) -> Derivatives:
    """Return the interval kernel outputs.

    Probabilities are relative to the density at the end nearer the mean, so that no tail underflows.
    """
    x_upper = (upper - eta_mu) * inv_sigma
    w = clip(width * inv_sigma, 0.0, _MAX_WIDTH + 2.0 * abs(x_upper))
    # After reflection by `sign`, the interval is (far, near], and its midpoint is at most 0.
    sign = -1.0 if x_upper > 0.5 * w else 1.0
    near = w - x_upper if x_upper > 0.5 * w else x_upper
    midpoint, far = near - 0.5 * w, near - w
    is_narrow = w * (1.0 - midpoint) < _MAX_SERIES_WIDTH
    contains_mean = near > 0.0

    far_density = exp(midpoint * w)
    near_density = exp(-0.5 * near * near - HALF_LOG_2PI)
    near_tail, far_tail = compute_mills_ratio(abs(near)), far_density * compute_mills_ratio(-far)
    mass = 1.0 - near_density * (near_tail + far_tail) if contains_mean else near_tail - far_tail
    series_correction = w * w * (midpoint * midpoint - 1.0) / 24.0
    x = midpoint if is_narrow else near
    log_reference = 0.0 if contains_mean and not is_narrow else -0.5 * x * x - HALF_LOG_2PI
    value = log_reference + log(w * (1.0 + series_correction) if is_narrow else mass)

    near_ratio = (near_density if contains_mean else 1.0) / mass
    far_ratio = near_ratio * far_density
    d_x, d_width = near_ratio - far_ratio, w * far_ratio
    d_x_x = far * far_ratio - near * near_ratio - d_x * d_x
    d_x_width, d_width_width = -d_width * (far + d_x), d_width * (1.0 + w * far - d_width)
    if is_narrow:
        d_x_x = w * w / 12.0 - 1.0
        d_x, d_width = midpoint * d_x_x, 1.0 + 2.0 * series_correction
        d_x_width, d_width_width = midpoint * w * w / 6.0, 4.0 * series_correction
    return of_interval(sign * x, inv_sigma, (value, sign * d_x, d_width, d_x_x, sign * d_x_width, d_width_width))


@Kernel
def kernel(block: Block, n: int) -> None:
    for i in range(n):
        store(block, i, compute_derivatives(block[Y + i], block[MU + i], block[SIGMA + i]))


@Kernel
def interval(block: Block, n: int) -> None:
    store_inverse_sigma(block, n)
    for i in range(n):
        store(block, i, compute_interval_derivatives(block[Y + i], block[WIDTH + i], block[MU + i], block[OUT + i]))


def tails(y: Floats, mu: Floats, sigma: Floats) -> tuple[Floats, Floats]:
    return special.ndtr((y - mu) / sigma), special.ndtr((mu - y) / sigma)


def crps(y: Floats, mu: Floats, sigma: Floats) -> Floats:
    """Return the CRPS (Gneiting and Raftery 2007, JASA 102:359, section 4.2)."""
    x = (y - mu) / sigma
    density = np.exp(-0.5 * x * x - HALF_LOG_2PI)
    return sigma * (x * special.erf(x / math.sqrt(2)) + 2 * density - 1 / math.sqrt(math.pi))


FAMILY = Family(
    code="NO",
    title="normal",
    support="real",
    parameters=(LOCATION, scale(-0.75)),
    kernel=kernel,
    interval=interval,
    start=lambda pilot: (pilot.fitted, np.log(pilot.spread)),
    tails=tails,
    quantile=lambda p, mu, sigma: mu + sigma * special.ndtri(p),
    mean=lambda mu, sigma: mu,
    crps=crps,
    examples=((1.5, 0.6), (-3.0, 2.5), (12.5, 1e-4)),
)
