"""The ways to run the filter's step over time. `choose.py` picks one for each call."""
