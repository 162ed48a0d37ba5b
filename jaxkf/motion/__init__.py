"""Skills learned from demonstrations: their paths, via points and tracking.

In shapes, T counts the rows of one recording, G the phases at which all demonstrations are read, S
the steps of a path and P the frames. Phase is time as a share of the duration.
"""
