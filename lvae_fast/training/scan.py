"""The pass over a data set before training."""

import contextlib
import functools
import itertools
import zlib

from ..data import Fingerprint, Stream
from ..data.inputs import Chunk
from ..likelihoods.summary import Summary, merge
from ..models.core import Autoencoder
from ..ops.checks import BadValue
from .sources import ShuffledRows, Source


class DataScan:
    """Checks every value of a source, and gathers the statistics that the model still lacks.

    Attributes:
        rows, steps: of an epoch.
        digests: if `fingerprinted`, of every value of x, y, mask and size_factor.
        checksum: of the first rows, which is all that a checkpoint of format 1 knows of its data.
    """

    def __init__(
        self, model: Autoencoder, source: Source, name: str = "x", fingerprinted: bool = False
    ) -> None:
        self.model, wanted = model, model.unset_statistics() if name == "x" else []
        self.rows = self.checksum = 0
        found: dict[str, Summary] = {}
        start: dict[str, str] = {}
        fingerprint, error = Fingerprint(), None
        try:
            for chunk in source.chunks(lambda data: model.check_values(*data)):
                data, first_row = chunk
                found = merge(found, model.summarize(*data, first_row=first_row, parts=wanted))
                if fingerprinted:
                    _add(fingerprint, chunk, source)
                    start = start or fingerprint.digests()
                if fingerprinted and not self.rows and isinstance(source, ShuffledRows):
                    first = data.x[:64].detach().float().nan_to_num()
                    self.checksum = zlib.crc32(first.cpu().numpy().tobytes())
                self.rows += len(data.x)
        except (TypeError, ValueError) as found_error:  # one process's bad row must stop them all
            error = found_error
        shares = source.world.gather((error, source.count, self.rows, found))
        errors, steps, rows, summaries = zip(*shares, strict=True)
        for error in filter(None, errors):
            if name == "x" or isinstance(error, BadValue) or name in str(error):
                raise error
            raise type(error)(f"in {name}, {error}") from None
        self.rows, self.steps = sum(rows), max(steps)
        if not self.rows:
            raise ValueError(f"{name} has no rows")
        self.summaries = functools.reduce(merge, summaries)
        self.digests = _repeatable(source, fingerprint, start) if fingerprinted else {}

    def set_statistics(self) -> None:
        self.model.apply_statistics(self.summaries)


def _add(fingerprint: Fingerprint, chunk: Chunk, source: Source) -> None:
    fingerprint.add(chunk.data, None if isinstance(source.inputs, Stream) else chunk.first_row)


def _repeatable(source: Source, found: Fingerprint, start: dict[str, str]) -> dict[str, str]:
    """All processes' digests; "random" for data that differs at each reading, whatever the seed.

    `start` has the digests of this process's first chunk.
    """

    def read_again(chunks: int | None) -> Fingerprint:
        again = Fingerprint()
        with contextlib.closing(source.chunks()) as all_chunks:  # type: ignore[type-var]
            for chunk in itertools.islice(all_chunks, chunks):
                _add(again, chunk, source)
        return again

    def total(own: Fingerprint) -> dict[str, str]:
        return functools.reduce(Fingerprint.merged, source.world.gather(own)).digests()

    digests = total(found)
    if not source.inputs.may_vary or all(source.world.gather(read_again(1).digests() == start)):
        return digests
    return digests if total(read_again(None)) == digests else dict.fromkeys(digests, "random")
