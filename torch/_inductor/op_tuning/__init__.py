"""Custom-op autotuning. ``kernel/custom_op.py`` is its public face.

Note [Tuning a custom op]
~~~~~~~~~~~~~~~~~~~~~~~~~
Take ``relu(mylib.matmul(a * 2, b))``, with split-K candidates registered for the op.
When Inductor reaches the call, ``registry`` hands it to ``lowering``, and a
``tuner.Tuner`` chooses for it.

1. ``tracing`` turns each candidate into an ATen graph. That one graph is what is
   checked, timed and inlined, so a candidate cannot pass by doing what no trace shows.
2. The graphs, the op and the arguments' layouts make a ``results.TuningKey``. If the
   ``store`` has a winner for it, steps 3 and 4 are left out.
3. ``cases`` makes up inputs, and ``examination`` compares each graph with the op on
   them. A failure is a ``Rejected``, which ends in the record of decisions.
4. ``probes`` compiles each graph together with ``a * 2`` and ``relu``, so that fusion
   counts, and ``timing`` races them. A ``contest.Contest`` holds who is still in, and
   keeps the ranks of a collective in step.
5. ``inlining`` lowers the winner in the call's place, with the strides that the op
   declares. With ``split_points``, ``size_dispatch`` lowers one for each range.

``patterns`` and ``training`` present other code to the same tuner, as if it were an op.
A cached graph is checked by ``behaviour``; see Note [Premises of a cached graph].
"""
