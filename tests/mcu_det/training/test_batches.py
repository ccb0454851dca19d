import jax
import numpy as np
import pytest
from PIL import Image

from mcu_det.networks.labels import PADDING_LABEL
from mcu_det.training.image_store import FileImageStore


@pytest.fixture(params=["raw", "device"])
def store_kind(request):
    return request.param


def get_batch(batches, step):
    return jax.device_get(batches.get_batch(step))


def compute_color_masks(image):
    """Return the masks of the red and the blue pixels of `image`."""
    difference = image[..., 0].astype(int) - image[..., 2]
    return difference > 100, difference < -100


@pytest.mark.parametrize("resize", ["stretch", "letterbox", "fit-width"])
@pytest.mark.parametrize("zoom", [(0.65, 1.5), (0.3, 0.4)])
def test_boxes_match_objects_after_mosaic_zoom_and_flip(make_batches, resize, zoom):
    batches = make_batches(resize=resize, augment={"color": 0, "zoom": zoom})
    for step in range(4):
        images, (boxes, labels, _) = get_batch(batches, step)
        for image, image_boxes, image_labels in zip(images, boxes, labels, strict=True):
            outside_boxes = np.logical_or(*compute_color_masks(image))
            for (x1, y1, x2, y2), label in zip(image_boxes, image_labels, strict=True):
                outside_boxes[int(y1) : int(np.ceil(y2)), int(x1) : int(np.ceil(x2))] = False
                if label >= 0:
                    assert compute_color_masks(image)[label][
                        int(y1 + 1.5) : int(y2 - 0.5), int(x1 + 1.5) : int(x2 - 0.5)
                    ].all()
            assert not outside_boxes.any()


def test_rotated_box_matches_object(make_batches):
    images, (boxes, labels, _) = get_batch(
        make_batches(augment={"color": 0, "mosaic": 0, "zoom": (0.5, 0.5), "rotation": 40}), 0
    )

    for image, box, label in zip(images, boxes[:, 0], labels[:, 0], strict=True):
        rows, columns = np.nonzero(compute_color_masks(image)[label])
        np.testing.assert_allclose(box, [columns.min(), rows.min(), columns.max() + 1, rows.max() + 1], atol=2)


def test_downscaling_one_axis_preserves_resolution_of_other(make_batches, tmp_path):
    Image.fromarray(np.tile(np.uint8([0, 255])[:, None, None], (48, 128, 3))).save(tmp_path / "stripes.png")
    augment = {"color": 0, "mosaic": 0, "zoom": (1, 1)}

    batches = make_batches([tmp_path / "stripes.png"] * 24, (128, 96), size=(32, 96), augment=augment)

    assert get_batch(batches, 0)[0][:, 24:72, 16].std() > 50


def test_compressed_store_renders_nearly_the_same_pixels(make_batches, tmp_path):
    batches = make_batches()
    expected = get_batch(batches, 0)[0]

    with (tmp_path / "images").open("w+b") as file:
        batches.image_store = FileImageStore(batches.training_set.paths, (96, 64), file, is_compressed=True)
        difference = get_batch(batches, 0)[0].astype(int) - expected
        assert (tmp_path / "images").stat().st_size < len(batches.training_set) * 96 * 64

    assert np.abs(difference).mean() < 5


@pytest.mark.parametrize("flip", [True, False])
def test_flip_option_controls_mirroring(make_batches, flip):
    batches = make_batches(augment={"flip": flip})

    tiles = batches._sample_tile_layout(np.arange(16), np.random.default_rng(0), is_cooldown=False)

    assert (np.linalg.det(tiles.transforms[..., :2]) < 0).any() == flip


def test_windows_contain_objects_at_input_scale(make_batches):
    augment = {"mosaic": 0, "zoom": (1, 1), "color": 0}
    images, (boxes, labels, _) = get_batch(make_batches(size=(192, 128), augment=augment | {"window": (48, 32)}), 0)
    object_fractions = [np.logical_or(*compute_color_masks(image)).mean() for image in images]

    assert images.shape == (16, 32, 48, 3)
    assert np.median(object_fractions) > 0.4
    assert np.median((boxes[:, 0, 2] - boxes[:, 0, 0])[labels[:, 0] >= 0]) > 30


def test_swapped_objects_use_source_labels(make_batches):
    augment = {"color": 0, "mosaic": 0, "zoom": (0.8, 0.8)}
    _, (boxes, labels, _) = get_batch(make_batches(augment=augment), 0)
    images, (same_boxes, new_labels, _) = get_batch(make_batches(augment=augment | {"swap": 1}), 0)

    np.testing.assert_array_equal(boxes, same_boxes)
    assert (labels != new_labels).sum() > 4
    for sample, slot in np.argwhere(labels >= 0):
        x, y = boxes[sample, slot].reshape(2, 2).mean(axis=0).astype(int)
        assert compute_color_masks(images[sample])[new_labels[sample, slot]][y, x]


def test_invert_complements_pixel_values(make_batches):
    plain, inverted = (
        get_batch(make_batches(augment={"color": 0, "invert": probability}), 0)[0] for probability in (0, 1)
    )

    np.testing.assert_array_equal(inverted, 255 - plain)


def test_batch_depends_only_on_seed_and_step(make_batches):
    batches = make_batches()
    images = [get_batch(batches, step)[0] for step in (5, 6, 7)][-1]

    np.testing.assert_array_equal(images, get_batch(make_batches(), 7)[0])
    assert not np.array_equal(images, get_batch(make_batches(seed=1), 7)[0])


def test_grayscale_batches_have_one_channel_and_same_boxes(make_batches):
    color, (boxes, labels, _) = get_batch(make_batches(augment={"color": 0}), 0)
    gray, (gray_boxes, _, _) = get_batch(make_batches(augment={"color": 0}, gray=True), 0)

    np.testing.assert_allclose(gray[..., 0], color @ [0.3, 0.586, 0.114], atol=1.5)
    np.testing.assert_array_equal(boxes, gray_boxes)
    assert not boxes[labels == PADDING_LABEL].any()
