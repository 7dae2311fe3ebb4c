"""The inputs that the tuner makes up, without a compile."""

import torch
from torch._inductor.op_tuning.call import Call
from torch._inductor.op_tuning.check.inputs import make_inputs
from torch._inductor.op_tuning.check.integer_ranges import integer_ranges
from torch.fx._analysis.made_up_inputs import private_random_state
from torch.fx.experimental.proxy_tensor import make_fx


def lookup_call():
    table, index = torch.zeros(6, 11).t(), torch.zeros(200, dtype=torch.int64)
    op = torch.ops.aten.index_select.default
    call = Call(op, {"self": table, "dim": 0, "index": index}, op(table, 0, index))
    return call, make_fx(lambda table, index: table[index], tracing_mode="fake")(
        table, index
    )


def test_an_index_covers_the_dimension_that_it_indexes_and_floats_keep_their_layout():
    call, body = lookup_call()
    ranges, unknown = integer_ranges(call, body, [], int)
    assert (ranges, unknown) == ({1: range(11)}, [])
    with private_random_state(call.device):
        table, index = make_inputs(call, int, {}, ranges)
    assert table.stride() == (1, 11) and table.std() > 0.5
    assert index.unique().tolist() == list(range(11))


def test_making_inputs_leaves_the_users_random_state_alone():
    (call, _), before = lookup_call(), torch.get_rng_state()
    with private_random_state(call.device):
        make_inputs(call, int, {}, {1: range(11)})
    assert torch.equal(torch.get_rng_state(), before)
