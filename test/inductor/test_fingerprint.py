import functools
import threading
import types

import pytest

import torch
from torch.compiler._cache_keys.fingerprint import fingerprint, NotFingerprintable
from torch.testing._internal.compile_controls import run_script


def defined(source, name="f"):
    scope = {"__name__": "user", "functools": functools, "torch": torch}
    exec(source, scope)
    return scope[name]


TEMPLATES = {
    "constant": "f = lambda x: x > {}",
    "default": "def f(x, n={}): return x > n",
    "keyword default": "def f(x, *, n={}): return x > n",
    "closure": "f = (lambda n: lambda x: x > n)({})",
    "partial": "f = functools.partial(lambda x, n: x > n, n={})",
    "global": "N = {}\nf = lambda x: x > N",
    "helper": "def g(): return {}\nf = lambda x: x > g()",
    "cached helper": "@functools.cache\ndef g(): return {}\nf = lambda x: x > g()",
    "decorated": "@torch.no_grad()\ndef f(x): return x > {}",
    "inner function": "def f(xs): return [x > {} for x in xs]",
    "container": "T = dict(a=[{}])\nf = lambda x: x > T['a'][0]",
    "tensor": "T = torch.full((3,), {})\nf = lambda x: x > T",
    "object": "class C:\n def __call__(s, x): return x > s.n\nf = C(); f.n = {}",
    "method": "class C:\n n = {}\n def m(s, x): return x > s.n\nf = C().m",
    "recursive": "def f(x): return f(x - 1) if x else {}",
}


@pytest.mark.parametrize("template", TEMPLATES.values(), ids=TEMPLATES)
def test_it_changes_with_the_content_and_with_nothing_else(template):
    one = fingerprint(defined(template.format(1)))
    assert one == fingerprint(defined("\n\n" + template.format(1)))
    assert one != fingerprint(defined(template.format(2)))


def test_it_covers_what_is_read_from_a_module_or_the_environment(monkeypatch):
    settings = types.ModuleType("settings")
    settings.limit, settings.unused = 1, 1
    rule = defined(
        "import os\ndef make(s): return lambda: (s.limit, os.environ.get('LIMIT'))",
        "make",
    )
    first = fingerprint(rule(settings))
    settings.unused = 2
    assert fingerprint(rule(settings)) == first
    settings.limit = 2
    second = fingerprint(rule(settings))
    monkeypatch.setenv("LIMIT", "3")
    assert len({first, second, fingerprint(rule(settings))}) == 3


def test_it_is_the_same_in_every_process(tmp_path):
    source = """
        from torch.compiler._cache_keys.fingerprint import fingerprint
        NAMES = {"a", "b", "c", "d"}
        print(fingerprint(lambda x: x in NAMES or x in {"e", "f", "g"}))
    """
    assert (
        len({run_script(tmp_path, source, PYTHONHASHSEED=seed) for seed in "12"}) == 1
    )


def test_what_has_no_content_is_named():
    lock = threading.Lock()
    with pytest.raises(NotFingerprintable, match="lock"):
        fingerprint(lambda: lock.locked())


def test_state_can_be_left_out():
    calls = []
    before = fingerprint(lambda: calls.append(1), state=False)
    calls.append(threading.Lock())
    assert fingerprint(lambda: calls.append(1), state=False) == before
    assert fingerprint(lambda: calls.append(2), state=False) != before
