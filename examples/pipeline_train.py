"""Ordinary training with torch.distributed.pipelining, which knows nothing of overlaptrace.

Each rank is one stage. A stage with more layers than the others sets the pace, and they wait for
it in their receives.

    overlaptrace record --out runs/heavy -- torchrun --nproc-per-node 2 pipeline_train.py --heavy 1
    overlaptrace explain runs/heavy
"""

import argparse
import os

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.pipelining import PipelineStage, Schedule1F1B, ScheduleGPipe

WIDTH, MICRO_BATCH, LAYERS = 512, 128, 2
SCHEDULES = {"gpipe": ScheduleGPipe, "1f1b": Schedule1F1B}


def main() -> None:
    parser = argparse.ArgumentParser(description="Train a small network in a pipeline.")
    parser.add_argument("--heavy", type=int, metavar="STAGE", help="give it four times the layers")
    parser.add_argument("--schedule", choices=SCHEDULES, default="gpipe")
    parser.add_argument("--micro-batches", type=int, default=8)
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--cuda", action="store_true", help="use NCCL and a GPU for each rank")
    arguments = parser.parse_args()

    device = torch.device(f"cuda:{os.environ['LOCAL_RANK']}" if arguments.cuda else "cpu")
    if arguments.cuda:
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if arguments.cuda else "gloo")
    rank, ranks = dist.get_rank(), dist.get_world_size()

    torch.manual_seed(rank)
    depth = 4 * LAYERS if rank == arguments.heavy else LAYERS
    layers = [module for _ in range(depth) for module in (nn.Linear(WIDTH, WIDTH), nn.GELU())]
    if rank == 0:
        # Balances the stages: the first Linear now needs an input gradient, like all the others,
        # and the norm stands against the last stage's loss.
        layers.insert(0, nn.LayerNorm(WIDTH))
    model = nn.Sequential(*layers).to(device)
    stage = PipelineStage(model, rank, ranks, device)
    schedule = SCHEDULES[arguments.schedule](stage, arguments.micro_batches, nn.functional.mse_loss)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    torch.manual_seed(0)
    inputs = torch.randn(arguments.micro_batches * MICRO_BATCH, WIDTH, device=device)

    for step in range(arguments.steps):
        optimizer.zero_grad()
        losses: list[torch.Tensor] = []
        if stage.is_first:
            schedule.step(inputs)
        elif stage.is_last:
            schedule.step(target=inputs, losses=losses)
        else:
            schedule.step()
        optimizer.step()
        if losses and step % 5 == 4:
            print(f"step {step + 1}: loss {torch.stack(losses).mean().item():.4f}")
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
