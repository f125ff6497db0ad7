"""An MoE transformer with multi-token prediction, trained under a 1F1B schedule that hides its
expert all-to-alls. Start with `schedule.py`; `plan.py` has the nodes, whose names label results.

With M micro-batches and L layers, the reorder hides M - 1 of the 4 L M all-to-alls. In a pipeline
it changes only the last stage, and nothing if the MTP layer's chunk has more layers than the chunk
that runs backward beside it. Each stage takes at least two ranks.

Unlike in Megatron-LM:
- Token counts reach the host on the communication stream, so attention waits for no other rank.
- Tokens and probabilities travel as two all-to-alls in one task.
- Pipeline sends and receives have streams of their own, and need no virtual stages.
- The model has LayerNorm and GELU, and no linear biases, dropout or load-balancing loss.
"""
