"""Small synthetic downloads with the layout of the benchmarks' official archives.

    paths = synthetic_datasets.write_archives(synthetic_datasets.build_foggy_cityscapes(4, 2), tmp_path / "downloads")
    prepare(paths, tmp_path / "foggy")

A download maps each archive's name to its members. All images are 96×64 and distinct.
"""

import io
import json
import tarfile
import zipfile
import zlib

import numpy as np
from PIL import Image

WIDTH, HEIGHT = 96, 64
# The rows and columns of each instance id, in drawing order. The person occludes the car's left edge.
INSTANCE_REGIONS = {
    7: np.s_[40:64, 0:96],  # road
    26001: np.s_[20:50, 10:50],
    24000: np.s_[10:56, 4:20],
    26: np.s_[4:16, 60:90],  # a group of cars
    29000: np.s_[20:30, 60:70],  # a caravan
    33002: np.s_[36:60, 70:96],
}
FOG_LEVELS = {"0.005": 0.15, "0.01": 0.3, "0.02": 0.5}


def encode_image(pixels, format="PNG", **save_options):
    stream = io.BytesIO()
    Image.fromarray(pixels).save(stream, format, **save_options)
    return stream.getvalue()


def _generate_noise(name, width=WIDTH, height=HEIGHT):
    return np.random.default_rng(zlib.crc32(name.encode())).integers(0, 60, (height, width, 3), dtype=np.uint8)


def generate_image_file(name, width=WIDTH, height=HEIGHT):
    """Encode noise that is seeded by `name`, in the format of its suffix."""
    return encode_image(_generate_noise(name, width, height), "PNG" if name.lower().endswith(".png") else "JPEG")


def write_files(files, directory):
    for name, content in files.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return directory


def write_extracted(download, directory):
    """Extract all archives into `directory`, and return the `paths` for `prepare`."""
    return [write_files({name: content for files in download.values() for name, content in files.items()}, directory)]


def write_archives(download, directory):
    """Return the `paths` for `prepare`. Members are stored in reverse order, because real archives are unsorted."""
    directory.mkdir(parents=True, exist_ok=True)
    for archive_name, files in download.items():
        members = [(name, data if isinstance(data, bytes) else data.encode()) for name, data in reversed(files.items())]
        if archive_name.endswith(".zip"):
            with zipfile.ZipFile(directory / archive_name, "w", zipfile.ZIP_DEFLATED) as archive:
                for name, content in members:
                    archive.writestr(name, content)
        else:
            with tarfile.open(directory / archive_name, "w" if archive_name.endswith(".tar") else "w:gz") as archive:
                for name, content in members:
                    entry = tarfile.TarInfo(name)
                    entry.size = len(content)
                    archive.addfile(entry, io.BytesIO(content))
    return [directory / name for name in download]


def _generate_frame_names(train_count, val_count):
    for split, city, count in (("train", "aachen", train_count), ("val", "munster", val_count), ("test", "berlin", 1)):
        for index in range(count):
            yield f"{split}/{city}/{city}_{index:06d}_000019"


