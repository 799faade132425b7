"""Write loops over vectors of floats in Python, and have LLVM turn them into machine code for this CPU.

The Python code runs once, and each operation on a `Value` records an instruction. LLVM comes in llvmlite's wheel, so
no compiler needs to be installed. It splits a vector of any width into the registers that the CPU has.
"""

import ctypes
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from llvmlite import binding, ir

from lowmem.networks.backend.choice import thread_count

_INTEGER, _FLOAT, _POINTER = ir.IntType(64), ir.FloatType(), ir.PointerType()
_compiling = threading.Lock()


@dataclass(frozen=True)
class Value:
    """This is an integer, a truth value, a pointer to floats or a vector of floats, once the kernel runs."""

    builder: Any
    llvm: Any

    def __add__(self, other: "Value | int") -> "Value":
        if self.llvm.type == _POINTER:
            offset = Value(self.builder, _INTEGER(0))._operand(other)
            return self._new(self.builder.gep(self.llvm, [offset], source_etype=_FLOAT))
        return self._apply(self.builder.add, self.builder.fadd, other)

    def __sub__(self, other: "Value | int") -> "Value":
        return self._apply(self.builder.sub, self.builder.fsub, other)

    def __mul__(self, other: "Value | float") -> "Value":
        return self._apply(self.builder.mul, self.builder.fmul, other)

    def __divmod__(self, other: "Value | int") -> tuple["Value", "Value"]:
        return self._apply(self.builder.udiv, None, other), self._apply(self.builder.urem, None, other)

    def __and__(self, other: "Value") -> "Value":
        return self._apply(self.builder.and_, None, other)

    def is_within(self, size: "Value | int") -> "Value":
        """Return whether this integer is at least 0 and less than `size`."""
        return self._new(self.builder.icmp_unsigned("<", self.llvm, self._operand(size)))

    def at_most(self, limit: int) -> "Value":
        return self.is_within(limit).choose(self, limit)

    def is_negative(self) -> "Value":
        return self._new(self.builder.fcmp_ordered("<", self.llvm, self._operand(0)))

    def choose(self, if_true: "Value", if_false: "Value | int") -> "Value":
        return self._new(self.builder.select(self.llvm, if_true.llvm, if_true._operand(if_false)))

    def load(self, width: int) -> "Value":
        return self._new(self.builder.load(self.llvm, align=4, typ=ir.VectorType(_FLOAT, width)))

    def broadcast(self, width: int) -> "Value":
        """Load one float into every place of a vector."""
        first, zeros = self.load(1).llvm, ir.VectorType(ir.IntType(32), width)([0] * width)
        return self._new(self.builder.shuffle_vector(first, first, zeros))

    def store(self, vector: "Value") -> None:
        self.builder.store(vector.llvm, self.llvm, align=4)

    def prefetch(self) -> None:
        """Start to fetch this address into the cache. It need not be valid."""
        kind = ir.FunctionType(ir.VoidType(), [_POINTER, *[ir.IntType(32)] * 3])
        function = self.builder.module.declare_intrinsic("llvm.prefetch.p0", fnty=kind)
        self.builder.call(function, [self.llvm, *map(ir.IntType(32), (0, 2, 1))])

    def _apply(self, on_integers: Any, on_floats: Any, other: "Value | float") -> "Value":
        if isinstance(self.llvm.type, ir.VectorType):  # The flag lets a product and a sum become one instruction.
            return self._new(on_floats(self.llvm, self._operand(other), flags=["contract"]))
        return self._new(on_integers(self.llvm, self._operand(other)))

    def _operand(self, other: "Value | float") -> Any:
        if isinstance(other, Value):
            return other.llvm
        kind = self.llvm.type
        return kind([float(other)] * kind.count) if isinstance(kind, ir.VectorType) else kind(other)

    def _new(self, llvm: Any) -> "Value":
        return Value(self.builder, llvm)


