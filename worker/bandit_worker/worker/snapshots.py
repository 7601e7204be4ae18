"""Stores a stage's state in one partition of the snapshots topic, and trims the log behind it.

A snapshot is whole, or holds only what changed since an earlier offset. A stage's state at an offset is
the same on every worker, so any workers' snapshots can be chained. One that has lost its partition may
still write an old snapshot, after the newer ones. So the topic is not compacted: readers take the chain
that reaches furthest, and only what that covers is deleted.
"""

from collections.abc import Iterator
from copy import deepcopy
from dataclasses import dataclass, field
from itertools import groupby
from typing import NamedTuple
from uuid import uuid4

import msgspec
import zstandard

from bandit_worker.core.errors import StateError
from bandit_worker.core.limits import MAX_KAFKA_VALUE_BYTES
from bandit_worker.log.ports import Fetch, Log, Partition, Writer
from bandit_worker.pipeline.formats.envelope import Format
from bandit_worker.pipeline.formats.fragments import Reassembly


class _Position(NamedTuple):
    needs_from: int
    """The first offset of the stage's input that is needed besides the snapshot."""
    reached: int
    """Further on only in version 1, whose join stored too little to go on without a replay."""


class _Piece(msgspec.Struct):
    snapshot_id: bytes
    position: _Position
    count: int
    """Of all the snapshot's pieces. 0 in a section that is not the last."""
    data: bytes
    index: int | None = None
    """A write that was thought lost may land after later ones. Version 1 did not say."""
    since: int | None = None
    """The snapshot holds what changed from this offset on. None if it is whole."""
    has_place: bool = True
    """Whether the pieces together hold a `_Content`, and not the stage's state alone."""
    section: int = 0
    """A large snapshot is written in several, between other work. Each holds a `_Content`."""


class _Content(msgspec.Struct, array_like=True):
    place: Reassembly
    state: bytes
    more: list[bytes] = []


def _from_version_1(piece: _Piece) -> None:
    piece.has_place = False


_PIECE = Format[_Piece]("stored state", _Piece, _from_version_1)


@dataclass
class _Snapshot:
    first_offset: int
    header: _Piece
    data: dict[tuple[int, int], bytes] = field(default_factory=dict)
    """Of each piece read, by section and index. They are empty unless it is being loaded."""

    def forget_data(self) -> None:
        self.data = dict.fromkeys(self.data, b"")

    def open(self) -> Iterator[_Content]:
        for _, places in groupby(sorted(self.data), key=lambda place: place[0]):
            data = zstandard.decompress(b"".join(map(self._take, places)))
            if self.header.has_place:
                yield msgspec.msgpack.decode(data, type=_Content)
            else:
                yield _Content(Reassembly(self.header.position.needs_from), data)

    def _take(self, place: tuple[int, int]) -> bytes:
        data, self.data[place] = self.data[place], b""
        return data


class Draft:
    """A snapshot that is being written. No reader takes it until its last section is there."""

    def __init__(self, place: Reassembly, since: int | None = None) -> None:
        self.place, self._since, self._id = deepcopy(place), since, uuid4().bytes
        self._sections = self._pieces = 0

    def write(
        self, writer: Writer, home: Partition, messages: list[bytes], is_last: bool = True
    ) -> list[_Piece]:
        """Makes one section durable."""
        content = _Content(self.place, messages[0], messages[1:])
        # A negative level skips entropy coding, which is slow and gains little on the join's hashes.
        data = zstandard.compress(msgspec.msgpack.encode(content), level=-1)
        chunks = [data[at : at + MAX_KAFKA_VALUE_BYTES] for at in range(0, len(data), MAX_KAFKA_VALUE_BYTES)]
        self._pieces += len(chunks)
        head = self._id, _Position(self.place.offset, self.place.offset), self._pieces if is_last else 0
        pieces = [
            _Piece(*head, chunk, index, self._since, section=self._sections)
            for index, chunk in enumerate(chunks)
        ]
        self._sections += 1
        for piece in pieces:
            writer.send(home, _PIECE.encode(piece))
        writer.flush()
        return pieces


