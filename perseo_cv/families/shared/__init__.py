"""Densities, derivatives and numerical methods that several built-in families use."""
