from pathlib import Path

import pytest

from serve.base.errors import LowsightError
from serve.base.yaml_files import MAX_YAML_BYTES, MAX_YAML_DEPTH, parse_yaml, read_yaml

PATH = Path("settings.yaml")


def chain_anchors(first, template, count):
    """Return a document of `count` anchors, each of which refers to the previous one as `template` says."""
    rows = [f"x{index}: &x{index} {template.replace('*', f'*x{index - 1}')}" for index in range(1, count)]
    return "\n".join([f"x0: &x0 {first}", *rows])


INVALID_DOCUMENTS = {
    "flow nesting": ("a: " + "[" * 1000 + "]" * 1000, "deeper than 50 levels, at line 1"),
    "block nesting": ("- " * 1000 + "a", "deeper than 50 levels"),
    "alias nesting": (chain_anchors("[a]", "[*]", 1000), "deeper than 50 levels"),
    "recursive alias": ("a: &a [*a]", "deeper than 50 levels"),
    "recursive merge": ("a: &a {<<: *a}", "deeper than 50 levels"),
    "alias expansion": (chain_anchors("[a]", "[*, *, *, *, *, *, *, *]", 12), "1 MB with its aliases expanded"),
    "merge expansion": (chain_anchors("{a: 1}", "{<<: [*, *, *, *, *, *]}", 12), "1 MB with its aliases expanded"),
    "repeated long scalar": (chain_anchors("a" * 2000, f"[{'*, ' * 1000}]", 2), "1 MB with its aliases expanded"),
    "large file": ("#" * (MAX_YAML_BYTES + 1), "over the limit of 1 MB"),
    "duplicate key": ("a: 1\na: 2", "a is set twice"),
    "duplicate key with another list": ("a: [x, y]\na: [y, x]", "a is set twice, to different values"),
    "template placeholder": ("a: {{ name }}", "a key must be a string"),
    "merged scalar": ("a: {<<: 1}", "for merging"),
    "escape out of range": (r'a: "\UFFFFFFFF"', "not valid YAML"),
    "Windows path with \\U": (r'path: "C:\Users\me"', "Use single quotes"),
    "Windows path with an unknown escape": (r'path: "D:\data"', "Use single quotes"),
    "two documents": ("a: 1\n---\na: 2", "single document"),
}


@pytest.mark.parametrize("scalars_as_strings", [False, True])
@pytest.mark.parametrize("case", INVALID_DOCUMENTS)
def test_invalid_document_is_rejected_with_its_path_and_cause(case, scalars_as_strings):
    content, expected = INVALID_DOCUMENTS[case]
    with pytest.raises(LowsightError, match=f"(?s)^settings.yaml.*{expected}"):
        parse_yaml(content, PATH, scalars_as_strings=scalars_as_strings)


@pytest.mark.parametrize(
    "value", ["0x_", "9" * 5000, "!!bool maybe", "!!int ''", "!!timestamp soon", "!!map [a]", "!!python/name:int ''"]
)
def test_unconvertible_value_is_rejected_with_its_line(value):
    with pytest.raises(LowsightError, match=r"(?s)settings\.yaml is not valid YAML.*line 2"):
        parse_yaml(f"a: 1\nb: {value}", PATH)


@pytest.mark.parametrize("scalars_as_strings", [False, True])
def test_key_repeated_with_an_equal_value_is_accepted(scalars_as_strings):
    content = "val: x\nnames: [car, bus]\nval: 'x'\nnames:\n- car\n- bus"
    assert parse_yaml(content, PATH, scalars_as_strings=scalars_as_strings) == {"val": "x", "names": ["car", "bus"]}


def test_nesting_at_the_limit_is_accepted():
    content = "[" * MAX_YAML_DEPTH + "]" * MAX_YAML_DEPTH
    assert str(parse_yaml(content, PATH)) == content


@pytest.mark.parametrize("scalars_as_strings", [False, True])
def test_explicit_keys_override_merged_keys_in_merge_order(scalars_as_strings):
    content = "a: &a {x: a, y: a}\nb: &b {<<: *a, y: b, z: b}\nc: {z: c, <<: [*b, *a]}"
    document = parse_yaml(content, PATH, scalars_as_strings=scalars_as_strings)
    assert document["b"] == {"x": "a", "y": "b", "z": "b"}
    assert document["c"] == {"x": "a", "y": "b", "z": "c"}


def test_keys_and_dates_stay_strings(tmp_path):
    (tmp_path / PATH).write_text("no: 2027-01-31\n007: 2027-13-01\nepochs: 3", "utf-16")
    assert read_yaml(tmp_path / PATH) == {"no": "2027-01-31", "007": "2027-13-01", "epochs": 3}


def test_scalars_as_strings_ignores_types_and_tags():
    document = parse_yaml("names: !!python/tuple [no, 007, null]\rtest:", PATH, scalars_as_strings=True)
    assert document == {"names": ["no", "007", "null"], "test": ""}


def test_syntax_error_does_not_quote_the_line():
    with pytest.raises(LowsightError, match="line 1") as caught:
        parse_yaml("webhook: [secret-token", PATH)
    assert "secret-token" not in str(caught.value)