class SnapshotStore:
    """Also follows the stage's input, since a snapshot includes the place in it."""

    def __init__(self, log: Log, home: Partition, stage_input: Partition) -> None:
        self._log, self._home, self._input = log, home, stage_input
        self._known: dict[bytes, _Snapshot] = {}
        self._read_to = self._saved_offset = self._kept_from = 0
        self._place = Reassembly()

    @property
    def offset(self) -> int:
        """The next in the stage's input."""
        return self._place.offset

    @property
    def unsaved(self) -> int:
        """How many records a restart would read again for want of a snapshot."""
        return max(self.offset - self._saved_offset, 0)

    def load(self) -> list[bytes]:
        """A snapshot's messages and its changes. Raises `StateError` unless the input goes on from them."""
        # In this order, since another worker may be trimming up to a snapshot that it just wrote.
        start = self._log.store.starts([self._input])[self._input]
        self._read(keeps_data=True)
        chain = self._chain()
        position = chain[-1].header.position if chain else _Position(0, 0)
        is_cut = position.reached and self._log.store.ends([self._input])[self._input] < position.reached
        if start > position.needs_from or is_cut:
            raise StateError(
                f"Records that the worker needs are gone from {self._input.topic} (partition "
                f"{self._input.partition}) or {self._home.topic}, so its counts cannot be exact. Nothing "
                "else may delete from the internal topics. Rebuild from the input under a new kafka.group."
            )
        states, self._saved_offset = list[bytes](), position.reached
        for stored in chain:
            for content in stored.open():
                self._place = content.place
                states += content.state, *content.more
        for stored in self._known.values():
            stored.forget_data()
        return states

    def messages(self, fetch: Fetch) -> Iterator[bytes]:
        """Those that the input's records complete. The records must run on from `offset` without a gap."""
        for records in fetch.chunks:
            if records.offsets[0] != self.offset or records.offsets[-1] != self.offset + len(records) - 1:
                raise StateError(
                    f"Records are missing from {fetch.partition.topic} after offset {self.offset}. It must "
                    "not be compacted. Rebuild the counts under a new kafka.group."
                )
            for index in range(len(records)):
                if (message := self._place.take(records.values[index])) is not None:
                    yield message

    def draft(self, is_whole: bool = True) -> Draft:
        """For the state as it is now. Unless whole, for its changes since the last save or load."""
        return Draft(self._place, None if is_whole else self._saved_offset)

    def save_section(self, draft: Draft, messages: list[bytes], is_last: bool) -> None:
        # 1. Make the snapshot durable.
        written = draft.write(self._log.writer, self._home, messages, is_last)
        if self._log.store.ends([self._home])[self._home] == self._read_to + len(written):
            for piece in written:  # nobody else has written, so there is no need to read these back
                self._note(self._read_to, piece, keeps_data=False)
        if not is_last:
            return
        self._saved_offset = draft.place.offset
        # 2. Find the furthest chain, which need not end with this one.
        self._read(keeps_data=False)
        if chain := self._chain():
            # 3. Delete what it makes needless. A further one may still be on its way: keep its pieces.
            base = chain[0]
            self._known = {
                name: each
                for name, each in self._known.items()
                if each is base or each.header.position > base.header.position
            }
            keep_from = min(each.first_offset for each in self._known.values())
            if keep_from > self._kept_from:
                self._log.store.trim(self._home, keep_from)
                self._kept_from = keep_from
            self._log.store.trim(self._input, chain[-1].header.position.needs_from)

    def _read(self, keeps_data: bool) -> None:
        # Until nothing is new, in case the snapshot being read was deleted in favour of a later one.
        while self._read_to < self._log.store.ends([self._home])[self._home]:
            before = self._read_to
            for record in self._log.store.read(self._home, before):
                self._note(record.offset, _PIECE.decode(record.value or b""), keeps_data)
            if self._read_to == before:
                self._read_to = self._log.store.starts([self._home])[self._home]

    def _note(self, offset: int, piece: _Piece, keeps_data: bool) -> None:
        data, piece.data, self._read_to = piece.data if keeps_data else b"", b"", offset + 1
        stored = self._known.setdefault(piece.snapshot_id, _Snapshot(offset, piece))
        stored.data[piece.section, len(stored.data) if piece.index is None else piece.index] = data
        stored.header.count = max(stored.header.count, piece.count)

    def _chain(self) -> list[_Snapshot]:
        complete = [each for each in self._known.values() if len(each.data) == each.header.count]
        # Of equals the first, so that two workers who trim at once keep the same one.
        whole = (each for each in complete if each.header.since is None)
        if (base := max(whole, key=lambda each: each.header.position, default=None)) is None:
            return []
        chain = [base]
        # Changes from one offset to another bring up to date any state between the two.
        changes = [(each.header.since, each) for each in complete if each.header.since is not None]
        for since, each in sorted(changes, key=lambda change: change[0]):
            if since <= chain[-1].header.position.needs_from < each.header.position.reached:
                chain.append(each)
        return chain
