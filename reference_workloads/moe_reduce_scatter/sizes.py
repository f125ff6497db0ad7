"""The sizes of the layer and of its buffers, and which of them can run."""

from dataclasses import dataclass


@dataclass(frozen=True)
class MoEShape:
    """Sizes of the whole layer, before it is divided among the ranks."""

    hidden: int
    ffn: int
    experts: int
    top_k: int = 1

    def check(self, ranks: int) -> None:
        for name, value in vars(self).items():
            if value < 1:
                raise ValueError(f"{name} must be at least 1, not {value}")
        if self.top_k > self.experts:
            raise ValueError(f"top_k={self.top_k} is more than the {self.experts} experts")
        check_divides("hidden", self.hidden, ranks)
        check_divides("experts", self.experts, ranks)


def check_divides(name: str, value: int, ranks: int) -> None:
    if value < 1 or value % ranks:
        raise ValueError(f"{name}={value} must be a positive multiple of the {ranks} ranks")


def check_buffers(buffer_bytes: int, timeout_s: float) -> None:
    """Raise ValueError for a size or a time limit that `PeerCollectives` cannot use."""
    if buffer_bytes < 0:
        raise ValueError(f"buffer_bytes must be 0 or more, not {buffer_bytes}")
    if not 0 < timeout_s <= 86400:
        raise ValueError(f"timeout_s must be above 0 and at most a day, not {timeout_s}")
