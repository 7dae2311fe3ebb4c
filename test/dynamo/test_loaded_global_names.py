import torch
from torch._dynamo.bytecode_transformation import unique_id


def test_a_compile_avoids_the_global_names_that_loaded_code_brought(monkeypatch):
    first = int(unique_id("probe").rpartition("_")[2])
    # As caching_precompile installs them, numbered by another process.
    loaded = {f"__builtins_dict___{n}": "loaded" for n in range(first, first + 50)}
    for name, value in loaded.items():
        monkeypatch.setitem(globals(), name, value)
    compiled = torch.compile(lambda x: x + len(x), backend="eager", fullgraph=True)
    torch.testing.assert_close(compiled(torch.zeros(3)), torch.full((3,), 3.0))
    assert loaded.items() <= globals().items()
