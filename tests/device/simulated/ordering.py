"""A model of NCCL's ordering, which tells whether the calls that ranks logged could deadlock.

NCCL runs a group's calls one after another, on one stream. Calls on different groups may overlap, but nothing promises
that they do. So the model takes the worst case: a rank finishes each call, on whatever group, before it starts the
next. Calls that complete like that complete under any more generous schedule.

- A collective completes once it is the current call of every rank of its group, with the same dtype and size.
- The transfers of a batch run side by side. Each completes once it is in the current batch at both of its ends.
- A group connects in its first call, so all its ranks must be at their first call together.
"""

from typing import NamedTuple


class Group(NamedTuple):
    name: str
    ranks: tuple[int, ...]


class Collective(NamedTuple):
    group: Group
    description: str


class Message(NamedTuple):
    """The ends are ranks of the world."""

    source: int
    target: int
    size: int


class Batch(NamedTuple):
    group: Group
    messages: tuple[Message, ...]


def find_deadlock(logs):
    """`logs` holds each rank's calls in order. Returns where each rank gets stuck, or None if all finish."""
    queues = [list(_with_connections(log)) for log in logs]
    while any(queues):
        progress = [_advance(queues, rank) for rank, queue in enumerate(queues) if queue]
        if not any(progress):
            return "\n".join(f"rank {rank} waits in {queue[0]}" for rank, queue in enumerate(queues) if queue)
    return None


def _with_connections(log):
    connected = set()
    for call in log:
        if call.group not in connected:
            connected.add(call.group)
            yield Collective(call.group, "connect")
        yield call


def _advance(queues, rank):
    """Completes what it can of a rank's current call, and says whether that was anything."""
    if not queues[rank]:
        return False
    call = queues[rank][0]
    if isinstance(call, Collective):
        if any(queues[member][:1] != [call] for member in call.group.ranks):
            return False
        for member in call.group.ranks:
            del queues[member][0]
        return True
    for message in call.messages:
        ends = queues[message.source], queues[message.target]
        if all(_is_next(message, call.group, queue) for queue in ends):
            for queue in ends:
                _complete(message, queue)
            return True
    return False


def _is_next(message, group, queue):
    """Messages from one rank to another pair up in order: there are no tags."""
    if not queue or not isinstance(queue[0], Batch) or queue[0].group != group:
        return False
    way = message.source, message.target
    same_way = [other for other in queue[0].messages if (other.source, other.target) == way]
    return same_way[:1] == [message]


def _complete(message, queue):
    remaining = list(queue[0].messages)
    remaining.remove(message)
    if remaining:
        queue[0] = queue[0]._replace(messages=tuple(remaining))
    else:
        del queue[0]
