import shutil
import zipfile
from types import SimpleNamespace

import pytest
from datasets import (
    CAR,
    CAR_ROW,
    get_annotations,
    get_problem_kinds_by_file,
    make_cvat_image,
    make_cvat_xml,
    write_tree,
    zip_directory,
)

from serve import LowsightError
from train.data import archives
from train.data.reading import read_dataset

FILES = {"images/a.jpg": None, "labels/a.txt": CAR_ROW, "classes.txt": "car"}


@pytest.fixture
def archive(tmp_path, monkeypatch):
    monkeypatch.setenv("LOWSIGHT_CACHE", str(tmp_path / "cache"))
    (tmp_path / "downloads").mkdir()
    return zip_directory(write_tree(tmp_path / "set", FILES), tmp_path / "downloads/set.zip", prefix="my test set/")


def test_extracted_paths_are_stable_until_the_zip_changes(tmp_path, archive):
    first = read_dataset(archive)
    assert get_annotations(first) == {"a.jpg": (None, CAR)}
    assert list(archive.parent.iterdir()) == [archive]

    path = first.samples[0].path
    path.unlink()  # As if the extraction had been killed.
    assert read_dataset(archive).samples[0].path == path and path.is_file()

    zip_directory(write_tree(tmp_path / "set", {"classes.txt": "bus"}), archive, prefix="my test set/")
    changed = read_dataset(archive)
    assert changed.names == ["bus"] and changed.samples[0].path != path


@pytest.mark.parametrize(
    "labels",
    [
        {"annotations.xml": make_cvat_xml(make_cvat_image("a.jpg"))},
        {"obj_train_data/a.txt": CAR_ROW, "obj.names": "car", "train.txt": "data/obj_train_data/a.jpg"},
        {"labels/train/a.txt": CAR_ROW, "data.yaml": "train: images/train\nnames: [car]"},
    ],
)
def test_label_only_zip_is_read_with_sibling_images(tmp_path, labels):
    directory = write_tree(tmp_path / "set", {"frames/a.jpg": None})
    archive = zip_directory(write_tree(tmp_path / "labels", labels), directory / "job.zip")
    dataset = read_dataset(directory)
    assert (get_annotations(dataset)["a.jpg"][1], dataset.problems) == (CAR, [])
    with pytest.raises(LowsightError, match=r"no images\. Put both in one directory|does not exist"):
        read_dataset(archive)


def test_zip_beside_its_extracted_copy_is_reported_as_unused(tmp_path, archive):
    shutil.copy(archive, tmp_path / "set")
    dataset = read_dataset(tmp_path / "set")
    assert (len(dataset.samples), get_problem_kinds_by_file(dataset)) == (1, {"set.zip": "unused_archive"})


def test_sibling_zips_keep_their_images_and_define_the_split(tmp_path):
    (tmp_path / "set").mkdir()
    for split in ("train", "val"):
        write_tree(
            tmp_path,
            {f"{split}/images/a.jpg": None, f"{split}/annotations.xml": make_cvat_xml(make_cvat_image("a.jpg"))},
        )
        zip_directory(tmp_path / split, tmp_path / f"set/{split}.zip")
    actual = {sample.split: sample.path.read_bytes() for sample in read_dataset(tmp_path / "set").samples}
    assert actual == {split: (tmp_path / split / "images/a.jpg").read_bytes() for split in ("train", "val")}


def test_utf8_member_names_without_the_flag_are_decoded(tmp_path, archive):
    with zipfile.ZipFile(archive, "w") as zip_file:
        zip_file.write(tmp_path / "set/images/a.jpg", "XX.jpg")
        zip_file.writestr("labels.xml", make_cvat_xml(make_cvat_image("é.jpg")))
    archive.write_bytes(archive.read_bytes().replace(b"XX.jpg", "é.jpg".encode()))  # As macOS writes it.
    assert get_annotations(read_dataset(archive)) == {"é.jpg": (None, CAR)}


def test_backslash_separators_are_accepted(tmp_path, archive):
    with zipfile.ZipFile(archive, "w") as zip_file:
        zip_file.writestr("images\\", "")
        for name in FILES:
            zip_file.write(tmp_path / "set" / name, name.replace("/", "\\"))
    assert get_annotations(read_dataset(archive)) == {"a.jpg": (None, CAR)}


@pytest.mark.parametrize("name", ["../../../out.txt", "a/../../out.txt", "..\\out.txt", "{tmp}/out.txt", "C:/out.txt"])
def test_path_traversal_is_rejected_before_extraction(tmp_path, archive, name):
    with zipfile.ZipFile(archive, "a") as zip_file:
        zip_file.writestr(name.format(tmp=tmp_path), "text")
    with pytest.raises(LowsightError, match="is outside its root"):
        read_dataset(archive)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["downloads", "set"]


def test_symbolic_link_is_not_followed(tmp_path, archive):
    link = zipfile.ZipInfo("my test set/images/b.jpg")
    link.external_attr = 0o120777 << 16
    with zipfile.ZipFile(archive, "a") as zip_file:
        zip_file.writestr(link, str(tmp_path / "set/images/a.jpg"))
    assert get_problem_kinds_by_file(read_dataset(archive)) == {"b.jpg": "unreadable_image"}


def test_disk_space_and_compression_ratio_limits(tmp_path, archive, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(LowsightError, match="only 0 MB free"):
        patch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=10))
        read_dataset(archive)
    with zipfile.ZipFile(archive, "a", zipfile.ZIP_DEFLATED) as zip_file:
        zip_file.writestr("zeros.txt", bytes(2**23))
    monkeypatch.setattr(archives, "RATIO_CHECK_MIN_BYTES", 2**20)
    with pytest.raises(LowsightError, match="more than the limit"):
        read_dataset(archive)
    assert not list((tmp_path / "cache/datasets").iterdir())


@pytest.mark.parametrize("corrupt", [lambda data: data[:-200], lambda data: data[:600] + bytes(50) + data[650:]])
def test_corrupt_zip_raises_on_every_read(archive, corrupt):
    archive.write_bytes(corrupt(archive.read_bytes()))
    for _ in range(2):
        with pytest.raises(LowsightError, match="damaged or incomplete"):
            read_dataset(archive)
