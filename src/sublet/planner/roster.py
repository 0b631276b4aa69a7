"""Which queue each lease is in: the pool's own, that of a booking which it is inside, or a lender's."""

from sublet.model.errors import Refused
from sublet.model.lease import Request
from sublet.planner.calendar import Calendar
from sublet.planner.entry import Entry
from sublet.planner.queue import Queue
from sublet.planner.rooms import Room


class Roster:
    def __init__(self, calendar: Calendar) -> None:
        self.queue = Queue(calendar)
        self.rooms: dict[int, Room] = {}
        self.queue_of: dict[int, Queue] = {}

    def find(self, lease: int) -> tuple[Queue, Entry]:
        queue = self.queue_of[lease]
        return queue, queue.calendar.entries[lease]

    def queue_for(self, request: Request) -> Queue:
        within = request.within
        if within is None:
            return self.queue
        if within not in self.queue_of:
            raise Refused(f"Lease {within}, inside which it was to run, is over.")
        return self.rooms.get(within) or Room(self.queue.calendar, self.find(within)[1])

    def enter(self, queue: Queue, entry: Entry) -> None:
        queue.calendar.entries[entry.id] = entry
        self.queue_of[entry.id] = queue
        if isinstance(queue, Room) and entry.request.within is not None:
            self.rooms[entry.request.within] = queue
