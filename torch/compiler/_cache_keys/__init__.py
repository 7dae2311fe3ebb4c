"""Users' code in cache keys: hashing it, and asking it again on a hit.

Note [Users' code in cache keys]
~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~
A ``fingerprint`` covers a function's code and the values that it names, but a function may read more:
a file, the environment, another module's state. So code that shapes a graph is treated in one of two
ways, and a fingerprint alone stands only for code that cannot change a result.

- If the cache can ask it again on a hit, its answers are stored as ``premises``. That is so for
  partition rules and candidates in PyTorch's graph caches.
- Otherwise it must be ``self_contained``, and then its fingerprint is in the key. If it is not, nothing
  is cached. That is so for a region's options, and for all that goes into an engine's own cache.
"""
