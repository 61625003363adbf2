"""The copies that take saved tensors to the host and back. Each runs beside one FSDP group's Layer."""

from collections import defaultdict
from collections.abc import Iterable

from shardplan.step.ir import Body, Buffer, Category, StartHostCopy, WaitHostCopy


class Offloading:
    """For one chunk. The lowering calls it between Layers, forward and then backward."""

    def __init__(self, bytes_per_second: float) -> None:
        # A small model that only proves a plan's values may offload on a cluster with no such link.
        self._seconds_per_byte = 1 / bytes_per_second if bytes_per_second else 0.0
        self._waiting = defaultdict[int, list[Buffer]](list)
        self._leaving: list[Buffer] = []
        self._away: dict[int, list[Buffer]] = {}
        self._returning: dict[int, list[Buffer]] = {}
        self.back: dict[Buffer, Buffer] = {}
        """By forward's buffer, the one in which backward has it."""

    def add(self, buffers: Iterable[Buffer], group: int) -> None:
        """Those that have been saved by the end of this group's forward then leave."""
        self._waiting[group] += buffers

    def after_forward(self, group: int) -> Body:
        body = self.wait()
        due = (
            buffer for each in sorted(self._waiting) if each <= group for buffer in self._waiting.pop(each)
        )
        if saved := [buffer for buffer in due if buffer.category is Category.ACTIVATIONS and buffer.nbytes]:
            self._leaving = self._away[group] = saved
            body.append(StartHostCopy(self._seconds(saved), group, to_host=True, reads=saved))
        return body

    def wait(self) -> Body:
        """The device's buffers are held until they have been copied."""
        leaving, self._leaving = self._leaving, []
        return [WaitHostCopy(reads=leaving)] if leaving else []

    def before_backward(self, group: int, following: int) -> Body:
        """`following` is the group whose backward comes next, or -1."""
        body = self._fetch(group)
        if group in self._returning:
            body.append(WaitHostCopy(reads=self._returning.pop(group)))
        return body + self._fetch(following)

    def _fetch(self, group: int) -> Body:
        if not (away := self._away.pop(group, None)):
            return []
        self._returning[group] = copies = [Buffer(buffer.nbytes, Category.ACTIVATIONS) for buffer in away]
        self.back.update(zip(away, copies, strict=True))
        return [StartHostCopy(self._seconds(copies), group, to_host=False, writes=copies)]

    def _seconds(self, buffers: Iterable[Buffer]) -> float:
        return self._seconds_per_byte * sum(buffer.nbytes for buffer in buffers)
