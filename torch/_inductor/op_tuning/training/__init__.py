"""Tunes custom ops and patterns together with their backward.

Note [Tuning with gradients]
Once autograd has run, a forward op and its backward are apart, and backward fixes what forward must
keep. So ``rewrite.tune_with_gradients`` runs on Dynamo's graph, before autograd.

1. ``finders`` finds the ``sites``: calls of tuned ops and matches of patterns that need gradients.
2. ``joint`` presents a site to the tuner as one op, from inputs and the results' gradients to the
   results and the inputs' gradients. So the usual check covers gradients, and the usual timing both
   directions.
3. ``rewrite`` puts a call of the winner in the site's place, which autograd then goes through.

Where the code that was there wins, its forward is still tuned later, as in inference.
"""
