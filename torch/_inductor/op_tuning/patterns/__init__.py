"""Pattern autotuning: code that a pattern matches is tuned as if it were a custom op.

Note [Pattern autotuning]
``rewrite.tune_patterns`` runs on each functional ATen graph, before the post-grad passes.

1. ``skeleton`` drops the nodes that only reshape or cast, which differ from one size and dtype to
   the next. Inductor's pattern matcher runs on what is left, with the ``expressions`` of a pattern.
   ``traced`` makes those from a user's function.
2. ``sites`` takes a match back to the real graph, and refuses it if its nodes cannot go.
3. ``tuning`` presents the site to the tuner as the call of an op. The matched code stands for
   "the op itself".
4. ``rewrite`` puts each winner's traced graph in its site's place. Where the matched code wins,
   the graph is not touched.

Inductor always imports ``registry`` and ``padding``. The rest is imported on first use.
"""