class Kernel:
    """A kernel records the loops of one function."""

    def __init__(self, builder: Any) -> None:
        self._builder = builder

    def range(self, start: Value | int, stop: Value | int, step: int = 1) -> Iterator[Value]:
        """Record the body of a `for` statement once, to be repeated for each of these numbers."""
        builder, zero = self._builder, Value(self._builder, _INTEGER(0))
        before = builder.block
        test, body, after = (builder.append_basic_block() for _ in range(3))
        builder.branch(test)
        builder.position_at_end(test)
        number = builder.phi(_INTEGER)
        number.add_incoming(zero._operand(start), before)
        builder.cbranch(builder.icmp_signed("<", number, zero._operand(stop)), body, after)
        builder.position_at_end(body)
        yield Value(builder, number)
        number.add_incoming(builder.add(number, _INTEGER(step)), builder.block)
        builder.branch(test)
        builder.position_at_end(after)

    def vectors(self, count: int, registers: int = 1) -> Iterator[tuple[Value | int, int]]:
        """Loop over `count` floats, and give the start and width of each vector, which fills that many `registers`."""
        width = registers * register_floats()
        if whole := count - count % width:
            yield from ((start, width) for start in self.range(0, whole, width))
        if count > whole:
            yield whole, count - whole

    def zeros(self, width: int) -> Value:
        """Return a pointer to a new vector of zeros, which is kept in registers."""
        kind = ir.VectorType(_FLOAT, width)
        with self._builder.goto_entry_block():
            place = self._builder.alloca(kind)
        place.type = _POINTER
        self._builder.store(kind(None), place)
        return Value(self._builder, place)


@cache
def _cpu_features() -> Any:
    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    return binding.get_host_cpu_features()


def register_floats() -> int:
    """Count the floats in a vector register. On ARM a pair of registers is taken as one."""
    return 16 if _cpu_features().get("avx512f") else 8


class Compiled:
    """This is the machine code for `write(kernel, *arguments)`, of which the first `pointers` are float32 tensors.

    The other arguments are integers. Nothing checks the code's indices, so its caller answers for the tensors' sizes.
    """

    def __init__(self, write: Callable[..., None], pointers: int, integers: int) -> None:
        module = ir.Module()
        signature = ir.FunctionType(ir.VoidType(), [_POINTER] * pointers + [_INTEGER] * integers)
        function = ir.Function(module, signature, "kernel")
        builder = ir.IRBuilder(function.append_basic_block())
        write(Kernel(builder), *(Value(builder, argument) for argument in function.args))
        builder.ret_void()
        with _compiling:
            self._engine = _compile(str(module))  # The code lives as long as this does.
            address = self._engine.get_function_address("kernel")
        self._call = ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * pointers, *[ctypes.c_int64] * integers)(address)

    def __call__(self, tensors: Sequence[torch.Tensor], integers: Sequence[int]) -> None:
        if not all(each.is_cpu and each.dtype == torch.float32 and each.is_contiguous() for each in tensors):
            raise TypeError("a kernel takes only contiguous float32 tensors in RAM")
        self._call(*(each.data_ptr() for each in tensors), *integers)


def _compile(source: str) -> Any:
    binding.check_jit_execution()  # A system that forbids it would otherwise end the process.
    features = _cpu_features().flatten()
    target = binding.Target.from_triple(binding.get_process_triple())
    machine = target.create_target_machine(binding.get_host_cpu_name(), features, jit=True)
    module = binding.parse_assembly(source)
    module.verify()
    passes = binding.create_new_module_pass_manager()
    passes.add_sroa_pass()  # This moves the vectors of `Kernel.zeros` into registers.
    passes.run(module, binding.create_pass_builder(machine, binding.create_pipeline_tuning_options()))
    engine = binding.create_mcjit_compiler(module, machine)
    engine.finalize_object()
    return engine


def in_threads(work: Callable[[Iterator[range]], None], parts: Sequence[range]) -> None:
    """Have each thread take `parts` until none is left, so that a core that another program holds delays nothing."""
    remaining, helpers = iter(parts), min(thread_count(), len(parts)) - 1
    with ThreadPoolExecutor(max(helpers, 1), "lowmem") as pool:
        futures = [pool.submit(work, remaining) for _ in range(helpers)]
        work(remaining)
    for future in futures:
        future.result()
