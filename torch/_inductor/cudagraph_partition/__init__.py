"""Decides where CUDA graphs split, and replays the pieces.

Note [Splitting CUDA graphs]
~~~~~~~~~~~~~~~~~~~~~~~~~~~~
An op that reads state on the host, such as a serving engine's attention, gives stale
results if it is captured. Take 28 layers, each a region ``post(attention(pre(x)))``,
and a rule that keeps ``attention`` out.

1. ``rules`` holds the users' rules, and asks them with a call's fake arguments. An
   answer is not in the cache keys; see Note [Premises of a cached graph].
2. After the post-grad passes, ``hoisting`` cuts each body at the ops that may split.
   The caller then runs ``pre``, ``attention`` and ``post`` for each layer, and ``pre``
   and ``post`` are still compiled once.
3. The scheduler partitions that one flat graph, and asks ``splits`` about each node.
   One layer's ``post`` and the next one's ``pre`` share a partition, which makes 29.
4. CUDA graph trees, or the user's wrapper, run the partitions. For inference there is a
   shorter path; see Note [Direct replay].
"""
