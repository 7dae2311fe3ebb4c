"""An op that the C++ wrapper calls through Python may return a list of one tensor."""

import torch


def test_a_list_of_one_tensor():
    @torch.library.custom_op("python_op_lists::sines", mutates_args=())
    def sines(parts: list[torch.Tensor], kind: str) -> list[torch.Tensor]:
        return [x.sin() for x in parts]

    sines.register_fake(lambda parts, kind: [torch.empty_like(x) for x in parts])
    compiled = torch.compile(
        lambda x: sines([x], "exact")[0], options={"cpp_wrapper": True}
    )
    torch.testing.assert_close(compiled(x := torch.randn(8)), x.sin())
