"""Finds code that candidates may replace, has it tuned, and puts the winners in.

Note [Pattern autotuning]
~~~~~~~~~~~~~~~~~~~~~~~~~
``passes.tune_patterns`` runs on each functional ATen graph, before the post-grad passes.

1. ``spelling`` says which op a node stands for, and ``skeleton`` drops the nodes that only reshape or
   cast, which differ from one size and dtype to the next.
2. Inductor's pattern matcher runs on what is left, with the ``expressions`` of a pattern. ``traced``
   makes those from a user's function. A built-in's ``declaration`` puts them together from ``idioms``.
3. A match becomes a ``site.Site``: the real nodes between some arguments and results.
4. ``site_calls`` presents the site to the tuner as the call of an op. The matched code stands for
   "the op itself".
5. ``driver`` splices each winner into its site. Where the matched code wins, nothing changes.

An engine's pass over custom ops, and ``training`` on Dynamo's graph, bring their sites to the same
driver. Otherwise a custom op's winner goes in while the op is lowered, in ``ops``. Only there can it
write in place, pick among sizes at run time, or stay out of a CUDA graph.
"""
