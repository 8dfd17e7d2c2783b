"""Exact queries: likelihoods, posteriors, samples and most probable explanations."""
