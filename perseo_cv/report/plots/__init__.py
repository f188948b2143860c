"""Matplotlib plots of a result and of its tables. The public API is `perseo_cv.plots`."""
