import copy

import torch


class Counting(torch.nn.Module):
    def __init__(self, inner=None):
        super().__init__()
        self.inner = inner or torch.nn.Identity()
        self.register_buffer("count", torch.tensor(3))
        self.register_buffer("scale", torch.ones(1))

    def forward(self, x):
        result = self.inner(x) * (self.scale + 1) + self.count
        self.count.add_(1)
        self.scale[0] *= 2
        return result


def test_a_packages_buffers_of_one_element_change_at_every_call(tmp_path):
    model, x = Counting(Counting()), torch.ones(2)
    path = torch._inductor.aoti_compile_and_package(
        torch.export.export(copy.deepcopy(model), (x,)),
        package_path=str(tmp_path / "model.pt2"),
    )
    loaded = torch._inductor.aoti_load_package(path)
    for _ in range(4):
        torch.testing.assert_close(loaded(x), model(x))
