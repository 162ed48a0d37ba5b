"""Skills learned from demonstrations: their paths, via points and tracking."""
