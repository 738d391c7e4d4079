import json
import unicodedata

import pytest
from pydantic import ValidationError

from serve.apps.watch.alerts.home_assistant import build_discovery_messages
from serve.apps.watch.config import WatchConfig

NAMES = ["ประตู", "दरवाज़ा", "கதவு", unicodedata.normalize("NFD", "café"), "درب\u200cها", "ශ්\u200dරී", "gate 1.2-b"]


def validate_config(name, **settings):
    camera = {"url": "0", "zones": {name: {"polygon": [[0, 0], [1, 0], [1, 1]]}}}
    return WatchConfig.model_validate({"model": "model", "cameras": {name: camera}, **settings})


@pytest.mark.parametrize("name", NAMES)
def test_name_in_any_script_reaches_mqtt_topics_unchanged(name):
    messages = build_discovery_messages("lowsight", "client", validate_config(name).cameras)
    assert all(topic.isascii() for topic in messages)
    assert f"lowsight/{name}/zones/{name}" in [json.loads(payload).get("state_topic") for payload in messages.values()]


def test_topic_prefix_may_hold_combining_marks():
    assert validate_config("gate", notify={"mqtt": "mqtt://127.0.0.1/ประตู"}).notify.mqtt.url.endswith("/ประตู")


@pytest.mark.parametrize("name", ["", "\u0e39a", "a/b", "a+", "a#", 'a"b', "a\n", "..", "a\u202eb", "ตู" * 26])
def test_name_that_is_unsafe_in_a_path_topic_or_metric_label_is_rejected(name):
    with pytest.raises(ValidationError, match="a name has up to 50"):
        validate_config(name)
