"""LayerNorm and RMSNorm that leave SMs free for a collective that runs beside them.

The workload is a validation pass. Its baseline has a margin only in training, and `margin` also
has one without gradients. With S SMs the norm takes up to S / (S - margin) times as long, which the
model of a CPU leaves out, as it does a second wave of blocks if the gather goes first.

The technique is that of TransformerEngine's pull request 772. Here one Triton kernel serves all
widths, there is no `LayerNormLinear` or `LayerNormMLP`, and an impossible margin is an error. The
tests run the kernels in Triton's interpreter, and compile them for sm_90.
"""
