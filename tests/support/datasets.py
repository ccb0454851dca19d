"""Writers of one small dataset in each supported annotation format."""

import json
from urllib.parse import quote

from PIL import Image

WIDTH, HEIGHT = 40, 20
CLASSES = ["cat", "dog"]
BOXES_BY_IMAGE = {"a": [("cat", 4, 2, 20, 10), ("dog", 10, 5, 40, 20)], "b é": [("dog", 0, 0, 10, 10)], "c": []}


def write_file(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text if isinstance(text, str) else json.dumps(text, indent=1), "utf-8")


def write_images(directory, names):
    directory.mkdir(parents=True, exist_ok=True)
    for name in names:
        Image.new("RGB", (WIDTH, HEIGHT), "gray").save(directory / f"{name}.jpg")


def write_coco(root, boxes_by_image=BOXES_BY_IMAGE, split="train", classes=CLASSES):
    write_images(root / "images", boxes_by_image)
    images = [
        {"id": i, "file_name": f"{name}.jpg", "width": WIDTH, "height": HEIGHT} for i, name in enumerate(boxes_by_image)
    ]
    annotations = [
        {"image_id": i, "category_id": classes.index(label) + 1, "bbox": [x1, y1, x2 - x1, y2 - y1], "iscrowd": 0}
        for i, boxes in enumerate(boxes_by_image.values())
        for label, x1, y1, x2, y2 in boxes
    ]
    categories = [{"id": i, "name": name} for i, name in enumerate(classes, 1)]
    write_file(root / f"{split}.json", {"images": images, "annotations": annotations, "categories": categories})
    return root


def _write_yolo_labels(directory):
    for name, boxes in BOXES_BY_IMAGE.items():
        lines = [
            f"{CLASSES.index(label)} {(x1 + x2) / 80} {(y1 + y2) / 40} {(x2 - x1) / 40} {(y2 - y1) / 20}\n"
            for label, x1, y1, x2, y2 in boxes
        ]
        if lines:
            write_file(directory / f"{name}.txt", "".join(lines))


def write_yolo(root):
    write_images(root / "train/images", BOXES_BY_IMAGE)
    _write_yolo_labels(root / "train/labels")
    write_file(root / "data.yaml", f"train: ../train/images\nval: ../valid/images\nnames: {CLASSES}\n")
    return root


def write_darknet(root):
    write_images(root, BOXES_BY_IMAGE)
    _write_yolo_labels(root)
    write_file(root / "classes.txt", "cat\ndog\n")
    return root


def write_voc(root):
    write_images(root / "JPEGImages", BOXES_BY_IMAGE)
    for name, boxes in BOXES_BY_IMAGE.items():
        objects = "".join(
            f"<object><name>{label}</name><difficult>0</difficult>\n<bndbox><xmin>{x1}</xmin><ymin>{y1}</ymin>"
            f"<xmax>{x2}</xmax><ymax>{y2}</ymax></bndbox></object>\n"
            for label, x1, y1, x2, y2 in boxes
        )
        header = f"<filename>{name}.jpg</filename>\n<size><width>{WIDTH}</width><height>{HEIGHT}</height></size>\n"
        write_file(
            root / f"Annotations/{name}.xml", f'<?xml version="1.0"?>\n<annotation>\n{header}{objects}</annotation>\n'
        )
    return root


def write_labelme(root):
    write_images(root, BOXES_BY_IMAGE)
    for name, boxes in BOXES_BY_IMAGE.items():
        shapes = [{"label": box[0], "points": [box[3:], box[1:3]], "shape_type": "rectangle"} for box in boxes]
        write_file(
            root / f"{name}.json", {"shapes": shapes, "imagePath": f"{name}.jpg", "imageWidth": 40, "imageHeight": 20}
        )
    return root


def write_edge_impulse(root):
    write_images(root / "training", BOXES_BY_IMAGE)
    boxes = {
        f"{name}.jpg": [
            {"label": c, "x": x1, "y": y1, "width": x2 - x1, "height": y2 - y1} for c, x1, y1, x2, y2 in image_boxes
        ]
        for name, image_boxes in BOXES_BY_IMAGE.items()
    }
    files = [
        {"path": f"training/{name}", "category": "training", "boundingBoxes": image_boxes}
        for name, image_boxes in boxes.items()
    ]
    write_file(root / "info.labels", {"version": 1, "files": files})
    write_file(root / "training/bounding_boxes.labels", {"version": 1, "boundingBoxes": boxes})
    return root


def write_cvat(root):
    write_images(root / "images", BOXES_BY_IMAGE)
    labels = "".join(f"<label><name>{name}</name></label>" for name in CLASSES)
    lines = [f"<annotations>\n<meta><task><labels>{labels}</labels></task></meta>"]
    for name, boxes in BOXES_BY_IMAGE.items():
        lines.append(f'<image name="{name}.jpg" width="{WIDTH}" height="{HEIGHT}">')
        lines += ['<box label="{}" xtl="{}" ytl="{}" xbr="{}" ybr="{}"/>'.format(*box) for box in boxes]
        lines.append("</image>")
    write_file(root / "annotations.xml", "\n".join([*lines, "</annotations>"]))
    return root


