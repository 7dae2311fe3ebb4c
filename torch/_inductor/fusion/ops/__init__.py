"""Lowers the calls of tuned ops. See Note [Tuning a custom op]."""
