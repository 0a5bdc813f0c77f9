"""Code generation, from Python to x86 machine code.

language  operators and loops that emit LLVM IR
isa       the register sizes and intrinsics of each instruction set
compiler  compilation, the object code cache and loading
"""
