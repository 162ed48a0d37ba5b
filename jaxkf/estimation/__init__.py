"""Maximum-likelihood estimation of state-space models."""
