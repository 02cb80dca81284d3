"""A hub for one job, which records everything that it and each party receive."""

import json
import re
import socket
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress

import allhands
import numpy as np
from support import COMMAND, PATIENCE, started


class Relay:
    """Passes one party's connections on to the hub, and keeps the bytes of each direction."""

    def __init__(self, hub):
        self.to_hub, self.to_party = [], []
        self._hub, self._sockets = hub, []
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.address = f"127.0.0.1:{self._listener.getsockname()[1]}"
        self._threads = ThreadPoolExecutor(32)
        self._accepting = self._threads.submit(self._accept)

    def _accept(self):
        while True:
            party = self._listener.accept()[0]
            hub = socket.create_connection(self._hub)
            self._sockets += party, hub
            self._threads.submit(self._copy, party, hub, self.to_hub)
            self._threads.submit(self._copy, hub, party, self.to_party)

    @staticmethod
    def _copy(source, target, streams):
        streams.append(stream := bytearray())
        target.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        with suppress(OSError):
            while data := source.recv(1 << 20):
                stream += data
                target.sendall(data)
        target.shutdown(socket.SHUT_RDWR)

    def close(self):
        self._listener.shutdown(socket.SHUT_RDWR)
        self._accepting.exception()
        for it in self._sockets:
            with suppress(OSError):
                it.shutdown(socket.SHUT_RDWR)
        self._threads.shutdown()
        for it in self._listener, *self._sockets:
            it.close()


class Job:
    def __init__(self, folder, relays, is_masked):
        self._folder, self._relays, self._is_masked = folder, relays, is_masked
        self.size = len(relays)

    def settings(self, rank):
        return {
            "federated_server_address": self._relays[rank].address,
            "federated_world_size": self.size,
            "federated_rank": rank,
            "federated_transcript_path": self._folder / f"{rank}.jsonl",
            "federated_trust_server": not self._is_masked,
        }

    def variables(self, rank):
        return {
            name.upper(): int(it) if isinstance(it, bool) else it
            for name, it in self.settings(rank).items()
        }

    def on_threads(self, work, **settings):
        """Each party's result. An exception on any party fails the test."""

        def party(rank):
            ours = self.settings(rank) | settings
            with allhands.join(call_timeout=PATIENCE, **ours) as comm:
                return work(comm)

        with ThreadPoolExecutor(self.size) as pool:
            parties = [pool.submit(party, rank) for rank in range(self.size)]
        # The others' errors only say that the first party to fail has aborted.
        for outcome in parties:
            if not isinstance(outcome.exception(), allhands.AbortedError):
                outcome.result()
        return [outcome.result() for outcome in parties]

    def transcript(self, rank, kind=None):
        """The call and the bytes of each line, or of each line of one kind."""
        with (self._folder / f"{rank}.jsonl").open() as file:
            lines = [it for it in map(json.loads, file) if kind in (None, it["kind"])]
        return [(it["call"], bytes.fromhex(it["hex"])) for it in lines]

    def sums(self):
        """The result of every sum, on every party."""
        results = (self.transcript(rank, "result") for rank in range(self.size))
        return [data for ours in results for call, data in ours if ", Sum" in call]

    def seen_by_hub(self):
        streams = [it for relay in self._relays for it in relay.to_hub]
        return [body for it in streams for body in _bodies(it, _PREFACE)]

    def sent_by_hub(self, rank):
        return [body for it in self._relays[rank].to_party for body in _bodies(it, 0)]

    def seen_by_party(self, rank):
        return self.sent_by_hub(rank) + [data for _, data in self.transcript(rank)]

    def float_inputs(self, rank):
        """What a party has put into sums of floats, as the hub reads it if masking is off."""
        streams = self._relays[rank].to_hub
        bodies = (body for it in streams for body in _bodies(it, _PREFACE)[1:])
        # gRPC puts a flag and a length before each message.
        requests = (_fields(it[5:][: int.from_bytes(it[1:5])]) for it in bodies)
        # These are the numbers of `AllreduceRequest` in federated.proto.
        return [it[3] for it in requests if it.get(4) in (1, 2) and it.get(5) == 2]


