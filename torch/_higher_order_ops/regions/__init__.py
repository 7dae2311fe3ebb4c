"""What every stage of the compiler knows about a ``nested_compile_region``."""

# Note [Life of a region]
# ~~~~~~~~~~~~~~~~~~~~~~~
# A region is a function that is compiled once, however often the graph calls it:
#
#     @nested_compile_region(backend_options=options)
#     def block(x, w): ...
#
#     y = invoke_subgraph(body, "subgraph_0", x, w0)    # a *call*; x and w0 are its *operands*
#     z = invoke_subgraph(body, "subgraph_0", y, w1)    # another call of the same *body*
#
# Each body carries one frozen RegionInfo (info.py). A stage that learns something replaces it, and
# one that traces a body into a new module passes it on. The stages, and what holds after each:
#
# 1. Tracing, in _dynamo/regions/call.py. Each call is traced, emitted from an earlier trace
#    (reuse/), or inlined. The cause for inlining is a Refusal (refusals.py); Dynamo then restarts
#    the frame. discovery.py sends repeated blocks here as if they had been decorated.
#
# 2. Boundaries, in _dynamo/regions/boundary.py, once the frame's graph is complete. Afterwards a
#    body's results share no memory with each other or with its inputs, the inputs that it writes
#    to are known, and under autograd there are none: the caller makes the views and the writes.
#    Equal bodies are merged, and a checkpoint around a call is repeated inside its body.
#
# 3. Autograd, in autograd.py and subclasses.py. AOTAutograd traces each body to ATen under the
#    region's settings, and once more with its backward, to a joint graph.
#
# 4. Partitioning, in _functorch/_aot_autograd/regions/. Each joint graph is split once, by the
#    region's partitioner and budget. Afterwards each forward call returns what its backward call
#    reads. The caller's partitioner runs a forward call again only under a checkpoint.
#
# 5. Preparation, in _inductor/controls.py, after the post-grad passes. Work that calls
#    share, and ops that must stay out of CUDA graphs, move to the caller.
#
# 6. Lowering and code generation, in _inductor/regions/lowering.py. A body becomes a function in
#    the generated module, under its own settings. phases.py says which phase reads each of them.
#
# Stages 2, 4 and 5 are each a flat list of passes. With torch._dynamo.config.verify_compile_regions
# on, verify.py checks after each that the graph is as described here.
#
# This package imports no stage, and the stages do not import each other.
