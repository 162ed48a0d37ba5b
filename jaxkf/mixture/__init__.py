"""Gaussian mixtures: one EM loop, frames of reference, and regression."""
