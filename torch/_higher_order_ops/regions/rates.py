"""Random ops whose rate is a tensor, and that still draw what eager draws for that rate as a float.

ATen's own overloads for a tensor use the generator in another way.
"""

from __future__ import annotations

import torch


_library = torch.library.Library("compile_regions", "FRAGMENT")


def _bernoulli(like: torch.Tensor, rate: torch.Tensor) -> torch.Tensor:
    return torch.empty_like(like).bernoulli_(rate.item()).bool().contiguous()


def _kept_by_dropout(like: torch.Tensor, rate: torch.Tensor) -> torch.Tensor:
    return torch.dropout(torch.ones_like(like), rate.item(), True).bool().contiguous()


def _fake(like: torch.Tensor, rate: torch.Tensor) -> torch.Tensor:
    return like.new_empty(like.shape, dtype=torch.bool)


for _name, _kernel in (
    ("bernoulli", _bernoulli),
    ("kept_by_dropout", _kept_by_dropout),
):
    _tags = torch.Tag.nondeterministic_seeded, torch.Tag.cudagraph_unsafe
    _library.define(f"{_name}(Tensor like, Tensor rate) -> Tensor", tags=_tags)
    _library.impl(_name, _kernel, "CompositeExplicitAutograd")
    torch.library.register_fake(f"compile_regions::{_name}", _fake, lib=_library)

bernoulli = torch.ops.compile_regions.bernoulli.default
kept_by_dropout = torch.ops.compile_regions.kept_by_dropout.default
