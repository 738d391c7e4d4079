import pytest

from pipeline.config import load_settings
from serve import LowsightError
from train.recipes import RECIPES, TABLES, resolve_config


@pytest.fixture
def load_config(tmp_path):
    def parse_config(text, encoding="utf-8", **options):
        (tmp_path / "config.yaml").write_bytes(text.encode(encoding))
        return resolve_config(load_settings(tmp_path / "config.yaml", **options))

    return parse_config


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_options_win_over_the_file_and_the_file_over_the_recipe(load_config, tmp_path, encoding):
    text = "data: frames\r\nrecipe: paper\r\nepochs: 3\r\nbox_loss: {aspect: no}\r\noptimiser: {lr: 1e-3}"
    config = load_config(text, encoding, epochs=7, seed=None)
    assert (config.epochs, config.box_loss.aspect, config.box_loss.knee, config.optimiser.lr) == (7, False, 0.3, 0.001)
    assert config.data == [tmp_path / "frames"]


def test_all_validation_errors_are_reported_together(load_config):
    with pytest.raises(LowsightError) as error:
        load_config("data: x\nepoch: 3\nbatch: 0\nbox_loss: {kne: 1}")
    assert all(text in str(error.value) for text in ("epoch: unknown key", "box_loss.kne: unknown key", "batch: "))


def test_union_type_setting_reports_one_error(load_config):
    with pytest.raises(LowsightError) as error:
        load_config("data: x\nepochs: 0\noptimiser: {lr: -1}\ntuned_share: 60%")
    assert sorted(str(error.value).splitlines()[1:]) == [
        "  epochs: Input should be greater than or equal to 1, or 'auto'",
        "  optimiser.lr: Input should be greater than 0, or 'auto' or 'stock'",
        "  tuned_share: Input should be a valid number, or 'auto'",
    ]


@pytest.mark.parametrize(
    ("text", "message"), [("epochs: 1\nepochs: 2", "epochs is set twice"), ("- a", "should hold"), ("a: [", "line 1")]
)
def test_a_malformed_file_is_explained(load_config, text, message):
    with pytest.raises(LowsightError, match=message):
        load_config(text)


def test_class_names_stay_as_typed(load_config):
    assert load_config("data: x\nclasses: {no: other, 007: null}").classes == {"no": "other", "007": None}


def test_every_recipe_is_valid_and_those_of_a_table_differ():
    configs = {
        name: resolve_config({"data": "x", "recipe": name}).model_dump_json(exclude={"recipe"}) for name in RECIPES
    }
    for names in TABLES.values():
        assert len({configs[name] for name in names}) == len(names)
