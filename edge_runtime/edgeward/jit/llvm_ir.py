"""Emits common LLVM IR constructs for Numba intrinsics, using only llvmlite's public API."""

from collections.abc import Iterator
from contextlib import contextmanager

from llvmlite import ir


def emit_call(builder: ir.IRBuilder, name: str, return_type: ir.Type, *arguments: ir.Value) -> ir.Value:
    """Call the function `name`, declaring it in the module on its first use."""
    function = builder.module.globals.get(name)
    if function is None:
        function_type = ir.FunctionType(return_type, [argument.type for argument in arguments])
        function = ir.Function(builder.module, function_type, name)
    return builder.call(function, arguments)


def emit_stack_variable(builder: ir.IRBuilder, initial_value: ir.Value) -> ir.Value:
    """Return a pointer to a variable that holds `initial_value`.

    It is allocated in the entry block, where LLVM can promote it to a register.
    """
    with builder.goto_entry_block():
        pointer = builder.alloca(initial_value.type)
    builder.store(initial_value, pointer)
    return pointer


@contextmanager
def emit_loop(builder: ir.IRBuilder, count: ir.Value) -> Iterator[ir.Value]:
    """Make the code emitted in the `with` block run `count` times. Yield the loop index."""
    entry = builder.block
    condition, body, end = map(builder.append_basic_block, ("loop.condition", "loop.body", "loop.end"))
    builder.branch(condition)
    builder.position_at_end(condition)
    index = builder.phi(count.type)
    index.add_incoming(count.type(0), entry)
    builder.cbranch(builder.icmp_signed("<", index, count), body, end)
    builder.position_at_end(body)
    yield index
    index.add_incoming(builder.add(index, count.type(1), flags=["nsw"]), builder.block)
    builder.branch(condition)
    builder.position_at_end(end)


def unpack_tuple(builder: ir.IRBuilder, aggregate: ir.Value) -> list[ir.Value]:
    """Return the elements of a Numba tuple."""
    return [builder.extract_value(aggregate, index) for index in range(len(aggregate.type.elements))]
