"""Implements `Storage` in a GPU's memory."""

import contextlib
from collections.abc import Iterator

from graphdsl.backends.cuda.runtime.driver import Driver, Memory, Stream
from graphdsl.backends.interface import Rows
from graphdsl.ir.tensor import Array


class CudaStorage:
    """See `Storage` for the meaning of each method. Rows cross the bus packed, in one transfer."""

    def __init__(self, driver: Driver) -> None:
        self._driver, self._stream = driver, driver.create_stream()

    def allocate(self, size: int) -> Memory:
        return self._driver.allocate(size)

    def write(self, target: Rows, array: Array) -> None:
        packed = self._packed(target)
        with self._waiting() as stream:
            stream.upload(packed.block.address, array)
            if packed is not target:
                _copy(stream, target, packed)

    def read(self, array: Array, source: Rows) -> None:
        packed = self._packed(source)
        with self._waiting() as stream:
            if packed is not source:
                _copy(stream, packed, source)
            stream.download(array, packed.block.address)

    def copy(self, target: Rows, source: Rows) -> None:
        with self._waiting() as stream:
            _copy(stream, target, source)

    def _packed(self, rows: Rows) -> Rows:
        """Return the rows if they have no gaps, or else new memory for them without any."""
        if rows.count == 1 or rows.pitch == rows.width:
            return rows
        return rows._replace(block=self.allocate(rows.count * rows.width), pitch=rows.width)

    @contextlib.contextmanager
    def _waiting(self) -> Iterator[Stream]:
        with self._driver.current():
            self._stream.begin(())  # This raises inside a stream capture.
            try:
                yield self._stream
            finally:
                self._stream.synchronize()
                self._stream.end()


def _copy(stream: Stream, target: Rows, source: Rows) -> None:
    places = target.block.address, target.pitch, source.block.address, source.pitch
    stream.copy_rows(*places, source.width, source.count)
