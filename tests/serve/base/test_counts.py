from collections import Counter

import pytest

from serve.base.counts import format_class_counts, format_count
from serve.base.templates import load_template
from serve.sinks.summary import SourceSummary


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ((0, "problem"), "0 problems"),
        ((1, "problem"), "1 problem"),
        ((1200, "problem"), "1,200 problems"),
        ((1, "box is", "boxes are"), "1 box is"),
        ((2, "box is", "boxes are"), "2 boxes are"),
    ],
)
def test_noun_agrees_with_count(arguments, expected):
    assert format_count(*arguments) == expected


def test_class_names_are_not_inflected():
    counts = Counter({"person": 22, "鱼": 1})
    assert format_class_counts({}) == ""
    assert format_class_counts(counts) == format_class_counts(counts.most_common()) == "person: 22, 鱼: 1"


def test_template_filters_escape_class_names():
    environment = load_template("serve.apps.demo", "status.html").environment
    template = environment.from_string("{{ 1 | format_count('event') }}; {{ counts | format_class_counts }}")
    assert template.render(counts={"<b>": 2}) == "1 event; &lt;b&gt;: 2"


def test_source_summary_uses_singular_nouns():
    summary = str(SourceSummary("a.mp4", frames=1, detections=1, skipped=1))
    assert "1 detection in 1 frame," in summary
    assert summary.endswith("1 still frame")
