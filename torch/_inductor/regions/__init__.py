"""Prepares regions for lowering, and lowers them. See Note [Life of a region]."""