@contextmanager
def job(folder, size=3, is_masked=True, options=()):
    folder.mkdir(exist_ok=True)
    command = [*COMMAND, "hub", "-n", size, "--listen", "127.0.0.1:0", *options]
    with started(*command) as hub, ExitStack() as stack:
        lines = (re.search(r"127\.0\.0\.1:(\d+)", line) for line in hub.stdout)
        port = int(next(filter(None, lines))[1])
        relays = [Relay(("127.0.0.1", port)) for _ in range(size)]
        for relay in relays:
            stack.callback(relay.close)
        yield Job(folder, relays, is_masked)


_PREFACE = 24


def _bodies(connection, start):
    """All frames of an HTTP/2 connection that are not DATA, and then the joined DATA of each stream."""
    others, bodies = bytearray(), defaultdict(bytearray)
    while start + 9 <= len(connection):
        head, start = bytes(connection[start : start + 9]), start + 9
        end = start + int.from_bytes(head[:3])
        (others if head[3] else bodies[head[5:]]).extend(connection[start:end])
        start = end
    return [others, *bodies.values()]


def _fields(message):
    """The integers and the bytes of a protobuf message, by their field numbers."""
    fields, at = {}, 0

    def integer():
        nonlocal at
        start = at
        while message[at] > 127:
            at += 1
        at += 1
        return sum((it & 127) << 7 * n for n, it in enumerate(message[start:at]))

    while at < len(message):
        key = integer()
        # The low bits of the key say how the value is encoded.
        value = {1: 8, 5: 4}.get(key & 7) or integer()
        if key & 7:
            value, at = bytes(message[at : at + value]), at + value
        fields[key >> 3] = value
    return fields


def _fingerprints(data, words):
    """A hash of each run of `words` words of 8 bytes, unless two of the words could recur by chance.

    Zeros, small integers and round floats could. Their four middle bytes are zero.
    """
    data = np.frombuffer(data, np.uint64, len(data) // 8)
    count = max(0, len(data) - words + 1)
    hashes, plain = np.zeros(count, np.uint64), np.zeros(count, np.uint8)
    for start in range(words):
        part = data[start : start + count]
        hashes = (hashes ^ hashes >> 29 ^ part) * np.uint64(0x9E3779B97F4A7C15)
        plain += (part & np.uint64(0xFFFF_FFFF_0000)) == 0
    return hashes[plain < min(words, 2)]


def pieces(buffers, words=4):
    """Stands for the aligned pieces of these buffers that could not recur by chance."""
    return np.unique(np.concatenate([_fingerprints(it, words) for it in buffers]))


def count_found(wanted, buffers, words=4):
    """How many of these `pieces` occur in the buffers, at any offset."""
    data, found = memoryview(b"between two buffers".join(buffers)), []
    # This table rules out most hashes quickly.
    may_match = np.zeros(1 << 24, bool)
    may_match[wanted >> 40] = True
    for offset in range(8):
        hashes = _fingerprints(data[offset:], words)
        found.append(hashes[may_match[hashes >> 40]])
    return len(np.intersect1d(wanted, np.concatenate(found)))


def leaks(job, inputs, other_sums=()):
    """Says who in `job` has received what they should not. `inputs` has each party's inputs to sums.

    If the inputs are from another run of the job, `other_sums` has that run's results.
    """
    ranks, found = range(job.size), set()
    inputs, sums = list(map(pieces, inputs)), pieces(job.sums())
    if count_found(np.concatenate(inputs), job.seen_by_hub()):
        found.add("the hub has inputs")
    if count_found(sums, [it for rank in ranks for it in job.sent_by_hub(rank)]):
        found.add("the hub has results")
    # Where all other parties add zeros, the sum rightly equals one party's input.
    secret = np.setdiff1d(np.concatenate(inputs), pieces([*job.sums(), *other_sums]))
    for rank in ranks:
        theirs = np.setdiff1d(secret, inputs[rank])
        assert len(theirs) > 1000
        if count_found(theirs, job.seen_by_party(rank)):
            found.add(f"party {rank} has inputs")
    return found
