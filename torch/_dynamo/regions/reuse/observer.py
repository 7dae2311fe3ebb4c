"""Watches Dynamo trace a region, one instruction at a time. See Note [Reusing a trace]."""

from __future__ import annotations

import contextlib
import dataclasses
import inspect
import itertools
import operator
import types
from typing import Any, TYPE_CHECKING

import torch

from ... import exc, variables
from ..compat import is_among
from ..literals import literal_in
from . import operations
from .causes import Cause, MustTrace
from .heap import (
    is_constant,
    is_placement,
    is_placement_class,
    is_symbolic,
    is_tensor,
    is_variable,
    items_of,
    same_constant,
    type_of,
    values_in,
)
from .observations import Computed, Number, Observations, Test, Use


if TYPE_CHECKING:
    from collections.abc import Sequence

    from torch._guards import Guard
    from torch.fx import Graph, Node

    from ...bytecode_transformation import Instruction
    from ...symbolic_convert import InstructionTranslatorBase

# Its reads of a module's own tables are compared for every module.
_MODULE_FILE = torch.nn.Module._call_impl.__code__.co_filename
_FINDS_A_MEMBER = torch.nn.Module.__getattr__.__code__


@dataclasses.dataclass
class _Instruction:
    """An instruction that has run."""

    inst: Instruction
    operands: list[Any]
    result: Any = None  # the top of the stack, unless the instruction raised
    has_inlined: bool = False
    last_node: Node | None = None  # of the region's graph, before the instruction
    function: Any = None  # the builtin that it calls


