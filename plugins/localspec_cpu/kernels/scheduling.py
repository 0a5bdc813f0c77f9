"""Partitions a kernel's work among threads and registers. No partition changes any result."""

from collections.abc import Iterator
from functools import partial

from localspec_cpu.codegen.language import FunctionBuilder, Value
from localspec_cpu.kernels.structs import SCRATCH_HEADER_BYTES, KernelThread


def claim_jobs(thread: KernelThread, job_count: Value) -> Iterator[Value]:
    """Loop over the jobs that `thread` claims: its own partition in order, then the others'.

    Work stealing keeps a slow or preempted core from delaying the node. Each partition has an
    atomic counter of claimed jobs, and the last thread to finish resets all the counters.
    """
    fn = job_count.fn
    for offset in fn.emit_for(0, thread.count):
        owner = (thread.index + offset) % thread.count
        first_job, partition_size = partition_range(job_count, thread.count, owner)
        claim_counter = thread.get_scratch_header(owner)
        for _ in fn.emit_while(partial(_has_unclaimed_jobs, claim_counter, partition_size)):
            with fn.emit_if((job := claim_counter.increment_atomic()) < partition_size):
                yield first_job + job
    finish_counter = thread.get_scratch_header(0) + SCRATCH_HEADER_BYTES // 2
    with fn.emit_if(finish_counter.increment_atomic().is_equal(thread.count - 1)):
        finish_counter.store_value(fn.make_value(0))
        for owner in fn.emit_for(0, thread.count):
            thread.get_scratch_header(owner).store_value(fn.make_value(0))


def _has_unclaimed_jobs(claim_counter: Value, partition_size: Value) -> Value:
    """Load `claim_counter` before incrementing it, to avoid cache-line contention."""
    return claim_counter.load_atomic() < partition_size


def partition_range(length: Value, partition_count: Value, index: Value) -> tuple[Value, Value]:
    """The (start, length) of partition `index`, when `range(length)` is split evenly."""
    start = length * index // partition_count
    return start, length * (index + 1) // partition_count - start


def emit_blocked_loop(
    fn: FunctionBuilder, length: Value, block_size: int
) -> Iterator[tuple[Value, int]]:
    """Loop over (start, size) in blocks of `block_size`, then the remainder. Sizes are constant."""
    remainder_start = length // block_size * block_size
    for start in fn.emit_for(0, remainder_start, block_size):
        yield start, block_size
    for size in specialize_count(fn, length - remainder_start, block_size - 1):
        yield remainder_start, size


def specialize_count(fn: FunctionBuilder, count: Value, max_count: int) -> Iterator[int]:
    """Emit the body for each constant from 1 to `max_count`, guarded by `count == constant`."""
    for constant in range(1, max_count + 1):
        with fn.emit_if(count.is_equal(constant)):
            yield constant
