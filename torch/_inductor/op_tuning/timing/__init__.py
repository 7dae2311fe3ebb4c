"""Compiles candidates together with their neighbours, and times them."""
