"""The promises, in order of rank. Each is judged by what hosts really hold and what was really committed."""

from tests.faults.promises.capacity import NothingIsSoldTwice
from tests.faults.promises.durability import AcknowledgedChangesSurvive
from tests.faults.promises.explanation import EveryAnswerIsExplained
from tests.faults.promises.isolation import OnlyWhatIsEnforcedIsClaimed
from tests.faults.promises.leaks import NothingLeaks
from tests.faults.promises.punctuality import BookingsStartOnTime
from tests.faults.promises.quiet import NothingIsPolled
from tests.faults.promises.readiness import StepsKeepTheirOrder
from tests.faults.promises.work import NoWorkIsLostBySurprise

PROMISES = (
    NothingIsSoldTwice,
    BookingsStartOnTime,
    StepsKeepTheirOrder,
    NoWorkIsLostBySurprise,
    AcknowledgedChangesSurvive,
    NothingLeaks,
    EveryAnswerIsExplained,
    OnlyWhatIsEnforcedIsClaimed,
    NothingIsPolled,
)
