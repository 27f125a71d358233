"""The benchmarks that `prepare` supports."""

from functools import partial

from hf_sfod.data.benchmarks import bdd100k, cityscapes, kitti, voc_style
from hf_sfod.data.benchmarks.benchmark import Benchmark, Configs, Download
from hf_sfod.errors import InputError

CUSTOM_NAME = "custom"

_STREET_CLASSES = tuple(cityscapes.CLASSES_BY_LABEL_ID.values())
_ARTWORK_CLASSES = ("bicycle", "bird", "car", "cat", "dog", "person")
_CITYSCAPES_CITATION = "Cordts et al., The Cityscapes Dataset for Semantic Urban Scene Understanding, CVPR 2016."
_CITYSCAPES_LICENSE = "The Cityscapes terms allow non-commercial use, and forbid redistribution."
_CITYSCAPES_PROTOCOL = (
    "A box is the bounding box of an instance's visible pixels. Caravans and trailers are excluded.",
    "A group of objects is one non-crowd box, as in the papers' data, unless a note below says otherwise.",
    "The official test split has no public labels and is excluded.",
)
_VOC_COORDINATES = "VOC coordinates are 1-based, so 1 is subtracted from xmin and ymin."


def _build_artwork_benchmark(
    name: str, title: str, class_names: tuple[str, ...], split_size: int, *protocol: str
) -> Benchmark:
    return Benchmark(
        name=name,
        title=title,
        homepage="https://github.com/naoto0804/cross-domain-detection",
        citation="Inoue et al., Cross-Domain Weakly-Supervised Object Detection through Progressive Domain "
        "Adaptation, CVPR 2018.",
        license="For research and education. The artists hold the copyright of the images.",
        class_names=class_names,
        official_sizes={"train": split_size, "test": split_size},
        protocol=(
            "Adapt on train and evaluate on test. Only the images in those lists are read.",
            _VOC_COORDINATES,
            *protocol,
        ),
        matches_download=partial(voc_style.is_artwork, name),
        read_configs=voc_style.read_artwork,
    )


