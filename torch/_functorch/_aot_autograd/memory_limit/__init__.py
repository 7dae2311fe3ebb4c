"""Keeps a training step within ``torch._functorch.config.memory_limit``."""

# Note [A memory limit]
# ~~~~~~~~~~~~~~~~~~~~~
# PyTorch's partitioner trades time for memory by a *budget*, from 1 (save whatever is faster to
# save) to 0 (save only the inputs). A *plan* gives a budget to each region call, and one to the
# graph around them:
#
#     calls   0    0    0    0.4  0.4  0.4  0.4  0.4        graph  1
#
# Early calls go first, since what they save is held the longest. Two models of memory are used:
#
# - estimate.py reads ATen graphs and guesses what Inductor will fuse. It is cheap, so plans.py asks
#   it about many plans, and picks the one that recomputes least among those that seem to fit.
#   regions/repartition.py makes the graphs for each budget.
# - _inductor/memory_trace/ runs the generated code without its kernels. That shows every allocation
#   as it will happen, but only once the plan is compiled.
#
# search.py wraps AOTAutograd's second stage. It partitions and compiles a copy of the joint graph,
# and keeps the result if the dry run fits. Otherwise it corrects the estimate by the difference
# and plans again, down to the plan that needs least. Only a kept result reaches the AOTAutograd
# cache, along with its record.
#
# A plan then answers for any dynamic sizes by further dry runs (needs.py), which Dynamo's guard asks
# for (_dynamo/memory_limit.py). As graphs run, steps.py keeps their sum within the limit.
