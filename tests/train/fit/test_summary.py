"""The sentences that a run's report is made of."""

from serve.model.card import HeadResult
from train.data.dataset import Dataset
from train.fit.summary import describe_outcome
from train.history import ClassResult, ValidationResult
from train.recipes import resolve_config
from train.reports.advice import suggest_next_labels
from train.scoring.significance import Difference


def test_a_verdict_that_the_unweighted_scores_contradict_is_explained():
    validation = ValidationResult.model_construct(
        head="nms",
        heads={"nms": HeadResult(map50=0.4)},
        untuned={"nms": HeadResult(map50=0.7)},
        gain=Difference(gain=0.2, interval=(0.1, 0.3)),
        got_worse=False,
    )
    assert "classes with few boxes" in describe_outcome(validation, False)


def test_a_class_that_is_never_reported_is_missed_and_has_no_false_boxes():
    never = ClassResult.model_construct(boxes=30, map50=0.1, precision=0.0, recall=0.0, confused_with=None)
    validation = ValidationResult.model_construct(by_class={"bus": never}, by_size={}, by_contrast={})
    assert "misses 100% of bus" in suggest_next_labels(validation, Dataset([], []), resolve_config({"data": "."}))[0]
