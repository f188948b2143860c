"""Estimates that each training set shares across features: size factors, detection model, hidden factors, priors."""
