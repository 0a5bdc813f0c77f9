"""The values that describe what to load and what to generate. None imports NumPy or llama.cpp.

setup      `Setup`: the models and the hardware
request    `Request`: one prompt, with its options
sampling   `Sampling`: the sampler's parameters
messages   `Message`, `Tool` and `ToolCall`
forms      `Form`: the grammar expressions that a grammar plugin compiles
"""
