"""Gives attention ``is_causal=True`` in place of a mask that says the same."""

# Note [Causal masks]
# ~~~~~~~~~~~~~~~~~~~
# Traced code cannot look at values, so a model builds its mask as a tensor, and attention then
# takes a kernel that reads the mask and skips nothing. But a mask comes from little:
#
#     mask = arange(n)[None] <= arange(n)[:, None]             # constants
#     mask = mask & attention_mask[:, None, None].bool()       # and maybe sizes and integer inputs
#
# recipes.py repeats those few ops in the outermost graph, also for attention inside a region, and
# runs them on real values, unless writes.py finds that something may write to one of those values.
# blocks.py keeps that from building the square. rewrite.py changes the calls whose mask turns out
# to be causal.
#
# If sizes or inputs took part, a guard runs the same ops before each call, so a padded batch gets a
# graph of its own. Guards can be dropped, so the graph asserts the fact as well. That guard waits
# for the device, which only a training step is long enough to afford.
#
# A user's own CUDA graph runs no guard when it is replayed, and cannot wait while it is captured.
# So calls on a side stream, where such a graph is warmed up and captured, keep the mask.
