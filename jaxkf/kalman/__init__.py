"""Inference in linear Gaussian state-space models."""
