"""Readers for input files, and the store of saved results."""
