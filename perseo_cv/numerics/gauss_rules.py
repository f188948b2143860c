"""Gaussian quadrature for a discrete measure: a few nodes that reproduce its weighted sums of smooth functions.

The Stieltjes procedure gives the three-term recurrence of the measure's orthogonal polynomials. The nodes are the
eigenvalues of its Jacobi matrix, and the weights are positive (Golub and Welsch 1969, Math Comp 23:221).
"""

import math

from perseo_cv.numerics.arrays import Floats
from perseo_cv.numerics.compile import jit_inline, jit_reduction, jit_subroutine

MAX_GAUSS_NODES = 64
# The scratch array holds two polynomials, evaluated at every point, and the Jacobi matrix's off-diagonal.
SCRATCH_ROWS = 3
_MACHINE_EPSILON = 2.0**-52
# The rounding error of a sum with negative weights, as a fraction of the sum of its absolute terms.
_RELATIVE_ROUNDING_ERROR = 1e-14
# Below this fraction of its absolute terms, such a sum has lost too many digits to cancellation.
_MIN_RELATIVE_NORM = 1e-7


@jit_subroutine
def compute_gauss_rule(
    x: Floats, w: Floats, singularity_distance: float, tolerance: float, scratch: Floats, nodes: Floats, weights: Floats
) -> int:
    """Write the smallest rule that meets `tolerance` to `nodes` and `weights`, and return its size.

    The measure has points `x` and weights `w`. The size is at most MAX_GAUSS_NODES. The error is estimated for a
    function of unit magnitude whose nearest singularity is at mean(x) + i `singularity_distance`. It is the total
    weight divided by the squared modulus of the next orthonormal polynomial at that singularity.

    Some of `w` may be negative. If that makes the squared norm of a required polynomial negative or negligible, no rule
    exists and the result is 0.
    """
    n_points, previous, current, off_diagonal = len(x), scratch[0], scratch[1], scratch[2]
    total_weight, mean = _initialise_recurrence(x, w, previous[:n_points], current[:n_points])
    coupling, centre = 0.0, mean
    singularity = complex(mean, singularity_distance)
    previous_value, current_value = 0j, 1 + 0j  # The last two polynomials at the singularity.
    for size in range(1, MAX_GAUSS_NODES + 1):
        nodes[size - 1] = centre
        squared_norm, moment, absolute_norm = _advance_recurrence(
            x, w, centre, coupling, previous[:n_points], current[:n_points]
        )
        previous_value, current_value = (
            current_value,
            (singularity - centre) * current_value - coupling * previous_value,
        )
        if (
            abs(squared_norm) + _RELATIVE_ROUNDING_ERROR * absolute_norm
            < tolerance * (current_value.real**2 + current_value.imag**2)
            or size == MAX_GAUSS_NODES
        ):
            off_diagonal[size - 1] = 0.0
            _diagonalise_tridiagonal(nodes[:size], off_diagonal, weights)
            for k in range(size):
                weights[k] = total_weight * weights[k] * weights[k]
            return size
        if not squared_norm > _MIN_RELATIVE_NORM * absolute_norm:
            break
        coupling = off_diagonal[size - 1] = math.sqrt(squared_norm / total_weight)
        centre, current_value = moment / squared_norm, current_value / coupling
    return 0


@jit_reduction
def _initialise_recurrence(x: Floats, w: Floats, previous: Floats, current: Floats) -> tuple[float, float]:
    """Set the polynomials of degrees -1 and 0, and return the total weight and the weighted mean of `x`."""
    total_weight = moment = 0.0
    for i in range(len(x)):
        previous[i], current[i] = 0.0, 1.0
        total_weight += w[i]
        moment += w[i] * x[i]
    return total_weight, moment / total_weight


@jit_reduction
def _advance_recurrence(
    x: Floats, w: Floats, centre: float, coupling: float, previous: Floats, current: Floats
) -> tuple[float, float, float]:
    """Compute the next polynomial, not normalised. Return the sums of its square with the weights w, w x and |w|."""
    squared_norm = moment = absolute_norm = 0.0
    factor = 1.0 / coupling if coupling else 1.0
    for i in range(len(x)):
        normalised = current[i] * factor
        value = (x[i] - centre) * normalised - coupling * previous[i]
        previous[i], current[i] = normalised, value
        squared_norm += w[i] * value * value
        moment += w[i] * value * value * x[i]
        absolute_norm += abs(w[i]) * value * value
    return squared_norm, moment, absolute_norm


@jit_inline
def _diagonalise_tridiagonal(diagonal: Floats, off_diagonal: Floats, first_components: Floats) -> None:
    """Overwrite `diagonal` with the eigenvalues of a symmetric tridiagonal matrix, by the implicit QR algorithm.

    `first_components` receives the first component of each eigenvector.
    """
    end = len(diagonal) - 1
    for k in range(end + 1):
        first_components[k] = 1.0 if k == 0 else 0.0
    for _ in range(30 * len(diagonal)):
        while end > 0 and _is_deflatable(diagonal, off_diagonal, end):
            end -= 1
        if end == 0:
            return
        begin = end - 1
        while begin > 0 and not _is_deflatable(diagonal, off_diagonal, begin):
            begin -= 1
        _apply_qr_step(diagonal, off_diagonal, first_components, begin, end)


@jit_inline
def _is_deflatable(diagonal: Floats, off_diagonal: Floats, k: int) -> bool:
    """Return whether the off-diagonal entry between rows `k - 1` and `k` is negligible."""
    return abs(off_diagonal[k - 1]) <= _MACHINE_EPSILON * (1.0 + abs(diagonal[k - 1]) + abs(diagonal[k]))


@jit_inline
def _apply_qr_step(diagonal: Floats, off_diagonal: Floats, first_components: Floats, begin: int, end: int) -> None:
    """Apply one QR step with Wilkinson's shift to rows `begin` to `end`, by bulge chasing with Givens rotations."""
    half_difference, last_coupling = (diagonal[end - 1] - diagonal[end]) / 2, off_diagonal[end - 1]
    radius = math.sqrt(half_difference * half_difference + last_coupling * last_coupling)
    shift = diagonal[end] - last_coupling * last_coupling / (half_difference + math.copysign(radius, half_difference))
    leading, bulge = diagonal[begin] - shift, off_diagonal[begin]
    for k in range(begin, end):
        norm = math.sqrt(leading * leading + bulge * bulge)
        cos, sin = (leading / norm, bulge / norm) if norm > 0.0 else (1.0, 0.0)
        if k > begin:
            off_diagonal[k - 1] = norm
        difference, coupling = diagonal[k + 1] - diagonal[k], off_diagonal[k]
        correction = sin * (sin * difference + 2 * cos * coupling)
        diagonal[k], diagonal[k + 1] = diagonal[k] + correction, diagonal[k + 1] - correction
        leading = off_diagonal[k] = cos * sin * difference + (cos * cos - sin * sin) * coupling
        first_components[k], first_components[k + 1] = (
            cos * first_components[k] + sin * first_components[k + 1],
            cos * first_components[k + 1] - sin * first_components[k],
        )
        if k + 1 < end:
            bulge, off_diagonal[k + 1] = sin * off_diagonal[k + 1], cos * off_diagonal[k + 1]
