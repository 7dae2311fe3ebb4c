"""Emits a region's call without tracing it, when an earlier trace shows what tracing would give.

Note [Reusing a trace]
~~~~~~~~~~~~~~~~~~~~~~
Guards do not say all that a trace depended on, so reuse does not rest on them.

1. ``observer`` watches each instruction of a traced call, and notes which objects it used and
   what it read of them. It works from the lists in ``operations``. Anything that is not on them
   makes the trace unfit for reuse.
2. ``outcome`` notes what the call returned and stored, in terms of the body's results.
3. ``matching`` pairs the objects of a later call one to one with those that were used, and compares
   what was read. A number such as ``layer_idx`` may differ if it only picked an item from a shared
   container, or was only tested, with the same answer. A float may also have gone into one of the
   body's ``literals``. The call then gets a copy of the body, until ``lifting`` merges the copies.
4. ``guards`` moves the trace's guards onto the later call's objects, and ``emission`` adds the
   call to the graph.

``traces`` runs these steps, and keeps the cause of each trace for the record of decisions.
"""
