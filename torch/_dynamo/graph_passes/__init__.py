"""Rewrites of Dynamo's graph. ``passes`` lists them in order."""
