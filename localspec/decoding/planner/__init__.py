"""Chooses the draft tree of each step, to maximize the expected tokens per second.

planner       what all planners share, and the deterministic one, which has fixed costs
adaptive      the planner that measures its costs
search        grows one step's tree
tree          the nodes of that tree
calibration   the acceptance probability of each draft token
latency       the time of a forward pass, by batch size
padding       pads batches to one shape, where llama.cpp's graph reuse repays it
"""