def write_label_studio(root):
    write_images(root / "photos", BOXES_BY_IMAGE)
    tasks = []
    for name, boxes in BOXES_BY_IMAGE.items():
        values = [
            {"x": x1 * 2.5, "y": y1 * 5, "width": (x2 - x1) * 2.5, "height": (y2 - y1) * 5, "rectanglelabels": [label]}
            for label, x1, y1, x2, y2 in boxes
        ]
        results = [{"original_width": WIDTH, "original_height": HEIGHT, "value": value} for value in values]
        url = f"/data/upload/1/0a1b2c3d-{quote(name.replace(' ', '_'))}.jpg"
        tasks.append({"data": {"image": url}, "annotations": [{"result": results, "was_cancelled": False}]})
    write_file(root / "project-1.json", tasks)
    return root


def write_create_ml(root):
    write_images(root / "train", BOXES_BY_IMAGE)
    entries = [
        {
            "image": f"{name}.jpg",
            "annotations": [
                {
                    "label": c,
                    "coordinates": {"x": (x1 + x2) / 2, "y": (y1 + y2) / 2, "width": x2 - x1, "height": y2 - y1},
                }
                for c, x1, y1, x2, y2 in boxes
            ],
        }
        for name, boxes in BOXES_BY_IMAGE.items()
    ]
    write_file(root / "train/_annotations.createml.json", entries)
    return root


def write_roboflow_csv(root):
    write_images(root / "train", BOXES_BY_IMAGE)
    rows = [
        ",".join(map(str, (f"{name}.jpg", WIDTH, HEIGHT, *box)))
        for name, boxes in BOXES_BY_IMAGE.items()
        for box in boxes or [[""] * 5]
    ]
    write_file(
        root / "train/_annotations.csv", "\n".join(["filename,width,height,class,xmin,ymin,xmax,ymax", *rows, ""])
    )
    return root


def _write_table(path, header, format_row):
    """Write a row per box. `format_row` takes the image's stem, the class and the corners."""
    rows = [format_row(name, *box) for name, boxes in BOXES_BY_IMAGE.items() for box in boxes]
    write_file(path, "".join(f"{row}\n" for row in (header, *rows)))


def write_open_images_csv(root):
    write_images(root / "train", BOXES_BY_IMAGE)
    _write_table(
        root / "train-annotations-bbox.csv",
        "ImageID,Source,LabelName,Confidence,XMin,XMax,YMin,YMax,IsOccluded,IsGroupOf",
        lambda name, label, x1, y1, x2, y2: (
            f"{name},xclick,/m/0{label},1,{x1 / WIDTH},{x2 / WIDTH},{y1 / HEIGHT},{y2 / HEIGHT},0,0"
        ),
    )
    write_file(root / "class-descriptions-boxable.csv", "/m/0cat,cat\n/m/0dog,dog\n")
    return root


def write_makesense_csv(root):
    write_images(root / "photos", BOXES_BY_IMAGE)
    _write_table(
        root / "labels_my-project-name_2024-01-02-03-04-05.csv",
        "label_name,bbox_x,bbox_y,bbox_width,bbox_height,image_name,image_width,image_height",
        lambda name, label, x1, y1, x2, y2: f"{label},{x1},{y1},{x2 - x1},{y2 - y1},{name}.jpg,{WIDTH},{HEIGHT}",
    )
    return root


def write_makesense_yolo(root):
    write_images(root / "photos", BOXES_BY_IMAGE)
    _write_yolo_labels(root / "labels_my-project-name_2024-01-02-03-04-05")
    write_file(root / "labels.txt", "cat\ndog")
    return root


WRITERS = [
    write_coco,
    write_yolo,
    write_darknet,
    write_voc,
    write_labelme,
    write_edge_impulse,
    write_cvat,
    write_label_studio,
    write_create_ml,
    write_roboflow_csv,
    write_makesense_yolo,
]


BOX_TABLE_WRITERS = [write_open_images_csv, write_makesense_csv]
"""These formats cannot list an image without boxes."""


def list_annotation_files(root):
    return sorted(path for path in root.rglob("*.*") if path.suffix != ".jpg")


def replace_in_file(path, old, new):
    text = path.read_text("utf-8")
    assert old in text
    path.write_text(text.replace(old, new, 1), "utf-8")


def get_boxes_by_image(dataset):
    """Return the boxes of `dataset` in the format of `BOXES_BY_IMAGE`."""
    return {
        sample.path.stem: [
            (dataset.classes[label], *box)
            for label, box in zip(sample.labels, sample.boxes.round(3).tolist(), strict=True)
        ]
        for split in (*dataset.splits.values(), dataset.excluded)
        for sample in split
    }
