"""Screening by active learning: a model trained on a subset of features predicts which candidates the others need."""
