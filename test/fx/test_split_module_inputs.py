import torch
from torch.fx.passes.split_module import split_module


def test_a_piece_lists_its_inputs_before_its_subgraphs():
    layer, kinds = torch.compiler.nested_compile_region(lambda x, w: (x @ w).sin()), []

    def backend(gm, inputs):
        split = split_module(gm, None, lambda node: 0, keep_original_order=True)
        kinds.extend(node.op for node in split.submod_0.graph.nodes)
        return split

    def fn(x, a, b):
        return layer(layer(x + 1, a), b)

    args = [torch.randn(8, 8) for _ in range(3)]
    torch.testing.assert_close(torch.compile(fn, backend=backend)(*args), fn(*args))
    assert kinds[:3] == ["placeholder"] * 3 and "get_attr" in kinds
