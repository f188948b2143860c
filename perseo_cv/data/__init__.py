"""The validated input matrix, with its ids and kind. `pipeline.as_dataset` is the entry point."""

# Defined here so that the command line can list the choices without importing a numerical library.
KIND_NAMES = ("count", "binomial", "unit", "positive", "real")
