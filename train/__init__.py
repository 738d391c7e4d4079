"""Datasets, degradations, losses, fitting and scoring."""
