"""Which lines of a long log are read. Most of its samples would be dropped by thinning in any case."""

GAUGE_RUN = 256  # lines, each of which is a sample
REQUEST_RUN = 2048  # where a batch is pieced together from the lines of many requests


class Skim:
    """One run of lines in every `stride` is read. Start-up lines and warnings are read wherever they are."""

    def __init__(self, least_read: int) -> None:
        """Up to twice that many are all read."""
        self._least_read, self.stride = least_read, 1
        self.num_skipped = 0
        self._num_seen = self._first = 0

    def expect(self, more: int, share_read: float) -> None:
        """With `more` lines of samples, that share of the file will have been seen."""
        while (self._num_seen + more) / share_read >= 2 * self.stride * self._least_read:
            self.stride *= 2

    def skips(self, run: int) -> bool:
        is_skipped = (self._num_seen - self._first) // run % self.stride > 0
        self._num_seen += 1
        self.num_skipped += is_skipped
        return is_skipped

    def begin_run(self) -> None:
        """So that a short life of the server is not passed over."""
        self._first = self._num_seen
