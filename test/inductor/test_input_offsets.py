import torch


def test_as_strided_counts_an_inputs_offset_once():
    def fn(x):
        return x.as_strided((2, 2), (4, 1), 17) * 2

    slot = torch.arange(64.0).view(4, 4, 4)[1]
    torch.testing.assert_close(torch.compile(fn, fullgraph=True)(slot), fn(slot))
