"""Tunes custom ops and patterns together with their backward.

Note [Tuning with gradients]
~~~~~~~~~~~~~~~~~~~~~~~~~~~~
Once autograd has run, a forward op and its backward are apart, and backward fixes what forward must
keep. So ``passes.tune_with_gradients`` runs on Dynamo's graph, before autograd.

1. Built-in kernels are matched in that graph's skeleton. ``finders`` finds what users have
   registered, which for a pattern takes a trace to ATen ops.
2. ``joint`` presents a site to the tuner as one op, from inputs and the results' gradients to the
   results and the inputs' gradients. So the usual check covers gradients, and the usual timing both
   directions.
3. The driver puts a call of the winner in the site's place, which autograd then goes through.

Where the code that was there wins, its forward is still tuned later, as in inference.
"""
