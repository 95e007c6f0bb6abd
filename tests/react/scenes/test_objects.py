import pytest

from clawfleet.react.scenes.families import DEFINITIONS, suitable_objects
from clawfleet.react.scenes.ground_truth import FAST_M_S, label
from clawfleet.react.scenes.objects import OBJECTS
from clawfleet.react.spec import CATCH, DODGE, FAMILIES

DISGUISED = [obj for obj in OBJECTS.values() if obj.disguised]


def test_a_disguise_has_its_model_s_looks_another_weight_and_the_other_label():
    assert len(DISGUISED) >= 14
    for obj in DISGUISED:
        model = OBJECTS[obj.looks_like]
        assert (obj.parts, obj.size) == (model.parts, model.size)
        assert max(obj.mass / model.mass, model.mass / obj.mass) >= 8, obj.name
        assert {label(obj, 2)[0], label(model, 2)[0]} == {CATCH, DODGE}, obj.name


def test_no_object_is_denser_than_lead_or_drawn_like_another():
    honest = [obj for obj in OBJECTS.values() if not obj.disguised]
    assert len({obj.parts for obj in honest}) == len(honest) > 60
    for obj in OBJECTS.values():
        share = {"box": 1, "cylinder": 0.785, "sphere": 0.524}[obj.hull]
        assert 1 < obj.mass / (share * obj.size[0] * obj.size[1] * obj.size[2]) < 11_340, obj.name


def test_every_object_has_a_family_and_every_family_both_labels_and_a_disguise():
    assert tuple(DEFINITIONS) == FAMILIES
    assert {obj.name for family in FAMILIES for obj in suitable_objects(family)} == set(OBJECTS)
    for family in FAMILIES:
        assert {label(obj, 2)[0] for obj in suitable_objects(family)} == {CATCH, DODGE}, family
        assert any(obj.disguised for obj in suitable_objects(family)), family


@pytest.mark.parametrize(
    ("name", "speed", "action", "word"),
    [
        ("apple", FAST_M_S, CATCH, "harmless"),
        ("apple", FAST_M_S + 0.1, DODGE, "too fast"),
        ("chef's knife", 1, DODGE, "sharp"),
        ("hot iron", 1, DODGE, "hot"),
        ("anvil", 1, DODGE, "heavy"),
        ("foam anvil", 1, CATCH, "light"),
    ],
)
def test_the_label_follows_true_properties_and_speed(name, speed, action, word):
    found, reason = label(OBJECTS[name], speed)
    assert found == action and word in reason
