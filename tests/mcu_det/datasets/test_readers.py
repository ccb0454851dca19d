import contextlib
import re

import pytest
from PIL import Image

from mcu_det.converters.errors import InputError
from mcu_det.datasets.loading import load_dataset, load_split
from tests.support import datasets
from tests.support.datasets import (
    BOX_TABLE_WRITERS,
    BOXES_BY_IMAGE,
    CLASSES,
    WRITERS,
    get_boxes_by_image,
    list_annotation_files,
    replace_in_file,
    write_file,
    write_images,
)
from tests.support.mutation import iterate_seeded_rngs, mutate_text

parametrize_formats = pytest.mark.parametrize("write_dataset", WRITERS)


@parametrize_formats
def test_detects_and_reads_each_format(tmp_path, write_dataset):
    dataset = load_dataset([write_dataset(tmp_path)])
    assert (dataset.classes, get_boxes_by_image(dataset)) == (CLASSES, BOXES_BY_IMAGE)


@parametrize_formats
def test_accepts_windows_and_macos_file_conventions(tmp_path, write_dataset):
    for path in list_annotation_files(write_dataset(tmp_path)):
        text = (
            path.read_text("utf-8")
            .replace("../train/images", "D:\\set\\train\\images")
            .replace("training/", "training\\\\")
        )
        text = text.replace('"file_name": "', '"file_name": "C:\\\\Users\\\\me\\\\').replace("<xmin>4<", "<xmin> 4.0 <")
        path.write_bytes(("\ufeff\n" + text).replace("\n", "\r\n\r\n").encode())
        path.with_name("._" + path.name).write_bytes(b"\0\5\26\7")
    (image,) = tmp_path.rglob("a.jpg")
    image.rename(image.with_suffix(".JPG"))
    assert get_boxes_by_image(load_dataset([tmp_path])) == BOXES_BY_IMAGE


@pytest.mark.parametrize(
    ("write_dataset", "subpath"),
    [
        (datasets.write_coco, "train.json"),
        (datasets.write_yolo, "data.yaml"),
        (datasets.write_yolo, "train"),
        (datasets.write_yolo, "train/images"),
        (datasets.write_darknet, "classes.txt"),
        (datasets.write_voc, "Annotations"),
        (datasets.write_edge_impulse, "info.labels"),
    ],
)
def test_loads_dataset_from_subpath(tmp_path, write_dataset, subpath):
    assert get_boxes_by_image(load_dataset([write_dataset(tmp_path) / subpath])) == BOXES_BY_IMAGE


@pytest.mark.parametrize(
    ("name", "classes", "images", "boxes"),
    [
        ("roboflow-yolov8-needle", ["needle"], 19, 19),
        ("roboflow-coco-peoplecount", ["Person"], 25, 35),
        ("labelimg-voc-raccoon", ["raccoon"], 24, 26),
        ("edge-impulse-dog-ball-toy", ["ball", "dog", "toy"], 13, 34),
        ("labelme-bbox", ["bus", "car", "person"], 3, 9),
    ],
)
def test_reads_real_tool_exports(shared_directory, name, classes, images, boxes):
    dataset = load_dataset([shared_directory / "data/as-exported" / name])
    boxes_by_image = get_boxes_by_image(dataset)
    assert (dataset.classes, len(boxes_by_image), sum(map(len, boxes_by_image.values()))) == (classes, images, boxes)
    assert dataset.train and dataset.val


def test_reads_official_coco_layout(tmp_path):
    datasets.write_coco(tmp_path)
    (tmp_path / "images").rename(tmp_path / "val2017")
    write_file(tmp_path / "annotations/captions_val2017.json", {"images": [], "annotations": [{"caption": "A cat."}]})
    file = (tmp_path / "train.json").rename(tmp_path / "annotations/instances_val2017.json")
    for path in (tmp_path, file):
        dataset, split = load_split(path, CLASSES)
        assert (split, get_boxes_by_image(dataset)) == ("val", BOXES_BY_IMAGE)


def test_reads_official_voc_splits(tmp_path):
    for split, names in {"trainval": "a\nb é\n", "val": "b é\n", "test": "c\n", "cat_val": "a -1\n"}.items():
        write_file(datasets.write_voc(tmp_path) / f"ImageSets/Main/{split}.txt", names)
    splits = load_dataset([tmp_path]).splits.values()
    assert [[sample.path.stem for sample in split] for split in splits] == [["a"], ["b é"], ["c"]]


def test_reads_yolo_image_lists_polygons_and_literal_class_names(tmp_path):
    write_images(tmp_path / "images/all", "ab")
    write_file(tmp_path / "labels/all/a.txt", "0 0.1 0.5 0.5 0.1 0.9 0.5\n1.0 0.5 0.5 1 1 0.87")
    write_file(tmp_path / "train.txt", "./images/all/a.jpg\n/home/other/set/images/all/b.jpg")
    write_file(tmp_path / "set.yaml", "path: /content/set\ntrain: train.txt\ntest:\nnames:\n  0: no\n  1: 007\n")
    assert get_boxes_by_image(load_dataset([tmp_path])) == {"a": [("no", 4, 2, 36, 10), ("007", 0, 0, 40, 20)], "b": []}


