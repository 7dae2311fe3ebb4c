"""Runs Python on a patched copy of the installed torch. Nothing here imports torch."""
