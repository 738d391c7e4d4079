"""Small datasets in each format. By default, an image is 200×100 with one car at CAR_XYXY."""

import json
import zipfile
import zlib

from media import create_scene

CAR_XYXY = [50, 25, 150, 75]
CAR = [("car", CAR_XYXY)]
CVAT_CAR = 'xtl="50.00" ytl="25.00" xbr="150.00" ybr="75.00"'
CAR_ROW = "0 0.5 0.5 0.5 0.5\n"


def write_tree(root, files):
    """Write `files`, which maps each path under `root` to text, bytes, or None for a generated image."""
    for name, contents in files.items():
        path = root / name
        path.parent.mkdir(parents=True, exist_ok=True)
        if contents is None:
            create_scene(zlib.crc32(name.encode())).save(path)
        else:
            path.write_bytes(contents.encode() if isinstance(contents, str) else contents)
    return root


def make_voc_xml(objects=(("car", CAR_XYXY, 0),), size_wh=(200, 100), filename="x.jpg"):
    rows = "".join(
        f"<object><name>{name}</name><difficult>{difficult}</difficult><bndbox><xmin>{box[0]}</xmin>"
        f"<ymin>{box[1]}</ymin><xmax>{box[2]}</xmax><ymax>{box[3]}</ymax></bndbox></object>\n"
        for name, box, difficult in objects
    )
    size = "<size><width>{}</width><height>{}</height></size>".format(*size_wh)
    return f"<annotation><filename>{filename}</filename>{size}\n{rows}</annotation>"


def make_coco_json(file_names, annotations=None, categories=({"id": 3, "name": "car"},)):
    images = [{"id": i, "file_name": name, "width": 200, "height": 100} for i, name in enumerate(file_names)]
    cars = [{"id": i, "image_id": i, "category_id": 3, "bbox": [50, 25, 100, 50]} for i in range(len(images))]
    return json.dumps({"images": images, "annotations": annotations or cars, "categories": categories})


def make_labelme_json(image_path="a.jpg", shapes=({},), **fields):
    """Return a LabelMe file. Each of `shapes` overrides fields of the default rectangle."""
    car = {"label": "car", "points": [[50, 25], [150, 75]], "group_id": None, "shape_type": "rectangle", "flags": {}}
    document = {"version": "5.5.0", "flags": {}, "shapes": [car | shape for shape in shapes], "imagePath": image_path}
    return json.dumps(document | {"imageData": None, "imageHeight": 100, "imageWidth": 200} | fields, indent=2)


def make_cvat_xml(body, metadata="", labels=("car",), kind="task"):
    label_elements = "".join(f"<label><name>{name}</name><type>any</type></label>" for name in labels)
    meta = f"<meta><{kind}>{metadata}<labels>{label_elements}</labels></{kind}></meta>"
    return (
        f'<?xml version="1.0" encoding="utf-8"?>\n<annotations>\n<version>1.1</version>\n{meta}\n{body}\n</annotations>'
    )


def make_cvat_image(name, shapes=f'<box label="car" {CVAT_CAR}/>', extra=""):
    return f'<image id="0" name="{name}" {extra} width="200" height="100">{shapes}</image>\n'


def make_studio_result(region_id="r", **value):
    """Return a Label Studio result, by default a rectangle at CAR_XYXY."""
    car = {"x": 25, "y": 25, "width": 50, "height": 50, "rotation": 0, "rectanglelabels": ["car"]}
    return {"id": region_id, "original_width": 200, "original_height": 100, "image_rotation": 0, "value": value or car}


def make_studio_task(url, results=None, **fields):
    annotation = {"was_cancelled": False, "result": [make_studio_result()] if results is None else results}
    return {"id": zlib.crc32(url.encode()), "annotations": [annotation], "data": {"image": url}} | fields


def zip_directory(directory, archive, prefix=""):
    with zipfile.ZipFile(archive, "w", zipfile.ZIP_DEFLATED) as zip_file:
        for path in sorted(directory.rglob("*")):
            zip_file.write(path, prefix + path.relative_to(directory).as_posix())
    return archive


def get_problem_kinds_by_file(dataset):
    """Return the problem kind by file name."""
    return {problem.file.rpartition("/")[2]: problem.kind for problem in dataset.problems}


def get_annotations(dataset):
    """Return (split, [(class name, rounded xyxy)]) by image name."""
    names = [*dataset.names, "DontCare"]
    return {
        sample.path.name: (
            sample.split,
            [(names[c], box) for c, box in zip(sample.class_ids, sample.xyxy.round().tolist(), strict=True)],
        )
        for sample in dataset.samples
    }
