"""Gaussian mixtures: EM, the covariance structures, frames of reference, and regression.

Equation numbers are those of Calinon (2016), "A tutorial on task-parameterized movement learning
and retrieval". In shapes, N counts the samples, c those of one chunk, K the components, P the
frames, D the dimensions, d the factors and q the features.
"""
