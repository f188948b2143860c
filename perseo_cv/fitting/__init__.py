"""Candidates, their priors, and the solver. Inputs and outputs are NumPy arrays."""

# Defined here so that the command line can list the choices without importing a numerical library.
PRIOR_CHOICES = ("learned", "fixed")
