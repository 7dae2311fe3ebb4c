"""Passes over the regions of an Inductor graph."""
