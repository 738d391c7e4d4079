"""events.html."""

from collections import Counter
from collections.abc import Sequence

from serve.base.templates import load_template
from serve.events.event import Event

EVENTS_PAGE = "events.html"
REASON_DESCRIPTIONS = {
    "stationary": "the same stationary object as an earlier event",
    "ignore": "inside an ignore polygon",
    "conf": "most scores were under conf",
    "single_detection": "detected once, on pixels that had not changed",
    "min_seconds": "in the zone for less than min_seconds",
}


def render_report(events: Sequence[Event], order: str = "in order of arrival") -> str:
    """Return the page for `events`, with the suppressed ones in a second section. `order` describes their order."""
    reported = [event for event in events if not event.reason]
    return load_template(__package__, EVENTS_PAGE).render(
        events=reported,
        suppressed=[event for event in events if event.reason],
        counts=Counter(event.label or event.title for event in reported).most_common(),
        order=order,
        reasons=REASON_DESCRIPTIONS,
    )
