"""The interface for defining a distribution family, and the built-in families.

In kernels, `eta_mu` is the linear predictor of mu, and `inv_x` is 1 / x. `d_a` is a first derivative with respect to a
(or to its linear predictor), and `d_a_b` a second derivative. `slope` and `curvature` are the first and second
derivatives of a function of one variable. "Kernel outputs" are the log density and its derivatives, in the order that
`kernel.py` defines.
"""

# Defined here so that the command line can list the choices without importing a numerical library.
PARAMETER_NAMES = ("mu", "sigma", "nu", "tau")
