import torch


class Scaled(torch.nn.Module):
    def forward(self, x):
        count = torch.tensor([2])
        count[:].copy_(x[:1])
        return x * count.item()


def test_item_sees_a_write_through_a_view_of_a_constant():
    exported = torch.export.export(Scaled(), (torch.tensor([3, 4]),), strict=False)
    x = torch.tensor([5, 6])
    torch.testing.assert_close(exported.module()(x), x * 5)
