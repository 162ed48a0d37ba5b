"""Data as users hold it: arrays, the labels of tables, and the time axis of results."""
