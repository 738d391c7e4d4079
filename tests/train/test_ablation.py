import pytest
from commands import read_json

from pipeline.ablate import ablate
from train.recipes import TABLES, resolve_config


def flatten_settings(recipe):
    settings = resolve_config({"data": "x", "recipe": recipe}).model_dump(exclude={"recipe"})
    sections = {name: value if isinstance(value, dict) else {"": value} for name, value in settings.items()}
    return {f"{name}.{key}": value for name, section in sections.items() for key, value in section.items()}


@pytest.mark.parametrize(
    ("recipe", "reference", "factors"),
    [
        ("distance", "ciou", {"box_loss.distance"}),
        ("aspect", "ciou", {"box_loss.aspect"}),
        ("both", "ciou", {"box_loss.distance", "box_loss.aspect"}),
        ("both-no-warm-up", "both", {"box_loss.warmup_epochs"}),
        ("distance-fitted-k", "distance", {"box_loss.knee"}),
        ("both-fitted-k", "both", {"box_loss.knee"}),
        ("both-fitted-k-no-warm-up", "both-fitted-k", {"box_loss.warmup_epochs"}),
        ("adaptive-alpha", "focal", {"class_loss.adaptive_alpha"}),
        ("adaptive-gamma", "focal", {"class_loss.adaptive_gamma"}),
        ("adaptive-both", "focal", {"class_loss.adaptive_alpha", "class_loss.adaptive_gamma"}),
        ("cross-entropy", "focal", {"class_loss.form"}),
        ("adaptive-soft", "cross-entropy", {"class_loss.adaptive_alpha", "class_loss.adaptive_gamma"}),
    ],
)
def test_rows_differ_in_the_named_factor_alone(recipe, reference, factors):
    settings = flatten_settings(recipe)
    assert {key for key, value in flatten_settings(reference).items() if settings[key] != value} == factors
    # Validation could otherwise choose another head or other weights for each row.
    assert "auto" not in (settings["head."], settings["tuned_share."])


@pytest.fixture
def known_scores(monkeypatch):
    """Replace training with scores that identify the recipe and the seed."""
    recipes = [recipe for rows in TABLES.values() for recipe in rows]

    def measure_run(config, _):
        score = (recipes.index(config.recipe) + 1) * (config.seed + 1) / 100
        clear = {"map50": score, "map50_95": score / 2, "late_box_loss_std": 0.1}
        degraded = {"degraded_map50": score / 2, "degraded_map50_95": score / 4, "degraded_slender_map50": None}
        return clear | degraded | {"scored_on": "6 images", "got_worse": False}

    monkeypatch.setattr("train.ablation._train_and_score", measure_run)


def test_each_paper_has_its_own_table_baseline_and_published_figures(known_scores, tiny_dataset, tmp_path, capsys):
    ablate(tiny_dataset, tmp_path / "out", "article,afl", 2)
    article, afl = read_json(tmp_path / "out/table.json")["tables"]
    assert (article["baseline"], afl["baseline"]) == ("ciou", "focal")
    assert article["text"][4][:3] == ["both", "3.0 ± 12.7 (37.4)", "+2.2 ± 9.5 (+2.2)"]
    assert afl["text"][4][2] == "+4.5 ± 19.1 (+3.45 on VOC2007, +1.87 on VOC2012)"
    page = (tmp_path / "out/report.html").read_text(encoding="utf-8").replace("&#39;", "'")
    for output in (page, capsys.readouterr().out):
        for table in (article, afl):
            assert all(cell in output for row in table["text"] for cell in row)
            assert all(row["description"] in output for row in table["rows"].values())


def test_recipe_whose_factor_the_config_overrides_is_skipped(known_scores, tiny_dataset, tmp_path, info_log):
    (tmp_path / "config.yaml").write_text("box_loss: {aspect: false}")
    ablate(tiny_dataset, tmp_path / "out", "ciou,aspect,distance", 1, config=tmp_path / "config.yaml")
    assert list(read_json(tmp_path / "out/table.json")["recipes"]) == ["ciou", "distance"]
    assert "Skipped aspect" in info_log.text
