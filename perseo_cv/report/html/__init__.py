"""The HTML page. Nothing here fits a model."""