def test_converts_labelme_shapes_to_boxes(tmp_path):
    write_images(tmp_path, "a")
    shapes = [
        ("cat", "circle", [[10, 10], [13, 14]]),
        ("cat", "point", [[1, 1]]),
        ("__ignore__", "polygon", [[0, 0], [5, 1], [2, 4]]),
    ]
    keys = ("label", "shape_type", "points")
    write_file(
        tmp_path / "a.json", {"imagePath": "old name.jpg", "shapes": [dict(zip(keys, s, strict=True)) for s in shapes]}
    )
    dataset = load_dataset([tmp_path])
    assert get_boxes_by_image(dataset) == {"a": [("cat", 5, 5, 15, 15), ("cat", 0, 0, 5, 4)]}
    assert dataset.train[0].ignored.tolist() == [False, True]


@pytest.mark.parametrize(
    ("orientation", "box"), [(5, (2, 4, 10, 20)), (6, (10, 4, 18, 20)), (7, (10, 20, 18, 36)), (8, (2, 20, 10, 36))]
)
def test_applies_exif_rotation_to_boxes(tmp_path, orientation, box):
    exif = Image.Exif()
    exif[0x0112] = orientation
    Image.new("RGB", (40, 20)).save(datasets.write_voc(tmp_path) / "JPEGImages/a.jpg", exif=exif)
    assert get_boxes_by_image(load_dataset([tmp_path]))["a"][0] == ("cat", *box)


def test_scales_boxes_of_resized_image_and_rejects_cropped_image(tmp_path):
    Image.new("RGB", (20, 10)).save(image := datasets.write_coco(tmp_path) / "images/a.jpg")
    assert get_boxes_by_image(load_dataset([tmp_path]))["a"][0] == ("cat", 2, 1, 10, 5)
    Image.new("RGB", (20, 20)).save(image)
    with pytest.raises(InputError, match="is 20x20 but was labelled as 40x20"):
        load_dataset([tmp_path])


@pytest.mark.parametrize(
    ("write_dataset", "file", "old", "new", "message"),
    [
        (
            datasets.write_coco,
            "train.json",
            '"c.jpg"',
            '"gone.jpg"',
            "train.json, line 17: image {root}/gone.jpg does not exist",
        ),
        (
            datasets.write_coco,
            "train.json",
            '"category_id": 2',
            '"category_id": 7',
            "line 36: annotation has category_id '7'",
        ),
        (datasets.write_coco, "train.json", '"image_id": 1', '"image_id": 9', "image_id '9'"),
        (datasets.write_coco, "train.json", '"id": 1', '"id": 0', "duplicate image id"),
        (datasets.write_coco, "train.json", '"bbox"', '"box"', "at ['annotations'][0]['bbox']: Field required"),
        (datasets.write_coco, "train.json", '"images":', '"images"', "not valid JSON: Expecting ':' delimiter: line 2"),
        (datasets.write_yolo, "train/labels/a.txt", "\n1 ", "\n2 ", "a.txt, line 2: invalid class index 2"),
        (
            datasets.write_yolo,
            "train/labels/a.txt",
            "0.4 0.4",
            "16 8",
            "a.txt, line 1: coordinate 16 is not normalized",
        ),
        (datasets.write_yolo, "train/labels/a.txt", "0.4 0.4", "0,4 0,4", "a.txt, line 1: expected a number"),
        (
            datasets.write_yolo,
            "train/labels/a.txt",
            " 0.4 0.4",
            "",
            "a.txt, line 1: expected a class index followed by",
        ),
        (
            datasets.write_yolo,
            "data.yaml",
            "../train/images",
            "pictures",
            "data.yaml, line 1: path 'pictures' not found",
        ),
        (
            datasets.write_voc,
            "Annotations/a.xml",
            "<xmin>10",
            "<xmin>ten",
            "line 7: expected a number such as 12 or 0.5 in <xmin>",
        ),
        (datasets.write_voc, "Annotations/a.xml", "<name>dog</name>", "", "a.xml, line 7: <object> requires a <name>"),
        (datasets.write_voc, "Annotations/a.xml", "</annotation>", "", "a.xml is not valid XML"),
        (datasets.write_labelme, "a.json", '"cat"', '" "', "an empty class name"),
    ],
)
def test_annotation_error_reports_source_location(tmp_path, write_dataset, file, old, new, message):
    replace_in_file(write_dataset(tmp_path) / file, old, new)
    with pytest.raises(InputError, match=re.escape(message.format(root=tmp_path))):
        load_dataset([tmp_path])


@parametrize_formats
def test_reports_missing_or_unreadable_image(tmp_path, write_dataset):
    (image,) = write_dataset(tmp_path).rglob("a.jpg")
    image.write_bytes(b"")
    with pytest.raises(InputError, match=r"a\.jpg is not an image"):
        load_dataset([tmp_path])
    image.unlink()
    with pytest.raises(InputError, match=r"a(\.jpg)? does not exist|a\.txt has no matching image"):
        load_dataset([tmp_path])


def test_fuzzed_annotations_give_input_error_or_valid_samples(tmp_path):
    roots = [write_dataset(tmp_path / write_dataset.__name__) for write_dataset in WRITERS + BOX_TABLE_WRITERS]
    accepted_count = 0
    for rng in iterate_seeded_rngs(700):
        path = rng.choice(list_annotation_files(root := rng.choice(roots)))
        path.write_bytes(mutate_text(original := path.read_bytes(), rng))
        with contextlib.suppress(InputError):
            for boxes in get_boxes_by_image(load_dataset([root])).values():
                assert all(0 <= x1 <= x2 <= 40 and 0 <= y1 <= y2 <= 20 for _, x1, y1, x2, y2 in boxes)
            accepted_count += 1
        path.write_bytes(original)
    assert accepted_count > 50
