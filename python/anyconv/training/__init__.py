"""Losses and optimizers joined to a model's graph, and the loops that feed it data."""
