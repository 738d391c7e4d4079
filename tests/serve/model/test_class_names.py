import pytest

from serve import LowsightError
from serve.model.class_names import select_classes

NAMES = ["person", "car", "traffic light", "nuts, bolts", "B", "b", "X"]


@pytest.mark.parametrize(
    ("requested", "expected"),
    [
        ([], []),
        (["people"], ["person"]),
        ("Cars", ["car"]),
        (["person,car"], ["person", "car"]),
        (["people, traffic_lights,", "car"], ["person", "car", "traffic light"]),
        (["nuts, bolts"], ["nuts, bolts"]),
        (["b", "x"], ["b", "X"]),
    ],
)
def test_select_classes_ignores_case_plurals_and_separators(requested, expected):
    assert [
        name for name, is_selected in zip(NAMES, select_classes(requested, NAMES), strict=True) if is_selected
    ] == expected


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "no class ''. Choose from: person, car"),
        ("car,persno", "no class 'persno'. Did you mean 'person'"),
        ("people car", "Did you mean 'person,car'"),
        ("0", "class 0 is 'person'"),
        ("zebra", "no class 'zebra'. Choose from: person, car"),
    ],
)
def test_unknown_class_error_suggests_a_name(text, message):
    with pytest.raises(LowsightError, match=message):
        select_classes([text], NAMES)
