"""The operations whose observations reuse can compare. Any other makes a trace unfit for it."""

from __future__ import annotations

import builtins
import functools
import math
import operator
import sys
from typing import Any, TYPE_CHECKING


if TYPE_CHECKING:
    from ...bytecode_transformation import Instruction


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


# Instructions that hand values on without looking at them.
MOVES = _names("""
    BUILD_CONST_KEY_MAP BUILD_LIST BUILD_TUPLE CACHE CHECK_EXC_MATCH COPY COPY_FREE_VARS DELETE_FAST
    DUP_TOP DUP_TOP_TWO END_FOR END_SEND EXTENDED_ARG GEN_START IMPORT_FROM IMPORT_NAME
    JUMP_ABSOLUTE JUMP_BACKWARD JUMP_BACKWARD_NO_INTERRUPT JUMP_FORWARD JUMP_IF_NOT_EXC_MATCH
    KW_NAMES LIST_APPEND LIST_TO_TUPLE LOAD_ASSERTION_ERROR LOAD_CLOSURE LOAD_COMMON_CONSTANT
    LOAD_CONST LOAD_DEREF LOAD_FAST LOAD_FAST_AND_CLEAR LOAD_FAST_BORROW
    LOAD_FAST_BORROW_LOAD_FAST_BORROW LOAD_FAST_CHECK LOAD_FAST_LOAD_FAST LOAD_SMALL_INT MAKE_CELL
    MAKE_FUNCTION NOP NOT_TAKEN POP_BLOCK POP_EXCEPT POP_ITER POP_TOP PRECALL PUSH_EXC_INFO
    PUSH_NULL RERAISE RESUME RETURN_CONST RETURN_GENERATOR RETURN_VALUE ROT_FOUR ROT_N ROT_THREE
    ROT_TWO SETUP_FINALLY SET_FUNCTION_ATTRIBUTE STORE_DEREF STORE_FAST STORE_FAST_LOAD_FAST
    STORE_FAST_STORE_FAST SWAP YIELD_VALUE
""")

# For the others: the observer's method, and how many values it takes from the top of the stack.
_KINDS = {
    ("load_global", 0): "LOAD_GLOBAL",
    ("load_attribute", 1): "LOAD_ATTR LOAD_METHOD",
    ("load_inherited", 3): "LOAD_SUPER_ATTR",
    ("store_attribute", 2): "STORE_ATTR",
    ("load_item", 2): "BINARY_SUBSCR",
    ("store_item", 3): "STORE_SUBSCR",
    ("identity", 2): "IS_OP",
    ("glance", 1): """
        POP_JUMP_IF_NONE POP_JUMP_FORWARD_IF_NONE POP_JUMP_BACKWARD_IF_NONE POP_JUMP_IF_NOT_NONE
        POP_JUMP_FORWARD_IF_NOT_NONE POP_JUMP_BACKWARD_IF_NOT_NONE BEFORE_WITH SETUP_WITH
        LOAD_SPECIAL""",
    ("truth", 1): """
        POP_JUMP_IF_TRUE POP_JUMP_FORWARD_IF_TRUE POP_JUMP_BACKWARD_IF_TRUE POP_JUMP_IF_FALSE
        POP_JUMP_FORWARD_IF_FALSE POP_JUMP_BACKWARD_IF_FALSE JUMP_IF_TRUE_OR_POP
        JUMP_IF_FALSE_OR_POP TO_BOOL UNARY_NOT""",
    ("unpack", 1): """
        UNPACK_SEQUENCE UNPACK_EX GET_ITER GET_YIELD_FROM_ITER FOR_ITER LIST_EXTEND DICT_MERGE
        DICT_UPDATE CALL_INTRINSIC_1""",
    ("unpack", 2): "SEND YIELD_FROM",
    ("rearrange", 1): "SET_ADD SET_UPDATE",
    ("rearrange", 2): "MAP_ADD DELETE_SUBSCR",
    ("compare", 2): "COMPARE_OP CONTAINS_OP",
    ("compute", 1): "UNARY_NEGATIVE UNARY_POSITIVE UNARY_INVERT",
    ("compute", 3): "BINARY_SLICE",
    ("compute", 4): "STORE_SLICE",
    ("format", 1): "FORMAT_SIMPLE CONVERT_VALUE",
    ("format", 2): "FORMAT_WITH_SPEC",
}
_FIXED = {name: kind for kind, names in _KINDS.items() for name in names.split()}
# What a call takes from the stack besides its arguments.
_CALLS = {
    "CALL": 2,
    "CALL_KW": 3,
    "CALL_METHOD": 2,
    "CALL_FUNCTION": 1,
    "CALL_FUNCTION_KW": 2,
}
_COUNTED = {"BUILD_SET", "BUILD_SLICE", "BUILD_STRING", "RAISE_VARARGS"}
_SUBSCRIPT = 26  # BINARY_OP's argument, from Python 3.14 on


