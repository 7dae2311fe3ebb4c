"""Splits regions into forward and backward. See Note [Life of a region]."""
