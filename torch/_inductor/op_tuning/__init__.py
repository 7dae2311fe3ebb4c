"""The tuner: from a ``Problem`` to a ``Choice``. ``kernel/custom_op.py`` is its public face.

Note [Tuning a custom op]
~~~~~~~~~~~~~~~~~~~~~~~~~
Take ``relu(mylib.matmul(a * 2, b))``, with split-K candidates registered for the op. When Inductor
reaches the call, ``fusion/ops/`` makes a ``problem.Problem`` of it, and asks ``tuner.tune``.

1. ``tracing`` turns each candidate into an ATen graph. That one graph is what is checked, timed and
   inlined, so a candidate cannot pass by doing what no trace shows.
2. The graphs, the op and the arguments' layouts make a key. If the ``store`` has a winner for it,
   ``choosing`` leaves out ``measuring``, which is steps 3 and 4.
3. ``check`` makes up inputs, and compares each graph with the op on them. A failure is a
   ``Rejected``, which ends in the record of decisions.
4. ``timing`` compiles each graph together with ``a * 2`` and ``relu``, so that fusion counts, and
   races them. A ``Benchmark`` holds who is still in, and keeps the ranks of a collective in step.

The caller then puts the winner in the call's place. Matched code, with or without its backward, is a
problem too; see Note [Pattern autotuning]. A cached graph is checked by ``store/behaviour.py``; see
Note [Premises of a cached graph].
"""