def kind_of(inst: Instruction) -> tuple[str, int] | None:
    name, count = inst.opname, inst.arg or 0
    if name in _FIXED:
        return _FIXED[name]
    if name in _CALLS:
        return "call", count + _CALLS[name]
    if name == "CALL_FUNCTION_EX":
        fixed = 3 if sys.version_info >= (3, 11) else 2
        return "spread_call", 4 if sys.version_info >= (3, 14) else fixed + (count & 1)
    if name == "FORMAT_VALUE":
        return "format", 2 if count & 4 else 1
    if name == "BUILD_MAP":
        return "rearrange", 2 * count
    if name in _COUNTED:
        return "rearrange", count
    if name.startswith(("BINARY_", "INPLACE_")):
        return "load_item" if count == _SUBSCRIPT else "arithmetic", 2
    return None


_TESTS: dict[tuple[str, object], Any] = {
    ("COMPARE_OP", "<"): operator.lt,
    ("COMPARE_OP", "<="): operator.le,
    ("COMPARE_OP", "=="): operator.eq,
    ("COMPARE_OP", "!="): operator.ne,
    ("COMPARE_OP", ">"): operator.gt,
    ("COMPARE_OP", ">="): operator.ge,
    ("BINARY_OP", 2): operator.floordiv,
    ("BINARY_OP", 6): operator.mod,
    ("BINARY_FLOOR_DIVIDE", None): operator.floordiv,
    ("BINARY_MODULO", None): operator.mod,
}


_FORMULAS: dict[tuple[str, object], Any] = {
    key: function
    for function, name, code in (
        (operator.add, "ADD", 0),
        (operator.mul, "MULTIPLY", 5),
        (operator.pow, "POWER", 8),
        (operator.sub, "SUBTRACT", 10),
        (operator.truediv, "TRUE_DIVIDE", 11),
    )
    for key in (("BINARY_OP", code), (f"BINARY_{name}", None))
}


def formula_of(inst: Instruction) -> Any:
    """Return the instruction as a function, if its result is followed into the graph."""
    return _FORMULAS.get((inst.opname, inst.argval))


def test_of(inst: Instruction) -> Any:
    """Return the instruction as a function, if it often gives one answer for many numbers."""
    if inst.opname == "CONTAINS_OP":
        return lambda item, container: item in container
    return _TESTS.get((inst.opname, inst.argval))


# What tensor_metadata covers, and views.
TENSOR_ATTRIBUTES = _names("""
    H T __class__ data device dtype imag is_cpu is_cuda is_meta is_mkldnn is_mps is_nested
    is_quantized is_sparse is_xpu itemsize layout mH mT nbytes ndim real requires_grad shape
""")
# Methods and functions that may give a constant for a tensor.
TENSOR_QUERIES = _names("""
    __len__ dim element_size get_device has_torch_function has_torch_function_unary
    has_torch_function_variadic _has_torch_function _has_torch_function_unary
    _has_torch_function_variadic is_complex is_conj is_contiguous is_floating_point is_inference
    is_neg is_tensor is_tensor_like ndimension nelement numel result_type size stride type
""")


def _is_exception(kind: object) -> bool:
    return isinstance(kind, type) and issubclass(kind, BaseException)


# The observer's method for each builtin.
BUILTINS: dict[object, str] = {
    **dict.fromkeys((callable, isinstance, issubclass, super, type), "glance"),
    **dict.fromkeys(
        (dict, enumerate, iter, list, map, next, reversed, tuple, zip), "rearrange"
    ),
    **dict.fromkeys(
        (filter, frozenset, functools.partial, range, set, slice), "rearrange"
    ),
    **dict.fromkeys((abs, all, any, complex, divmod, int, max, min), "compute"),
    **dict.fromkeys((pow, round, sorted, sum, functools.reduce), "compute"),
    **dict.fromkeys((format, repr, str), "format"),
    **dict.fromkeys(filter(callable, vars(operator).values()), "compute"),
    **dict.fromkeys((float, *filter(callable, vars(math).values())), "formula"),
    **{kind: "rearrange" for kind in vars(builtins).values() if _is_exception(kind)},
    bool: "truth",
    id: "address",
    len: "length",
    getattr: "get_by_name",
    hasattr: "test_by_name",
    setattr: "set_by_name",
}
# Methods of object, as called on super() or on a class.
ATTRIBUTE_METHODS = {
    "__getattr__": "get_by_name",
    "__getattribute__": "get_by_name",
    "__setattr__": "set_by_name",
    "__init__": "glance",
    "__new__": "glance",
}

# Classes of variables, for ``compat.is_among``.
PYTHON_CALLABLES = _names("""
    BaseUserFunctionVariable FunctoolsPartialVariable PolyfilledFunctionVariable
    UserDefinedClassVariable UserDefinedObjectVariable WrapperUserFunctionVariable
""")
OPERATORS = _names("AutogradFunctionVariable TorchHigherOrderOperatorVariable")
TORCH_FUNCTIONS = _names("""
    BaseUserFunctionVariable PolyfilledFunctionVariable TorchInGraphFunctionVariable
    TritonKernelVariable WrapperUserFunctionVariable
""")
CONSTRUCTORS = _names("""
    ContextWrappingVariable ItertoolsVariable TorchCtxManagerClassVariable UserDefinedClassVariable
    WithEnterFunctionVariable WithExitFunctionVariable
""")
# Those whose methods only move their contents about.
COLLECTIONS = _names("""
    AutogradFunctionContextVariable BaseListVariable ConstDictVariable DictViewVariable
    LocalGeneratorObjectVariable MappingProxyVariable SetVariable UserDefinedDictVariable
    UserDefinedTupleVariable
""")
