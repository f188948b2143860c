"""The likelihood and predictions of undetected (left-censored) values."""
