"""Saving a result as a directory of Parquet tables with a JSON manifest. docs/large-runs.md describes the format.

Every later version must be able to load what one version saves. So each field is written and read under an explicit
key, independently of class and attribute names, and nothing that a run derived is recomputed on loading. To change the
format, increment FORMAT_VERSION, upgrade the older formats in `migrations`, and add a test fixture for the new one.
"""
