import torch


def test_a_second_write_is_not_fused_with_a_read_of_other_elements():
    def fn(x, index, values):
        x[index] = values
        x.copy_(x.flip(0))

    got, want = torch.arange(64.0), torch.arange(64.0)
    torch.compile(fn, fullgraph=True)(got, torch.tensor([3]), torch.tensor([0.5]))
    fn(want, torch.tensor([3]), torch.tensor([0.5]))
    torch.testing.assert_close(got, want)
