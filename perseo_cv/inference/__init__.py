"""Differential testing under each feature's selected family: moderated likelihood ratio tests and hurdle tests."""
