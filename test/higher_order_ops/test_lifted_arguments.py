import pickle

import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn.attention.flex_attention import create_block_mask, flex_attention


def test_a_graph_with_flex_attention_that_reads_a_tensor_is_unpickled():
    def attend(x, ids):
        mask = create_block_mask(lambda b, h, q, k: ids[q] == ids[k], 1, 1, 8, 8, "cpu")
        return flex_attention(x, x, x, block_mask=mask)

    inputs = torch.randn(1, 1, 8, 16), torch.arange(8) // 3
    loaded = pickle.loads(pickle.dumps(make_fx(attend)(*inputs)))
    torch.testing.assert_close(loaded(*inputs), attend(*inputs))
