"""The plots and the HTML report of a result."""
