"""What torch.distributed's NCCL back end does on the host for a collective or a transfer."""

from collections import Counter
from contextlib import contextmanager

_ELEMENT_BYTES = 2
_LONGEST_LIST = 30
# The operator, the `Collective name` and the range of each collective.
_NAMES = {
    "all_reduce": ("c10d::allreduce_", "allreduce", "nccl:all_reduce"),
    "all_gather": ("c10d::_allgather_base_", "_allgather_base", "nccl:_all_gather_base"),
    "reduce_scatter": (
        "c10d::_reduce_scatter_base_",
        "_reduce_scatter_base",
        "nccl:_reduce_scatter_base",
    ),
}


class ProcessGroup:
    def __init__(self, host, group):
        self.host, self.group = host, group
        if group not in host.groups:
            host.groups.append(group)
        self._streams, self._issued = {}, Counter()
        shown = [str(rank) for rank in group.ranks[:_LONGEST_LIST]]
        self._ranks = f"[{', '.join(shown)}{', ...' * (len(group.ranks) > _LONGEST_LIST)}]"

    def collective(self, kind, size, async_op=False):
        """Returns the event to wait for, if `async_op`. Otherwise it uses the current stream."""
        host, (op, name, label) = self.host, _NAMES[kind]
        shard = size // len(self.group.ranks)
        sizes = (
            shard if kind == "all_gather" else size,
            shard if kind == "reduce_scatter" else size,
        )
        args = self._args(name, *sizes, "collective")
        with self._operator(op, args), self._on("collective" if async_op else None):
            with host.range(label):
                host.work(15)
                host.collective(kind, self.group, size, args)
            return host.record() if async_op else None

    def transfer(self, kind, peer, size):
        """`isend` or `irecv`, on the stream of that pair of ranks. Returns the event."""
        host, args = self.host, self._transfer_args(kind, peer, size)
        with self._operator(_transfer_op(kind), args), self._on(peer):
            with host.range(self._transfer_label(kind, peer)):
                host.work(15)
                ends = {"sends" if kind == "send" else "receives": [(peer, size)]}
                host.send_recv(self.group, **ends, args=args, batched=False)
            return host.record()

    def batch(self, transfers):
        """`batch_isend_irecv`: one kernel for all, with no arguments of its own."""
        host, ends = self.host, {"send": [], "recv": []}
        for kind, peer, size in transfers:
            ends[kind].append((peer, size))
            args = self._transfer_args(kind, peer, size)
            with self._operator(_transfer_op(kind), args):
                host.work(10)
        with self._on("collective"):
            with host.range("nccl:coalesced"):
                host.work(15)
                host.send_recv(self.group, ends["send"], ends["recv"])
            return host.record()

    @contextmanager
    def _operator(self, name, args):
        self.host.work(10)
        with self.host.op(name):
            self.host.work(8)
            with self.host.op("record_param_comms", args):
                self.host.work(3)
                yield
                self.host.work(3)

    @contextmanager
    def _on(self, key):
        """The group's own stream for `key`, after the work so far on the current one."""
        host = self.host
        if key is None:
            yield
            return
        if key not in self._streams:
            self._streams[key] = host.new_stream()
        inputs_ready = host.record()
        with host.on_stream(self._streams[key]):
            host.wait(inputs_ready)
            yield

    def _transfer_label(self, kind, peer):
        own, other = map(self.group.ranks.index, (self.host.rank, peer))
        return f"nccl:{kind} {own}{'->' if kind == 'send' else '<-'}{other}"

    def _transfer_args(self, kind, peer, size):
        args = self._args(kind, size, size, "transfer")
        return args | {"Dst Rank" if kind == "send" else "Src Rank": peer}

    def _args(self, name, size_in, size_out, counter):
        """A group counts its collectives, and apart from those its transfers with all peers."""
        self._issued[counter] += 1
        return {
            "Collective name": name,
            "In msg nelems": size_in // _ELEMENT_BYTES,
            "Out msg nelems": size_out // _ELEMENT_BYTES,
            "Group size": len(self.group.ranks),
            "dtype": "BFloat16",
            "In split size": "[]",
            "Out split size": "[]",
            "Process Group Name": self.group.name,
            "Process Group Description": self.group.description,
            "Process Group Ranks": self._ranks,
            "Seq": self._issued[counter],
        }


def _transfer_op(kind):
    return "c10d::send" if kind == "send" else "c10d::recv_"
