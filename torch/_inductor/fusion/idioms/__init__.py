"""Expressions for the ways in which models spell a norm, an activation or attention.

A skeleton has no reshapes, so these treat a tensor as its elements in row-major order. Each check
makes sure that the real op's shapes agree with that reading.
"""
