import pytest

from hf_sfod.data import match_classes
from hf_sfod.data.benchmarks.catalog import BENCHMARKS
from hf_sfod.errors import InputError


def get_class_names(name):
    return BENCHMARKS[name].class_names


def test_match_classes_accepts_subset_of_model_classes():
    assert list(match_classes(get_class_names("pascal_voc"), get_class_names("watercolor")).values()) == [
        1,
        2,
        6,
        7,
        11,
        14,
    ]
    assert match_classes(get_class_names("cityscapes"), ["Car"]) == {0: 2}


def test_match_classes_ignores_case_and_separators_and_uses_synonyms():
    dataset_names = ["TV Monitor", "unicorn", "motorcycle", "Pedestrian", "potted_plant", "airplane"]
    assert match_classes(get_class_names("pascal_voc"), dataset_names) == {0: 19, 2: 13, 3: 14, 4: 15, 5: 0}


def test_match_classes_prefers_exact_names():
    assert match_classes(["bike", "bicycle"], ["bicycle", "Bike"]) == {0: 1, 1: 0}
    assert match_classes(["Car", "car"], ["car"]) == {0: 1}
    assert match_classes(["bicycle"], ["bike", "bicycle"]) == {1: 0}


@pytest.mark.parametrize("class_map", [["VAN=car", "bus = car"], {"van": "Car", "bus": "car"}])
def test_match_classes_applies_class_map_first_and_merges_classes(class_map):
    assert match_classes(["bus", "car"], ["car", "van", "bus"], class_map) == {0: 1, 1: 1, 2: 1}


@pytest.mark.parametrize(
    ("class_map", "message"),
    [
        (None, r"\(0, 1\) is one of the model's \(car, bus\).*--class_map"),
        (["0=lorry"], "the model has no class lorry"),
        (["2=car"], "the dataset has no class 2"),
        (["0:car"], "not a pair"),
        (["0=car", "0=bus"], "mapped to two classes"),
    ],
)
def test_match_classes_rejects_invalid_class_map(class_map, message):
    with pytest.raises(InputError, match=message):
        match_classes(["car", "bus"], ["0", "1"], class_map)
