import torch


class CosineForSine(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        return (torch.cos if func is torch.sin else func)(*args, **(kwargs or {}))


def test_a_mode_sees_the_ops_inside_a_region():
    block, mode = (
        torch.compiler.nested_compile_region(lambda x: torch.sin(x)),
        CosineForSine(),
    )

    def fn(x):
        with mode:
            return block(block(x))

    x = torch.randn(8)
    got = torch.compile(fn, backend="aot_eager", fullgraph=True)(x)
    torch.testing.assert_close(got, x.cos().cos())
