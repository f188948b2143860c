"""Parameters and chain rules for the location-scale families, y = mu + sigma x."""

from perseo_cv.families.links import IDENTITY, LOG
from perseo_cv.families.record import Parameter, Prior
from perseo_cv.numerics.compile import jit_inline

# The kernel outputs of a family with two parameters.
Derivatives = tuple[float, float, float, float, float, float]

LOCATION = Parameter("mu", IDENTITY)


def scale(centre: float) -> Parameter:
    """Return the parameter sigma. `centre`, its prior mean, is log sigma when y has a standard deviation of 1/2."""
    return Parameter("sigma", LOG, bounds=(-25.0, 60.0), prior=Prior(centre, 1.0, widening=1.0))


@jit_inline
def of_density(x: float, eta_sigma: float, per_sigma: float, value: float, slope: float, curve: float) -> Derivatives:
    """Return the kernel outputs, by the chain rule from the standardised value `x`.

    `value`, `slope` and `curve` are the standard log density at `x` and its first and second derivatives. `eta_sigma`
    is log sigma, and `per_sigma` is 1 / sigma.
    """
    mixed = slope + x * curve
    return (
        value - eta_sigma,
        -slope * per_sigma,
        -1.0 - x * slope,
        curve * per_sigma * per_sigma,
        mixed * per_sigma,
        x * mixed,
    )


@jit_inline
def of_interval(x: float, per_sigma: float, log_probability: Derivatives) -> Derivatives:
    """Return the outputs of an interval kernel, by the chain rule from the standardised interval.

    That interval has width w, and `x` is its midpoint or upper end. `log_probability` holds its log probability and the
    derivatives in x and log w, in the order of kernel outputs. Derivatives in the two ends would instead be huge and of
    opposite sign for the narrow interval of a large count. `per_sigma` is 1 / sigma.
    """
    value, d_x, d_width, d_x_x, d_x_width, d_width_width = log_probability
    mixed = d_x + x * d_x_x + d_x_width
    return (
        value,
        -d_x * per_sigma,
        -x * d_x - d_width,
        d_x_x * per_sigma * per_sigma,
        mixed * per_sigma,
        x * (mixed + d_x_width) + d_width_width,
    )
