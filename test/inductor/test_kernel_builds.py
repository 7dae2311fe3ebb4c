"""Builds the built-in kernels for each kind of card, without one: each example, and the benchmark's shapes."""

import contextlib
import itertools
import threading
from typing import NamedTuple
from unittest import mock

import pytest
import triton
from triton._C.libtriton import ir, nvidia, passes
from triton.backends.compiler import GPUTarget
from triton.backends.nvidia.compiler import get_ptx_version_from_options
from triton.compiler import ASTSource, make_backend
from triton.runtime.jit import create_function_from_signature

import torch
import torch.nn.functional as F
from torch._dynamo.graph_passes.causal_masks import flex
from torch._inductor.fusion import registry
from torch._inductor.fusion.skeleton import Skeleton
from torch._inductor.kernel import fused
from torch._inductor.kernel.fused import chunked_loss, launching
from torch._inductor.op_tuning.timing.building import building_ahead, only_builds
from torch._subclasses import FakeTensorMode
from torch.fx._analysis.values import value_of
from torch.testing._internal.compile_controls import isolated  # noqa: F401
from torch.testing._internal.fused_kernels import find_sites
from torch.testing._internal.triton_on_cpu import triton_on_cpu
from torch.utils._pytree import tree_map_only


pytestmark = pytest.mark.filterwarnings("error::UserWarning", "error::FutureWarning")

fused.declare_all()

# Multiprocessors, and KiB of shared memory: A100, RTX 3090, RTX 4090, H100 and RTX 5090.
CARDS = {80: (108, 163), 86: (82, 99), 89: (128, 99), 90: (132, 227), 120: (170, 99)}


class Model(NamedTuple):
    hidden: int
    inner: int
    heads: int
    kv_heads: int
    head_size: int
    classes: int
    family: str = "llama"
    batch: int = 1
    length: int = 512


LLAMA = Model(2048, 8192, 32, 8, 64, 128256)
PYTHIA = Model(2048, 8192, 16, 16, 128, 50304, "gpt_neox")
# The rows of benchmarks/decode_models.py, and a batch with layer norms and biases.
MODELS = [
    Model(1024, 3072, 16, 8, 128, 151936, "qwen3"),
    Model(4096, 14336, 32, 8, 128, 128256),
    Model(1152, 6912, 4, 1, 256, 262144, "gemma3"),
    Model(3072, 8192, 32, 32, 96, 32064, "phi3"),
    *(LLAMA, LLAMA._replace(batch=4), LLAMA._replace(batch=16)),
    *(LLAMA._replace(length=4480), PYTHIA, PYTHIA._replace(batch=2)),
]


def matmuls(model, make):
    """Yields what the pattern captures in a layer, and in the head."""
    hidden, inner, family = model.hidden, model.inner, model.family
    q, kv = (count * model.head_size for count in (model.heads, model.kv_heads))
    norm = {"norm": "rms", "norm_weight": make(hidden), "eps": 1e-6}
    residual = {"residual": make(model.batch, hidden)}
    qkv, up, gate = [q, kv, kv], [inner] * 2, {"gated": True, "activation": "silu"}
    if family == "gemma3":
        norm["norm_offset"], gate["activation"], residual = 1.0, "gelu_tanh", {}
    elif family == "phi3":
        qkv, up, gate["gate_half"] = [sum(qkv)], [sum(up)], 0
    elif family == "gpt_neox":
        norm |= {"norm": "layer", "norm_bias": make(hidden)}
        qkv, up, gate = [sum(qkv)], [inner], {"activation": "gelu"}
    for depth, widths, rest in (
        (hidden, qkv, norm),
        (q, [hidden], residual),
        (hidden, up, norm | gate),
        (inner, [hidden], residual),
        (hidden, [model.classes], norm),
    ):
        found = {f"weight{i}": make(n, depth).t() for i, n in enumerate(widths)}
        if family == "gpt_neox" and widths != [model.classes]:
            found["bias0"] = make(*widths)
        yield {"x": make(model.batch, depth), **found, **rest, "dtype": torch.bfloat16}


