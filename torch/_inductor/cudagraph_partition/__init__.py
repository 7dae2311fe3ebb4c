"""Where CUDA graphs split: the user's ``rules``, the ``splits`` they cause, and ``hoisting``."""
