"""Traces regions, and prepares them for the later stages. See Note [Life of a region]."""
