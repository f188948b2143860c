"""Families evaluated at fixed parameters, and the wrappers that map them to the original scale of the data."""