def _render_street(frame, fog=0.0):
    pixels = _generate_noise(frame)
    for instance, region in INSTANCE_REGIONS.items():
        pixels[region] += np.random.default_rng(instance // 1000 or instance).integers(40, 190, 3, dtype=np.uint8)
    return encode_image((pixels * (1 - fog) + 220 * fog).astype(np.uint8))


def _build_mask_archive(train_count, val_count):
    mask = np.zeros((HEIGHT, WIDTH), np.uint16)
    for instance, region in INSTANCE_REGIONS.items():
        mask[region] = instance
    files = {}
    for frame in _generate_frame_names(train_count, val_count):
        files[f"gtFine/{frame}_gtFine_instanceIds.png"] = encode_image(mask)
        files[f"gtFine/{frame}_gtFine_color.png"] = generate_image_file("color.png")
    return {"gtFine_trainvaltest.zip": files}


def build_cityscapes(train_count=2, val_count=1):
    images = {
        f"leftImg8bit/{frame}_leftImg8bit.png": _render_street(frame)
        for frame in _generate_frame_names(train_count, val_count)
    }
    return {"leftImg8bit_trainvaltest.zip": images, **_build_mask_archive(train_count, val_count)}


def build_foggy_cityscapes(train_count=2, val_count=1):
    images = {
        f"leftImg8bit_foggy/{frame}_leftImg8bit_foggy_beta_{beta}.png": _render_street(frame, fog)
        for frame in _generate_frame_names(train_count, val_count)
        for beta, fog in FOG_LEVELS.items()
    }
    return {"leftImg8bit_trainvaltest_foggy.zip": images, **_build_mask_archive(train_count, val_count)}


def build_voc_xml(objects, width=WIDTH, height=HEIGHT):
    """Each of `objects` is name, xmin, ymin, xmax, ymax and optionally extra XML elements."""
    lines = ["<annotation>", f"<size><width>{width}</width><height>{height}</height></size>"]
    for name, x1, y1, x2, y2, *extra_elements in objects:
        corners = f"<xmin>{x1}</xmin><ymin>{y1}</ymin><xmax>{x2}</xmax><ymax>{y2}</ymax>"
        lines.append(f"<object><name>{name}</name>{''.join(extra_elements)}<bndbox>{corners}</bndbox></object>")
    return "\n".join([*lines, "</annotation>"])


def _build_voc_files(root, lists, objects, suffix=".jpg"):
    files = {f"{root}/ImageSets/Main/{name}.txt": "\n".join(ids) + "\n" for name, ids in lists.items()}
    for stem in (line.removesuffix(suffix) for ids in lists.values() for line in ids):
        files[f"{root}/JPEGImages/{stem}{suffix}"] = generate_image_file(stem + suffix)
        files[f"{root}/Annotations/{stem}.xml"] = build_voc_xml(objects)
    return files


_HEAD_PART_XML = (
    "<part><name>head</name><bndbox><xmin>2</xmin><ymin>2</ymin><xmax>5</xmax><ymax>5</ymax></bndbox></part>"
)
_VOC_OBJECTS = [("person", 1, 1, 20, 40, _HEAD_PART_XML), ("dog", 31, 21, 60.5, 64, "<difficult>1</difficult>")]
_SIM10K_OBJECTS = [("car", 0, 11, 30, 40), ("motorbike", 41, 11, 50, 30)]


def build_sim10k():
    files = _build_voc_files("VOC2012", {"trainval10k": ["3399415", "3399416"]}, _SIM10K_OBJECTS)
    parts = {"repro_10k_images": "JPEGImages", "repro_10k_annotations": "Annotations", "repro_image_sets": "ImageSets"}
    return {f"{name}.tgz": {path: files[path] for path in files if part in path} for name, part in parts.items()}


def build_pascal_voc():
    return {
        "VOCtrainval_06-Nov-2007.tar": _build_voc_files(
            "VOCdevkit/VOC2007", {"train": ["000005"], "trainval": ["000005", "000007"]}, _VOC_OBJECTS
        ),
        "VOCtrainval_11-May-2012.tar": _build_voc_files(
            "VOCdevkit/VOC2012", {"trainval": ["2008_000002"], "unused": ["2007_000027"]}, _VOC_OBJECTS
        ),
        "VOCtest_06-Nov-2007.tar": _build_voc_files("VOCdevkit/VOC2007", {"test": ["000001"]}, _VOC_OBJECTS),
    }


def build_artwork(name):
    """Clipart, Watercolor or Comic. One annotation states the wrong size, and `extra` has dummy boxes."""
    files = _build_voc_files(name, {"train": ["322583407", "681633840"], "test": ["100000001"]}, _VOC_OBJECTS)
    files[f"{name}/Annotations/681633840.xml"] = build_voc_xml(_VOC_OBJECTS, 594, 600)
    return {f"{name}.zip": files | _build_voc_files(name, {"extra": ["999"]}, [("cat", 1, 1, 1, 1)])}


def build_kitti():
    rows = [("Car", "10.5 20.25 40.5 50.25"), ("Van", "50 10 70 30"), ("DontCare", "1 1 9 9")]
    labels = "".join(f"{name} 0.00 0 1.85 {box} 1.67 1.87 3.69 -16.53 2.39 58.49 1.57\n" for name, box in rows)
    images = ["training/image_2/000000.png", "training/image_2/000001.png", "testing/image_2/000000.png"]
    return {
        "data_object_image_2.zip": {name: generate_image_file(name) for name in images},
        "data_object_label_2.zip": {f"training/label_2/00000{index}.txt": labels for index in range(2)},
    }


def build_bdd100k(release=2020):
    """Each split has four images: daytime with labels, daytime without labels, night, and one without an entry."""
    names = ["pedestrian", "motorcycle", "other vehicle"] if release == 2020 else ["person", "motor"]
    labels = [
        {"category": name, "box2d": {"x1": 20 * index, "y1": 10, "x2": 20 * index + 9, "y2": 29}}
        for index, name in enumerate([*names, "traffic light"])
    ] + [{"category": "lane", "poly2d": [{"vertices": [[0, 0], [5, 5]]}]}]
    images, label_files = {}, {}
    for split in ("train", "val"):
        ids = [f"{split[0]}000f77{letter}-6257be58.jpg" for letter in "abcd"]
        images |= {f"bdd100k/images/100k/{split}/{name}": generate_image_file(name) for name in ids}
        frames = [
            {"name": ids[0], "attributes": {"timeofday": "daytime"}, "labels": labels},
            {"name": ids[1], "attributes": {"timeofday": "daytime"}},
            {"name": ids[2], "attributes": {"timeofday": "night"}, "labels": labels},
        ]
        name = f"det_20/det_{split}" if release == 2020 else f"bdd100k_labels_images_{split}"
        label_files[f"bdd100k/labels/{name}.json"] = json.dumps(frames)
    archive = "bdd100k_det_20_labels_trainval.zip" if release == 2020 else "bdd100k_labels_release.zip"
    return {"bdd100k_images_100k.zip": images, archive: label_files}


def build_voc_conversions(cityscapes_directory="cityscape"):
    """The `dataset` directory of LPLD's and IRG's code, whose `test_s` repeats an image of `train_s`."""
    clear = [f"source_aachen_00000{index}_000019_leftImg8bit" for index in range(2)]
    foggy = [f"target_aachen_00000{index}_000019_leftImg8bit_foggy_beta_0.02" for index in range(3)]
    lists = {"train_s": clear, "test_s": clear[:1], "train_t": foggy[:2], "test_t": foggy[2:]}
    street = [("car", 11, 21, 40, 50), ("motorbike", 51, 11, 70, 30)]
    files = {
        **_build_voc_files(f"dataset/{cityscapes_directory}/VOC2007", lists, street),
        **_build_voc_files("dataset/sim10k/VOC2012", {"val": ["3399415.jpg", "3399416.jpg"]}, street),
        **_build_voc_files("dataset/kitti/VOC2012", {"trainval": ["000000", "000001"]}, street, ".png"),
        **_build_voc_files("dataset/bdd/VOC2007", {"train": ["a-1", "a-2"], "test": ["b-1"]}, street),
        **_build_voc_files("dataset/watercolor", {"trainval": ["1", "2"], "test": ["3"]}, street),
    }
    return {"dataset.zip": files}
