"""Lets attention skip what its mask hides: by ``is_causal=True``, or block by block."""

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
#
# In training, a mask that hides all later positions and more (padding, other documents, a window)
# goes to flex attention: flex.py makes its tables of blocks once, in the outermost graph, and
# formulas.py restates the mask over vectors, for the blocks that are partly hidden. Both are
# computed in each step, so that graph is right for any values. The tuner has no say, since it
# would check flex attention by its stand-in, which builds all scores.
