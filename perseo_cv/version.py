"""The package's version, which saved results and checkpoints record."""

__version__ = "0.2.0"
