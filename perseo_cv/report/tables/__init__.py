"""The report's tables that need further fits."""
