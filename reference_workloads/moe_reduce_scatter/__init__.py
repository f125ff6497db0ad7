"""An MoE layer that reduce-scatters its input instead of all-reducing and splitting it.

With P ranks and top-k routing, a forward pass loses P / (2 P + 2 k) of its traffic.

The technique is that of FBGEMM's `car_reducescatter` (pull requests 3686, 3726 and 3730). The model
that calls it is not public, so the layer is our own. FBGEMM has one CUDA kernel, for bfloat16
within a node, with no fallback and no timeout.
"""
