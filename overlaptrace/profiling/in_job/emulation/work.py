"""The handle that a stand-in group returns for a call."""

from collections.abc import Sequence
from datetime import timedelta

import torch
import torch.distributed as dist
from torch import Tensor


class Work(dist.Work):
    """As it stands, that of a call which is over."""

    def __init__(self, result: list[Tensor]) -> None:
        super().__init__()
        self._result = result

    def wait(self, timeout: timedelta | None = None) -> bool:
        return True

    def is_completed(self) -> bool:
        return True

    def get_future(self) -> torch.futures.Future[list[Tensor]]:
        future: torch.futures.Future[list[Tensor]] = torch.futures.Future()
        future.set_result(self._result)
        return future

    def result(self) -> list[Tensor]:
        return self._result

    def is_success(self) -> bool:
        return True

    def exception(self) -> None:
        return None

    def synchronize(self) -> None:
        self.wait()

    def block_current_stream(self) -> None:
        self.wait()


class Works(Work):
    """Several calls that were issued together."""

    def __init__(self, parts: Sequence[Work]) -> None:
        super().__init__([tensor for part in parts for tensor in part.result()])
        self._parts = parts

    def wait(self, timeout: timedelta | None = None) -> bool:
        return all(part.wait() for part in self._parts)

    def is_completed(self) -> bool:
        return all(part.is_completed() for part in self._parts)

    def get_future(self) -> torch.futures.Future[list[Tensor]]:
        if len(self._parts) == 1:
            return self._parts[0].get_future()
        self.wait()
        return super().get_future()