_ALL_BENCHMARKS = (
    Benchmark(
        name="cityscapes",
        title="Cityscapes",
        homepage="https://www.cityscapes-dataset.com/downloads",
        citation=_CITYSCAPES_CITATION,
        license=_CITYSCAPES_LICENSE,
        forbids_redistribution=True,
        class_names=_STREET_CLASSES,
        official_sizes={"train": 2975, "validation": 500},
        protocol=_CITYSCAPES_PROTOCOL,
        matches_download=cityscapes.is_cityscapes,
        read_configs=cityscapes.read_cityscapes,
    ),
    Benchmark(
        name="foggy_cityscapes",
        title="Foggy Cityscapes",
        homepage="https://www.cityscapes-dataset.com/downloads",
        citation="Sakaridis, Dai and Van Gool, Semantic Foggy Scene Understanding with Synthetic Data, IJCV 2018. "
        + _CITYSCAPES_CITATION,
        license=_CITYSCAPES_LICENSE,
        forbids_redistribution=True,
        class_names=_STREET_CLASSES,
        official_sizes={"train": 2975, "validation": 500},
        protocol=("Each fog level is a config. The papers use the default, beta 0.02.", *_CITYSCAPES_PROTOCOL),
        matches_download=cityscapes.is_foggy_cityscapes,
        read_configs=cityscapes.read_foggy_cityscapes,
    ),
    Benchmark(
        name="sim10k",
        title="Sim10k",
        homepage="https://fcav.engin.umich.edu/projects/driving-in-the-matrix",
        citation="Johnson-Roberson et al., Driving in the Matrix: Can Virtual Worlds Replace Human-Generated "
        "Annotations for Real World Tasks?, ICRA 2017.",
        license="The dataset's README states no data license.",
        class_names=("car",),
        official_sizes={"train": 10_000},
        protocol=("Only the class car is included.", _VOC_COORDINATES),
        matches_download=voc_style.is_sim10k,
        read_configs=voc_style.read_sim10k,
    ),
    Benchmark(
        name="kitti",
        title="KITTI",
        homepage="https://www.cvlibs.net/datasets/kitti/eval_object.php",
        citation="Geiger, Lenz and Urtasun, Are We Ready for Autonomous Driving? The KITTI Vision Benchmark Suite, "
        "CVPR 2012.",
        license="CC BY-NC-SA 3.0.",
        class_names=("car",),
        official_sizes={"train": 7481},
        protocol=(
            "Only the class Car is included, unless a note below says otherwise. DontCare regions are excluded.",
        ),
        matches_download=kitti.is_kitti,
        read_configs=kitti.read_kitti,
    ),
    Benchmark(
        name="pascal_voc",
        title="Pascal VOC 2007 and 2012",
        homepage="https://www.robots.ox.ac.uk/~vgg/projects/pascal/VOC/",
        citation="Everingham et al., The PASCAL Visual Object Classes (VOC) Challenge, IJCV 2010.",
        license="The photographs come from Flickr, whose terms of use apply.",
        class_names=voc_style.VOC_CLASSES,
        official_sizes={"train": 5011 + 11_540, "test": 4952},
        protocol=("train is the trainval of both years, and test is the test of 2007.", _VOC_COORDINATES),
        matches_download=voc_style.is_pascal_voc,
        read_configs=voc_style.read_pascal_voc,
    ),
    _build_artwork_benchmark(
        "clipart", "Clipart1k", voc_style.VOC_CLASSES, 500, "The config all has every image in both splits."
    ),
    _build_artwork_benchmark("watercolor", "Watercolor2k", _ARTWORK_CLASSES, 1000),
    _build_artwork_benchmark("comic", "Comic2k", _ARTWORK_CLASSES, 1000),
    Benchmark(
        name="bdd100k",
        title="BDD100k daytime",
        homepage="https://bdd-data.berkeley.edu",
        citation="Yu et al., BDD100K: A Diverse Driving Dataset for Heterogeneous Multitask Learning, CVPR 2020.",
        license="For education, research and other non-profit use, with the copyright notice of the University of "
        "California.",
        class_names=tuple(name for name in _STREET_CLASSES if name != "train"),
        official_sizes={"train": 36_728, "validation": 5258},
        protocol=(
            "Only images whose time of day is daytime are included. Classes use the Cityscapes names.",
            "Other person, other vehicle and trailer are crowd regions of person, car and truck.",
            "The original x2 and y2 are inclusive, so 1 is added to them.",
        ),
        matches_download=bdd100k.is_bdd100k,
        read_configs=bdd100k.read_bdd100k,
    ),
)
BENCHMARKS = {benchmark.name: benchmark for benchmark in _ALL_BENCHMARKS}
_NAME_ALIASES = {
    **{"foggy": "foggy_cityscapes", "voc": "pascal_voc", "bdd": "bdd100k"},
    **{"clipart1k": "clipart", "watercolor2k": "watercolor", "comic2k": "comic"},
}


def find_benchmark(download: Download) -> Benchmark | None:
    """Return the benchmark that `--name` specifies or that the files match, or None for a custom dataset."""
    if download.options.name:
        name = download.options.name.lower().replace("-", "_")
        name = _NAME_ALIASES.get(name, name)
        valid_names = [*BENCHMARKS, CUSTOM_NAME]
        if name not in valid_names:
            raise InputError(f"--name: there is no benchmark {name}. Choose from: {', '.join(valid_names)}.")
        return BENCHMARKS.get(name)
    matches = [benchmark for benchmark in _ALL_BENCHMARKS if benchmark.matches_download(download)]
    if len(matches) > 1:
        names = ", ".join(benchmark.name for benchmark in matches)
        raise InputError(f"The inputs contain several benchmarks: {names}. Choose one with --name.")
    return matches[0] if matches else None


def read_benchmark(benchmark: Benchmark, download: Download) -> Configs:
    """Read every config and split, with only the benchmark's classes."""
    configs = benchmark.read_configs(benchmark, download)
    class_aliases = {}
    if download.options.vans_as_cars and benchmark.name == "kitti":
        class_aliases["van"] = "car"
        download.notes.append("The class Van is mapped to car.")
    examples = [example for splits in configs.values() for split in splits.values() for example in split]
    # Configs can refer to the same annotation object, whose boxes must be counted once.
    unique_examples = {id(example.annotation): example for example in examples}
    benchmark.filter_classes(list(unique_examples.values()), download, class_aliases)
    return configs