class Observer:
    """Each method that ``operations`` names notes what one kind of step has observed."""

    def __init__(self, tx: InstructionTranslatorBase, arguments: Sequence[Any]) -> None:
        self.seen = Observations(tx)
        self.refusal: MustTrace | None = None
        self.inner_calls = 0
        # Those at the first instruction. Some releases guard all arguments first, read or not.
        self.first_guards: set[Guard] = set()
        self._heap = self.seen.heap
        self._graph: Graph | None = None  # the region's own
        self._frames: set[InstructionTranslatorBase] = set()
        # For each attribute that was loaded, in case it is called: it, its owner and its name.
        self._methods: dict[int, tuple[Any, Any, str]] = {}
        self.seen.use(arguments[0])
        self._note_tensors(arguments)

    def _note_tensors(self, arguments: Sequence[Any]) -> None:
        # One that is only handed back has another node afterwards.
        for variable in (
            x.realize() for x in arguments if is_variable(x) and x.is_realized()
        ):
            if is_tensor(variable):
                self.seen.use(variable)
            elif not variable.source:
                self._note_tensors(values_in(items_of(variable)))

    def step(self, tx: InstructionTranslatorBase, inst: Instruction) -> None:
        """Run an instruction."""
        if tx not in self._frames:
            if not self._frames:
                self.first_guards = set(tx.output.guards)
                self._graph = tx.output.current_tracer.graph
            self._frames.add(tx)
            function = vars(tx).get("funcvar")
            if isinstance(
                function, (variables.UserFunctionVariable, variables.UserMethodVariable)
            ):
                self.seen.use(function.get_function())
            if tx.f_code is _FINDS_A_MEMBER:
                self.seen.use(tx.symbolic_locals["self"])
                self.seen.pin(self.seen.number(tx.symbolic_locals["name"]))
        run = tx.dispatch_table[inst.opcode]
        if (
            self.refusal
            or inst.opname in operations.MOVES
            or tx.f_code is _FINDS_A_MEMBER
        ):
            return run(tx, inst)
        kind, count = operations.kind_of(inst) or ("unknown", 0)
        taken = tx.stack[len(tx.stack) - count :]
        step = _Instruction(
            inst, [x for x in taken if type(x) is not variables.misc.NullVariable]
        )
        step.last_node = next(
            iter(reversed(self._graph.nodes if self._graph else ())), None
        )
        self._note(tx, "before", step)
        frames = len(self._frames)
        try:
            run(tx, inst)
        except exc.ObservedException:
            step.has_inlined = len(self._frames) > frames
            self._note(tx, kind, step)
            raise
        results = [
            x for x in tx.stack[-2:] if type(x) is not variables.misc.NullVariable
        ]
        step.result, step.has_inlined = (
            results[-1] if results else None,
            len(self._frames) > frames,
        )
        self._note(tx, kind, step)

    def _note(
        self, tx: InstructionTranslatorBase, kind: str, step: _Instruction
    ) -> None:
        if self.refusal is None:
            self.seen.frame = tx
            try:
                getattr(self, f"_{kind}")(step)
            except MustTrace as refusal:
                refusal.line = refusal.line or self.seen.line()
                self.refusal = refusal

    def _before(self, step: _Instruction) -> None:
        """Note the items of a container that the step may change."""
        name, operands = step.inst.opname, step.operands
        if self.seen.frame.f_code is torch.nn.Module.register_buffer.__code__:
            raise MustTrace(Cause.OPERATION, "it replaces or adds a module's buffer")
        if name.startswith(("STORE_S", "DELETE_S", "BINARY_OP", "INPLACE_", "LOAD_")):
            for variable in itertools.filterfalse(self._module_of, operands):
                if type(self._heap.resolve(variable)) in (list, dict):
                    variable.realize()
                self.seen.use(variable)

    def _unknown(self, step: _Instruction) -> None:
        raise MustTrace(Cause.OPERATION, f"it runs the instruction {step.inst.opname}")

    def _glance(self, step: _Instruction) -> None:
        for variable in step.operands:
            is_tuple = type_of(self._heap.resolve(variable)) is tuple  # of classes, say
            self.seen.read_whole([variable]) if is_tuple else self.seen.use(variable)

    def _length(self, step: _Instruction) -> None:
        for variable in step.operands:
            self.seen.pin(self.seen.number(variable))
            if use := self.seen.use(variable):
                use.is_measured = True

    def _truth(self, step: _Instruction) -> None:
        if not self._is_test(bool, step.operands):
            self._length(step)

    def _identity(self, step: _Instruction) -> None:
        # Objects are paired one to one, so which of them are one stays the same.
        self._glance(step)
        objects = list(map(self._heap.resolve, step.operands))
        if all(
            is_constant(x) and not isinstance(x, (type(None), bool, torch.dtype))
            for x in objects
        ):
            if ... not in objects:
                raise MustTrace(
                    Cause.OPERATION, "it compares two constants by identity"
                )

    def _address(self, step: _Instruction) -> None:
        use = self.seen.use(step.operands[0])
        if use is None or is_tensor(use.obj):
            raise MustTrace(
                Cause.OPERATION, "it takes the id of a tensor or a constant"
            )
        use.is_irreplaceable = True

    def _unpack(self, step: _Instruction) -> None:
        for variable in step.operands:
            self.seen.pin(self.seen.number(variable))
            if use := self.seen.use(variable):
                use.is_read_whole |= use.state.items is not None

    def _rearrange(self, step: _Instruction) -> None:
        self.seen.read_whole(step.operands)

    def _compare(self, step: _Instruction) -> None:
        if not self._is_test(operations.test_of(step.inst), step.operands):
            left, right = step.operands
            use, is_search = self.seen.use(right), step.inst.opname == "CONTAINS_OP"
            if is_search and use and isinstance(use.state.items, dict):
                use.is_measured = True
                self._compute(dataclasses.replace(step, operands=[left]))
            elif is_search and use and type(use.obj) is variables.SetVariable:
                self._rearrange(step)  # it finds a tensor by its identity
            else:
                self._compute(step)

    def _arithmetic(self, step: _Instruction) -> None:
        test, formula = operations.test_of(step.inst), operations.formula_of(step.inst)
        if not (self._is_test(test, step.operands) or self._is_formula(formula, step)):
            is_text = type(self._heap.resolve(step.operands[0])) is str
            self._format(step) if is_text else self._compute(step)

    def _formula(self, step: _Instruction) -> None:
        if not self._is_formula(step.function, step):
            self._compute(step)

    def _is_formula(self, function: Any, step: _Instruction) -> bool:
        """Note arithmetic on numbers, so that it can be done again on others."""
        values = list(map(self._heap.resolve, [*step.operands, step.result]))
        numbers = list(map(self.seen.number, step.operands))
        if not (
            function and any(numbers) and all(type(x) in (int, float) for x in values)
        ):
            return False
        # A lazy result has yet to put guards on its operands, or may turn out to be a symbol.
        if not isinstance(step.result.realize(), variables.ConstantVariable):
            return False
        mixed = [
            number or value for number, value in zip(numbers, values, strict=False)
        ]
        source = next(filter(None, numbers)).source
        # Dynamo may hand out one variable for equal constants, or an operand as the result.
        own = self.seen.frame.stack[-1] = type(step.result.realize())(values[-1])
        computed = Computed(values[-1], source, None, function, mixed)
        self.seen.computed[id(own)] = computed, own
        # Other numbers may raise, or give another type, even where the value is never used.
        self.seen.tests.append(Test(type, [computed], self.seen.line()))
        return True

    def _follow_literal(self, step: _Instruction) -> None:
        """Take a number that the step only wrote into a new node out of its operands."""
        numbers = [x for x in step.operands if self.seen.number(x)]
        if len(numbers) != 1 or step.has_inlined or self._graph is None:
            return
        made = [
            *itertools.takewhile(
                lambda n: n is not step.last_node, reversed(self._graph.nodes)
            )
        ]
        literal, number = (
            len(made) == 1 and literal_in(made[0]),
            self.seen.number(numbers[0]),
        )
        others = [x for x in step.operands if x is not numbers[0]]
        is_only_float = not any(type(self._heap.resolve(x)) is float for x in others)
        if (
            literal
            and number
            and is_only_float
            and same_constant(literal.value, number.value)
        ):
            self.seen.literals.append((literal, number))
            self.seen.tests.append(
                Test(literal.role.admits, [number], self.seen.line())
            )
            step.operands = others

    def _is_test(self, function: Any, operands: Sequence[Any]) -> bool:
        """Note a function of constants, so that it can be run again on other numbers."""
        values = list(map(self._heap.resolve, operands))
        if function is None or not all(map(is_constant, values)):
            return False
        numbers = list(map(self.seen.number, operands))
        if any(numbers):
            mixed = [
                number or value for number, value in zip(numbers, values, strict=True)
            ]
            self.seen.tests.append(Test(function, mixed, self.seen.line()))
        return True

    def _compute(self, step: _Instruction, name: str | None = None) -> list[Use]:
        self._follow_literal(step)
        uses = self.seen.read_whole(step.operands)
        is_store = step.inst.opname.startswith("STORE_")
        if name not in operations.TENSOR_QUERIES and any(
            is_tensor(use.obj) for use in uses
        ):
            if not (is_store or step.has_inlined or _is_from_graph(step.result)):
                what = f"calls {name} on" if name else "computes a constant from"
                raise MustTrace(Cause.OPERATION, f"it {what} a tensor")
        return uses

    def _format(self, step: _Instruction) -> None:
        for use in self.seen.read_whole(step.operands):
            if not (
                use.is_read_whole or is_symbolic(use.obj) or isinstance(use.obj, type)
            ):
                kind = type_of(use.obj).__name__
                raise MustTrace(Cause.OPERATION, f"it turns a {kind} into text")

    def _opaque_call(self, step: _Instruction, name: str | None) -> None:
        """Note a call of code that may read anything of the objects that it gets."""
        self._compute(step, name or "a function")
        for use in self.seen.read_whole(step.operands, with_attributes=False):
            if not (is_tensor(use.obj) or use.is_read_whole or is_symbolic(use.obj)):
                use.is_irreplaceable = True
                self.seen.read_whole([use.obj], with_attributes=True)

    def _load_global(self, step: _Instruction) -> None:
        if use := self.seen.use(step.result):
            use.is_irreplaceable |= not is_variable(use.obj)

    def _load_attribute(self, step: _Instruction) -> None:
        self._read(step.operands[-1], step.inst.argval, step.result)

    def _load_inherited(self, step: _Instruction) -> None:
        """Note ``super().name``, which is one instruction from Python 3.12 on."""
        _, kind, instance = step.operands
        self._read(
            variables.SuperVariable(kind, instance), step.inst.argval, step.result
        )

    def _get_by_name(self, step: _Instruction) -> None:
        self._read(step.operands[0], self._name(step), step.result)

    def _test_by_name(self, step: _Instruction) -> None:
        self._read(step.operands[0], self._name(step), None)

    def _name(self, step: _Instruction) -> str:
        self.seen.pin(self.seen.number(step.operands[1]))
        return str(self._heap.resolve(step.operands[1]))

    def _owner(self, variable: Any) -> Use | None:
        self.seen.pin(self.seen.number(variable))
        if type(variable) is variables.SuperVariable:
            variable = variable.objvar
        return self.seen.use(variable)

    def _read(self, owner: Any, name: str, result: Any) -> None:
        if result is not None:
            self._methods[id(result.unwrap())] = result, owner, name
        if self._module_of(owner) or (use := self._owner(owner)) is None:
            return
        if is_tensor(use.obj) and hasattr(torch.Tensor, name):
            if name in operations.TENSOR_ATTRIBUTES or callable(
                getattr(torch.Tensor, name)
            ):
                return
            raise MustTrace(Cause.OPERATION, f"it reads {name} of a tensor")
        if self.seen.frame.f_code.co_filename == _MODULE_FILE and name.startswith("_"):
            if name == "__dict__" or "hook" in name:
                return
        if name == "__dict__":
            self.seen.read_whole([use.obj], with_attributes=True)
        elif name not in use.names:
            use.names[name] = self.seen.line()
        if result is not None:
            self._note_number(use, name, result)

    def _note_number(self, use: Use, name: str, result: Any) -> None:
        value, slot = self._heap.resolve(result), (id(use.obj), name)
        if type(value) not in (int, float, str):
            return
        number = self.seen.numbers.setdefault(slot, Number(value, result.source))
        # Its variable is known by its source from here on, so that must be its own.
        is_own = (
            not is_variable(use.obj)
            and name not in self._heap.state(use.obj).attributes
        )
        if (
            is_own
            and result.source
            and result.source.name.endswith((f".{name}", f"[{name!r}]"))
        ):
            if (
                self.seen.numbers_by_source.setdefault(result.source.name, number)
                is number
            ):
                return
        self.seen.pin(number)

    def _store_attribute(self, step: _Instruction) -> None:
        self._store(step.operands[1], step.inst.argval, step.operands[0])

    def _set_by_name(self, step: _Instruction) -> None:
        self._store(step.operands[0], self._name(step), step.operands[2])

    def _store(self, owner: Any, name: str, value: Any) -> None:
        self._note_tensors([value])
        if use := self._owner(owner):
            if is_tensor(use.obj):
                raise MustTrace(Cause.OPERATION, f"it sets {name} of a tensor")
            use.stored_names.add(name)

    def _load_item(self, step: _Instruction) -> None:
        if not (
            self._is_test(operator.getitem, step.operands) or self._pick(*step.operands)
        ):
            self._index(step, *step.operands)

    def _store_item(self, step: _Instruction) -> None:
        value, container, key = step.operands
        self._note_tensors([value])
        if use := self._pick(container, key):
            use.stored_keys.append(use.keys[-1])
        else:
            self._index(step, container, key)

    def _index(self, step: _Instruction, container: Any, key: Any) -> None:
        is_computed = is_tensor(self._heap.resolve(container))
        self._compute(step) if is_computed else self._rearrange(step)

    def _pick(self, container: Any, key: Any) -> Use | None:
        use, value = self.seen.use(container), self._heap.resolve(key)
        if use is None or use.state.items is None or not is_constant(value):
            return None
        use.keys.append(self.seen.number(key) or value)
        use.is_measured = True
        return use

    def _spread_call(self, step: _Instruction) -> None:
        callee, *packs = step.operands
        self._unpack(dataclasses.replace(step, operands=packs))
        arguments: list[Any] = []
        for pack in (pack.realize() for pack in packs):
            items = items_of(pack)
            arguments += items.values() if isinstance(items, dict) else items or [pack]
        self._call(dataclasses.replace(step, operands=[callee, *arguments]))

    def _call(self, step: _Instruction) -> None:
        callee, *arguments = step.operands
        callee = callee.realize()
        kind, function = type(callee), None
        use = self.seen.use(callee)
        step = dataclasses.replace(step, operands=arguments)
        with contextlib.suppress(NotImplementedError):
            function = callee.as_python_constant()
        name = getattr(function, "__name__", None)
        if vars(callee).get("is_constant"):  # under assume_constant_result
            step.operands += callee.self_args()
            step.has_inlined, step.result = False, None
            self._opaque_call(step, name)
        elif vars(callee).get("fn") is inspect.signature and not step.has_inlined:
            functions = [x.get_function() if _is_method(x) else x for x in arguments]
            self._opaque_call(dataclasses.replace(step, operands=functions), name)
        elif isinstance(function, (type, types.BuiltinFunctionType)) and (
            function in operations.BUILTINS
        ):
            step.function = function
            getattr(self, f"_{operations.BUILTINS[function]}")(step)
        elif is_among(kind, operations.PYTHON_CALLABLES) and (
            step.has_inlined
            or inspect.isgeneratorfunction(function)
            or _is_generator(step.result)
        ):
            pass  # its instructions show what it observes
        elif kind is variables.FunctoolsPartialVariable:
            bound = callee.func, *callee.args, *callee.keywords.values()
            self._call(dataclasses.replace(step, operands=[*bound, *arguments]))
        elif type(
            getattr(function, "__self__", None)
        ) is frozenset or is_placement_class(function):
            self._compute(step)
        elif is_among(kind, operations.OPERATORS) or is_among(
            kind, operations.CONSTRUCTORS
        ):
            self._rearrange(step)
        elif is_among(kind, operations.TORCH_FUNCTIONS):
            self._opaque_call(step, name)
        elif id(callee) in self._methods:
            self._method_call(step, *self._methods[id(callee)][1:])
        elif use and _clones_a_decorator(use.obj):
            use.is_irreplaceable = True
        else:
            obj = self._heap.resolve(callee)
            name = name or (obj.__name__ if inspect.isroutine(obj) else None)
            what = name or f"a {type_of(obj).__name__}"
            raise MustTrace(Cause.OPERATION, f"it calls {what}")

    def _method_call(self, step: _Instruction, owner: Any, name: str) -> None:
        owner = owner.realize()
        kind, obj = type(owner), self._heap.resolve(owner)
        bound = dataclasses.replace(step, operands=[owner, *step.operands])
        is_super = kind is variables.SuperVariable
        if name in operations.ATTRIBUTE_METHODS and not (step.has_inlined and is_super):
            note = getattr(self, f"_{operations.ATTRIBUTE_METHODS[name]}")
            note(step if isinstance(obj, type) else bound)
        elif is_super and step.has_inlined:
            pass
        elif is_tensor(obj) or is_symbolic(obj) or is_placement(obj):
            self._opaque_call(bound, name)
        elif is_constant(obj):
            self._format(bound)
        elif (
            name == "append" and type_of(obj) is list and (use := self.seen.use(owner))
        ):
            self._note_tensors(step.operands)
            use.is_appended_to = True
        elif name == "get" and (module := self._module_of(owner)):
            self._read(module, self._heap.resolve(step.operands[0]), step.result)
        elif self._is_lookup(owner, name, step.operands):
            pass
        elif is_among(type(owner.objvar) if is_super else kind, operations.COLLECTIONS):
            self._rearrange(bound)
        elif is_among(kind, operations.OPERATORS):
            self._rearrange(step)
        else:
            raise MustTrace(
                Cause.OPERATION, f"it calls {name} of a {type_of(obj).__name__}"
            )

    def _module_of(self, attributes: Any) -> Any:
        """Return the module in whose ``__dict__`` its ``__setattr__`` is looking up a table."""
        _, owner, name = self._methods.get(id(attributes), (None, None, None))
        is_setting = self.seen.frame.f_code is torch.nn.Module.__setattr__.__code__
        return owner if is_setting and name == "__dict__" else None

    def _is_lookup(self, owner: Any, name: str, arguments: Sequence[Any]) -> bool:
        """Note a method of a dict that does not look into its values, which may then differ."""
        use = self.seen.use(owner)
        if use is None or not isinstance(use.state.items, dict):
            return False
        if name == "keys" and all(map(is_constant, use.state.items)):
            use.is_measured = True
            return True
        return name == "get" and self._pick(owner, arguments[0]) is not None


def _clones_a_decorator(obj: object) -> bool:
    """Return whether it is what a function under ``@torch.no_grad()`` calls for its context."""
    clones = torch.no_grad.clone, torch.inference_mode.clone
    return type(obj) is types.MethodType and obj.__func__ in clones


def _is_method(variable: Any) -> bool:
    return type(variable.realize()) is variables.UserMethodVariable


def _is_generator(result: Any) -> bool:
    return issubclass(type(result), variables.functions.LocalGeneratorObjectVariable)


def _is_from_graph(result: Any) -> bool:
    """Return whether a step gave nodes of the graph, or nothing."""
    if result is None:
        return False
    result = result.unwrap()
    if is_tensor(result) or is_symbolic(result):
        return True
    if issubclass(type(result), variables.ConstantVariable):
        return result.value is None
    tuple_variable = vars(result).get("_tuple_vt", result)  # of a named tuple
    items = vars(tuple_variable).get("items")
    return isinstance(items, list) and any(map(_is_from_graph, items))
