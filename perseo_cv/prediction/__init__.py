"""Per-sample outputs of a finished run: predictions, residuals, outliers, and normalised and simulated matrices."""

# Defined here so that the command line can list the choices without importing a numerical library.
SCALES = ("stabilised", "original")
