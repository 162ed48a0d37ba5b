"""Reading the user's data: arrays, the labels of tables, and the time axis of results."""
