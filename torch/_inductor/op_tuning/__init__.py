"""Custom-op autotuning. ``tuner.Tuner`` tells the story; ``kernel/custom_op.py`` is the API."""
