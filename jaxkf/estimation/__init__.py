"""Maximum-likelihood fitting. Start at `fit.py`; `spec.py` says what a model must provide."""