def attentions(model, make):
    batch, size = model.batch, model.head_size
    rotary = size // 4 if model.family == "gpt_neox" else size
    shapes = {
        "query": (batch, model.heads, 1, size),
        "mask": (batch, 1, 1, model.length),
    }
    shapes |= dict.fromkeys(["key", "value"], (batch, model.kv_heads, 1, size))
    shapes |= dict.fromkeys(
        ["keys", "values"], (batch, model.kv_heads, model.length, size)
    )
    shapes |= dict.fromkeys(["cos", "sin"], (batch, 1, 1, rotary))
    if model.family in ("qwen3", "gemma3"):
        shapes |= dict.fromkeys(["query_weight", "key_weight"], (size,))
    found = {name: make(*shape) for name, shape in shapes.items()}
    found |= {"position": make(1, dtype=torch.int64), "scale": size**-0.5}
    yield found | {"rotary": rotary, "rotates_query": True, "rotates_key": True}


def quantized_matmuls(make):
    """Yields the 8B's gate and its projection back in each format, for one row and for several."""
    for rows, (depth, width, count) in itertools.product(
        (1, 16), [(4096, 14336, 2), (14336, 4096, 1)]
    ):
        shared = {"x": make(rows, depth), "depth": depth, "gated": count == 2}
        shared |= dict.fromkeys(["dtype", "precision"], torch.bfloat16)
        groups = make(width, depth // 64)
        packed = make(width // 8, depth // 128, 32, 4, dtype=torch.int32)
        for each, settings in (
            (
                {"weight": make(width, depth, dtype=torch.int8), "scale": make(width)},
                {"by_row": True},
            ),
            (
                {
                    "weight": make(width, depth, dtype=torch.float8_e4m3fn),
                    "scale": groups,
                    "zero": groups,
                },
                {"by_row": True, "group": 64, "groups_by_row": True},
            ),
            (
                {"weight": packed, "scale": make(depth // 128, width, 2)},
                {"group": 128, "midpoint": 8.0, "adds_zero": True},
            ),
        ):
            yield (
                shared
                | settings
                | {f"{name}{i}": x for name, x in each.items() for i in range(count)}
            )


def mixtures(make):
    """Yields a layer of Qwen3-30B-A3B, and one that is stored as gpt-oss-20b's is."""
    shared = {
        "activation": "silu",
        "gate_half": 0,
        "scoring": "softmax",
        "dtype": torch.bfloat16,
    }
    up, down = make(128, 1536, 2048).mT, make(128, 2048, 768).mT
    yield shared | {
        "x": make(2, 2048),
        "up": up,
        "down": down,
        "top": 8,
        "router": make(128, 2048).t(),
    }
    up, down = make(32, 2880, 5760), make(32, 2880, 2880)
    shared |= {
        "interleaved": True,
        "groups": 4,
        "kept_groups": 2,
        "group_top": 2,
        "preference": make(32),
    }
    yield shared | {
        "x": make(1, 2880),
        "up": up,
        "down": down,
        "top": 4,
        "router": make(32, 2880).t(),
    }


def maker(device):
    return lambda *shape, dtype=torch.bfloat16: torch.empty(
        shape, dtype=dtype, device=device
    )


@contextlib.contextmanager
def card(capability):
    """Yields a list that gets each launch, in place of running it."""
    processors, kib = CARDS[capability]
    properties = mock.Mock(
        multi_processor_count=processors, shared_memory_per_block_optin=kib << 10
    )
    launches = []

    def collect(kernel, grid):
        return lambda *args, **named: launches.append((kernel, args, named))

    with (
        mock.patch("torch.cuda.get_device_properties", return_value=properties),
        mock.patch(
            "torch.cuda.get_device_capability", return_value=divmod(capability, 10)
        ),
        mock.patch.object(
            launching, "has_dependent_launch", lambda _: capability >= 90
        ),
        mock.patch.object(triton.JITFunction, "__getitem__", collect),
    ):
        yield launches


def launch_all_that_is_offered(builtin, operands):
    """The tensors' pages are never touched, so they take no memory."""
    with FakeTensorMode():
        fakes = {
            name: torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device="cuda")
            for name, x in operands.items()
            if torch.is_tensor(x)
        }
        offered = builtin.configs(operands | fakes)
    assert offered and not any(config.supports for config in offered)
    for config in offered:
        with mock.patch.object(torch.Tensor, "is_cuda", True):
            config.decomposition(**operands, **config.params)


def captured_by(builtin, example):
    """Returns the operands that the pattern finds in the example."""
    args, graphs = example.arguments(device="cpu", dtype=torch.bfloat16), []

    def find(gm, _=None):
        (site,), _ = builtin.find(Skeleton(gm.graph))
        graphs.append({name: value_of(x) for name, x in site.arguments.items()})
        return gm

    if builtin.kernel.has_backward:
        args = [x.requires_grad_(x.is_floating_point()) for x in args]
        traced = torch._dynamo.dont_skip_tracing(example.function)
        torch.compile(lambda *x: traced(*x), backend=find, dynamic=False)(*args)
    else:
        graphs += find_sites(builtin.name, example.function, *args)
    return tree_map_only(
        torch.Tensor,
        lambda x: torch.empty_strided(x.shape, x.stride(), dtype=x.dtype).zero_(),
        graphs[0],
    )


@pytest.fixture(scope="module")
def cases():
    """Returns each kernel with the operands of each of its examples, and of the benchmark's models."""
    builtins = registry.builtins
    found = [
        (x, captured_by(x, example))
        for x in builtins.values()
        for example in x.kernel.examples
    ]
    for model in MODELS:
        found += [(builtins["skinny_linear"], x) for x in matmuls(model, maker("cpu"))]
        found += [
            (builtins["decode_attention"], x) for x in attentions(model, maker("cpu"))
        ]
    return found


def specialize(backend, kernel, args, named):
    bind = create_function_from_signature(kernel.signature, kernel.params, backend)
    options, *rest = kernel._pack_args(backend, named, *bind(*args, **named))
    return ASTSource(kernel, *rest), options


def shared_bytes(backend, source, options, directory):
    """Builds up to the pass that allocates shared memory, which is a fifth of a whole build."""
    context, capability = ir.context(), backend.target.arch
    ir.load_dialects(context)
    backend.load_dialects(context)
    file = directory / f"{source.hash()}-{options.debug}.ttir"  # the same for all cards
    if not file.exists():
        functions = (
            backend.get_codegen_implementation(options),
            backend.get_module_map(),
        )
        file.write_text(
            str(source.make_ir(backend.target, options, *functions, context))
        )
    module = ir.parse_mlir_module(str(file), context)
    module.context = context
    for stage in backend.make_ttir, backend.make_ttgir:
        module = stage(module, {}, options, capability)
    manager = ir.pass_manager(context)
    passes.ttgpuir.add_combine_tensor_select_and_if(manager)
    passes.convert.add_scf_to_cf(manager)
    version = get_ptx_version_from_options(options, capability)
    nvidia.passes.ttgpuir.add_allocate_shared_memory_nv(manager, capability, version)
    manager.run(module, "shared memory")
    return module.get_int_attr("ttg.shared")


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    return tmp_path_factory.mktemp("builds")


@pytest.mark.parametrize("capability", CARDS)
def test_every_offered_configuration_builds_and_fits(capability, directory, cases):
    backend, builds = make_backend(GPUTarget("cuda", capability, 32)), {}
    with card(capability) as launches:
        for case in cases:
            launch_all_that_is_offered(*case)
        # These are the oldest card that takes all formats, which has the least room, and the benchmark's.
        for name, more in (
            ("skinny_linear", quantized_matmuls),
            ("mixture_of_experts", mixtures),
        ):
            for operands in more(maker("cpu")) if capability in (89, 90) else ():
                launch_all_that_is_offered(registry.builtins[name], operands)
        for model in MODELS:
            logits, targets = maker("cpu")(2, model.classes), torch.zeros(2).long()
            chunked_loss.cross_entropy_rows(
                *(logits, targets, torch.empty(2), -100, 1.0, None),
                has_gradient=model is not MODELS[0],
                kept=logits.float() if model is MODELS[1] else None,
            )
    for source, options in (specialize(backend, *launch) for launch in launches):
        builds[source.hash(), options.hash()] = source, options
    largest = {}
    for source, options in builds.values():
        needed = shared_bytes(backend, source, options, directory)
        assert needed <= CARDS[capability][1] << 10, (source.constants, options)
        if needed >= largest.get(source.name, [0])[0]:
            largest[source.name] = needed, source, options
    # Each kernel's largest is built whole, which also shows that the shortcut is right.
    assert len(largest) >= 8
    for needed, source, options in largest.values():
        built = triton.compile(source, backend.target, vars(options))
        assert built.asm["cubin"] and built.metadata.shared == needed


def test_configurations_are_built_in_other_threads_and_once(monkeypatch):
    def run(*tiles):
        def launch():
            for block_k in tiles:
                kernel.run(block_n=2, block_k=block_k)

        with building_ahead(launch):
            assert not only_builds.get()

    kernel = fused.skinny_linear.SkinnyLinear(
        maker("cpu")(1, 64), maker("cpu")(8, 64).t(), dtype=torch.bfloat16
    )
    threads = []
    listen = lambda **_: threads.append(threading.current_thread())  # noqa: E731
    monkeypatch.setattr(triton.knobs.compilation, "listener", listen)
    with triton_on_cpu():
        run(32, 3, 64)  # no power of two, so that one fails
        assert len(threads) == 2 and threading.current_thread() not in threads
        run(32, 64)
        assert triton.runtime.driver.active.launcher_cls.call_count == 2
    assert len(threads) == 2


def test_a_new_number_of_classes_builds_no_kernel():
    backend, targets = make_backend(GPUTarget("cuda", 90, 32)), torch.zeros(2).long()
    with card(90) as launches:
        for classes in 8192, 8208, 16384:
            logits = maker("cpu")(2, classes)
            chunked_loss.cross_entropy_rows(
                logits, targets, torch.empty(2), 0, 1.0, None
            )
    assert len({specialize(backend, *launch)[0].hash() for launch in launches}) == 1


# Each size of head is the largest that gets its tiles, on the card that has the least room for them.
@pytest.mark.parametrize(
    ("capability", "sizes"), [(86, [64, 128, 256]), (80, [128]), (90, [128, 256])]
)
def test_flex_attention_fits(capability, sizes, directory, monkeypatch):
    def step(xs, documents):
        # A square takes more shared memory than the most vectors that a formula may have.
        mask = (documents[:, None] == documents).tril()
        return sum(F.scaled_dot_product_attention(x, x, x, mask).sum() for x in xs)

    monkeypatch.setattr(flex, "_runs_on", lambda *_: True)
    monkeypatch.setattr(flex, "empty_rows_see_all", lambda *_: True)
    monkeypatch.setattr(flex, "_shared_memory", lambda _: CARDS[capability][1] << 10)
    xs = [maker("cpu")(1, 2, 384, size).requires_grad_() for size in sizes]
    compiled = torch.compile(step, options={"builtin_candidates": True})
    with triton_on_cpu(capability) as launches:
        compiled(xs, torch.arange(384) // 50).backward()
    backend = make_backend(GPUTarget("cuda", capability, 32))
    assert not any("sort_with_index" in x.fn.src for x in launches)  # minutes to build
    templates = [x for x in launches if "_tem_" in x.fn.__name__]
    assert len(templates) == 2 * len(sizes)
    for kernel in templates:
        meta, (config,) = kernel.triton_meta, kernel.configs
        source = ASTSource(
            kernel.fn, meta["signature"], meta["constants"], *meta["configs"]
        )
        launch = {"num_warps": config.num_warps, "num_stages": config.num_stages}
        options = backend.parse_options(launch | {"enable_fp_fusion": True})
        assert (
            shared_bytes(backend, source, options, directory)
            <= CARDS[capability][1] << 10
        )
