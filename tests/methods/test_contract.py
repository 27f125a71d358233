"""What every registered method must do on every architecture, and that each ablation option has an effect."""

import model_factories
import pytest
import torch

from hf_sfod import LPLD, LPU, Auto
from hf_sfod.methods import METHODS
from hf_sfod.models import ARCHITECTURES

BUILT_IN_METHODS = sorted(name for name, method in METHODS.items() if method.__module__.startswith("hf_sfod.methods"))
TRAINING_METHODS = [name for name in BUILT_IN_METHODS if METHODS[name].trains]


@pytest.fixture(scope="module", params=[*ARCHITECTURES, "mobilenetv3_small_050-fpn"])
def model(request):
    return model_factories.build_detector(request.param)


@pytest.mark.slow
@pytest.mark.parametrize("name", TRAINING_METHODS)
def test_losses_are_finite_and_only_trainable_parameters_get_gradients(name, model):
    # After a zoom, none of a random model's few proposals may match a label, and the box head then has no gradient.
    method = Auto(max_zoom=1, distort=False) if name == "auto" else METHODS[name]()
    step = model_factories.make_step(method, model)
    losses = method.losses(step)
    assert step.pseudo_labels[0].mask.sum() > 0
    assert all(loss.shape == (2,) and loss.isfinite().all() for loss in losses.values())
    sum(losses.values()).sum().backward()
    assert all(parameter.grad is None for parameter in step.teacher.parameters())
    for key, parameter in [*step.student.named_parameters(), *step.modules.named_parameters()]:
        assert (parameter.grad is not None) == parameter.requires_grad, key
        assert parameter.grad is None or parameter.grad.isfinite().all(), key
    student = step.student
    assert next(student.backbone.parameters()).grad is None
    assert all(norm.weight.grad is None for norm in student.get_batch_norms())
    for module in (student.backbone, student.rpn, student.head, student.classifier, student.regressor):
        assert any(parameter.grad is not None and parameter.grad.any() for parameter in module.parameters())

    for network in (step.teacher, student):
        network.classifier.bias.data[-1] += 100  # every region is now background
    step.modules = method.build_modules(student)  # an empty label cache
    step.images, step.generators, step.pseudo_labels = step.images[:1], step.generators[:1], []
    with torch.no_grad():
        assert all(loss.isfinite().all() for loss in method.losses(step).values())
    assert step.pseudo_labels[0].mask.sum() == 0


@pytest.mark.parametrize("name", TRAINING_METHODS)
def test_losses_do_not_depend_on_the_other_images(name):
    method, model = METHODS[name](), model_factories.build_detector()
    pixels = model_factories.make_images((64, 96), (64, 96), (64, 96))
    batched, single = (method.losses(model_factories.make_step(method, model, batch)) for batch in (pixels, pixels[:1]))
    for key in batched:
        torch.testing.assert_close(batched[key][:1], single[key], rtol=1e-3, atol=1e-5)


RELAXED_MINING = {"class_threshold": 0.6, "overlap_threshold": 0.6}
ABLATIONS = [
    *(
        (LPLD, RELAXED_MINING, change)
        for change in (
            {"hard_label_weight": 0},
            {"distillation_weight": 0},
            {"distillation_weight": 1},
            {"adaptive_weights": False},
            {"distillation": "reverse_kl"},
            {"distillation": "cross_entropy"},
            {"overlap_threshold": 0.1},
            {"background_threshold": 0.2},
            {"class_threshold": 0.4},
            {"confidence_threshold": 0.9},
            {"distance_on": "pooled"},
        )
    ),
    (LPLD, {**RELAXED_MINING, "distillation": "cross_entropy"}, {"distillation": "cross_entropy_and_box"}),
    (LPLD, {"confidence_threshold": 1}, {"mine_without_labels": True}),
    (LPLD, {"class_threshold": 0, "overlap_threshold": 0}, {"strict_mining": True}),
    (LPLD, {"class_threshold": 0, "overlap_threshold": 0.999}, {"overlap_on": "proposals"}),
    *(
        (LPU, {}, change)
        for change in (
            {"pst_weight": 0},
            {"lscl_weight": 0},
            {"confidence_threshold": 1},
            {"confidence_threshold": 0.1},
            {"low_threshold": 0.5},
            {"match_iou": 0.9},
            {"temperature": 0.5},
            {"mixing_partner": "random"},
            {"mixing_partner": "class"},
            {"partner_features": "student"},
            {"soft_as_background": False},
            {"max_soft_proposals": 2},
        )
    ),
    *(
        (Auto, {}, change)
        for change in (
            {"confidence_threshold": 0.2},
            {"max_zoom": 1},
            {"distort": False},
        )
    ),
]


@pytest.fixture(scope="module")
def lite_model():
    model = model_factories.build_detector()
    model.regressor.weight.data *= 300  # so that refined boxes differ from proposals
    return model


@pytest.mark.parametrize(("method", "base", "change"), ABLATIONS, ids=lambda value: getattr(value, "name", str(value)))
def test_ablation_option_changes_the_loss(method, base, change, lite_model):
    methods = (method(**base), method(**{**base, **change}))
    with torch.no_grad():
        before, after = (
            sum(variant.losses(model_factories.make_step(variant, lite_model)).values()).sum().item()
            for variant in methods
        )
    assert after != pytest.approx(before, rel=1e-6)
