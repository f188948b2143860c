"""Fast CRPS of transformed location-scale families."""
