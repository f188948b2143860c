"""Cross-validate the candidates of each feature, and choose a winner from their scores."""

# Defined here so that the command line can list the choices without importing a numerical library.
CRITERIA = ("log_score", "crps", "aic", "bic", "gaic", "auto")
