"""Questions about FX graphs, and edits to them, for Dynamo's graphs and ATen graphs alike.

This package imports only stock PyTorch. ``import torch`` loads parts of it, which must not load sympy.
"""
