"""Emits a region's call without tracing it, when earlier traces show what tracing would give."""
