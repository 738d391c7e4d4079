import pytest
from datasets import CAR_ROW, CAR_XYXY, get_annotations, make_coco_json, make_voc_xml, write_tree

from serve import LowsightError
from serve.model.class_names import match_classes
from train.data.classes import merge_datasets
from train.data.reading import read_dataset


def test_synonyms_match_and_similar_names_do_not():
    known = ["person", "motorcycle", "bus", "dining table", "car"]
    names = ["People", "Motorbike", "Buses", "Table", "dining_table", "cars", "pedestrians", "carpet", "puffin"]
    assert match_classes(names, known) == [0, 1, 2, 3, 3, 4, 0, None, None]


@pytest.fixture
def datasets(tmp_path):
    objects = [(name, [i, 0, 9, 9], 0) for i, name in enumerate(["Car", "Van", "Tree", "DontCare"])]
    voc = write_tree(tmp_path / "voc", {"a.jpg": None, "a.xml": make_voc_xml(objects)})
    yolo = write_tree(tmp_path / "yolo", {"b.jpg": None, "b.txt": CAR_ROW, "classes.txt": "car\nbus"})
    return read_dataset(yolo), read_dataset(voc)


def test_merging_datasets_renames_merges_and_drops_classes(datasets):
    merged = merge_datasets(datasets, {"van": "car", "bus": "coach", "Tree": None})
    assert merged.names == ["car", "coach"]
    assert get_annotations(merged) == {
        "b.jpg": (None, [("car", CAR_XYXY)]),
        "a.jpg": (None, [("car", [0, 0, 9, 9]), ("car", [1, 0, 9, 9]), ("DontCare", [3, 0, 9, 9])]),
    }


def test_renaming_an_unknown_class_raises(datasets):
    with pytest.raises(LowsightError, match="names vna"):
        merge_datasets(datasets, {"vna": "car"})


def read_with_names(directory, names):
    rows = "".join(f"{number} 0.5 0.5 0.5 0.5\n" for number in range(len(names)))
    return merge_datasets(
        [read_dataset(write_tree(directory, {"a.jpg": None, "a.txt": rows, "classes.txt": "\n".join(names)}))], {}
    )


def test_similar_names_in_a_class_list_stay_distinct(tmp_path):
    names = ["B", "b", "1", "-1", "12", "1-2", "Am", "AM"]
    dataset = read_with_names(tmp_path, names)
    assert (dataset.names, dataset.samples[0].class_ids.tolist()) == (names, list(range(8)))
    assert ["'Am' and 'AM' are separate" in problem.message for problem in dataset.problems] == [True]
    assert match_classes(names[::-1], names) == list(range(8))[::-1]
    assert merge_datasets([dataset], {"AM": "Am", "b": None}).names == ["B", "1", "-1", "12", "1-2", "Am"]
    with pytest.raises(LowsightError, match="could be Am or AM"):
        merge_datasets([dataset], {"am": None})


def test_spelling_variants_are_merged_and_reported(tmp_path):
    raw_names = ["car", "car\u00a0", "car\u200b", "car&#127;", "red\u00a0van", "red van", "Bus", "bus", "B", "b"]
    xml = make_voc_xml([(name, [i, 0, 20, 9], 0) for i, name in enumerate(raw_names)])
    dataset = read_dataset(write_tree(tmp_path, {"a.jpg": None, "a.xml": xml}))
    assert dataset.names == ["B", "Bus", "b", "car", "red van"]
    assert ["'Bus' and 'bus'" in problem.message for problem in dataset.problems] == [True]


def test_unused_background_class_is_dropped(tmp_path):
    categories = [{"id": 0, "name": "_background_"}, {"id": 3, "name": "car\u00a0"}, {"id": 4, "name": "bus"}]
    dataset = read_dataset(write_tree(tmp_path, {"a.jpg": None, "x.json": make_coco_json(["a.jpg"], None, categories)}))
    assert (dataset.names, dataset.coco_ids) == (["car", "bus"], {"car": 3, "bus": 4})
    assert get_annotations(dataset)["a.jpg"][1] == [("car", CAR_XYXY)]


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"classes.txt": "car\n\nbus"}, "classes.txt:2: is blank"),
        ({"classes.txt": "car\ncar"}, "lists 'car' 2 times"),
        ({"classes.txt": "bus\ncar", "data.yaml": "names: [car, bus]"}, "other classes than data.yaml"),
    ],
)
def test_ambiguous_class_list_is_reported(tmp_path, files, message):
    (problem,) = read_dataset(write_tree(tmp_path, {"a.jpg": None, "a.txt": CAR_ROW} | files)).problems
    assert message in str(problem)
