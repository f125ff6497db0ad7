"""torchrun: starts this node's ranks, and ends them all when one fails."""

import argparse
import os
import subprocess
import sys


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--standalone", action="store_true")
    parser.add_argument("--master-addr")
    parser.add_argument("--master-port", default=str(os.getpid()))
    for name, default in (("--nnodes", 1), ("--node-rank", 0), ("--nproc-per-node", 1)):
        parser.add_argument(name, type=int, default=default)
    parser.add_argument("script", nargs=argparse.REMAINDER)
    options = parser.parse_args()
    job = {
        "MASTER_PORT": options.master_port,
        "TORCHELASTIC_RUN_ID": "stand-in",
        "WORLD_SIZE": str(options.nnodes * options.nproc_per_node),
    }
    first = options.node_rank * options.nproc_per_node
    ranks = [
        subprocess.Popen([sys.executable, *options.script], env=os.environ | job | {"RANK": str(n)})
        for n in range(first, first + options.nproc_per_node)
    ]
    if any(os.wait()[1] for _ in ranks):
        for rank in ranks:
            rank.terminate()
        sys.exit(1)


if __name__ == "__main__":
    main()
