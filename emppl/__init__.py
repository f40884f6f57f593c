"""Expectation-maximization, derived automatically from NumPyro models."""
