"""Readers that turn input files into matrices and sample tables."""
