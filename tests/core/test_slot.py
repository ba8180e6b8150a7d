import pytest

from diffcheck import Spec, check
from diffcheck.core.slot import OUTPUT, Role, Slot

LABELS = {
    "output": OUTPUT,
    "output 1": Slot(Role.OUTPUT, "", 1),
    "gradient of x": Slot.gradient("x"),
    "gradient of output": Slot.gradient("output"),
    "tangent of gradient of x": Slot.gradient("x").tangent,
    "new value of mean": Slot(Role.STATE, "mean"),
    "parameter 0": Slot(Role.PARAMETER, "", 0),
}


@pytest.mark.parametrize(("label", "slot"), LABELS.items())
def test_a_label_is_made_and_parsed(label, slot):
    assert (str(slot), Slot.parse(label)) == (label, slot)


@pytest.mark.parametrize("label", ["x", "outputs", "output x", "gradient of ", "tangent of "])
def test_other_text_names_no_result(label):
    assert Slot.parse(label) is None


@pytest.mark.parametrize("name", ["upstream", "output", "gradient"])
def test_an_input_may_be_named_like_a_label(name):
    def kernel(x):
        return x * 2, lambda g: g * 3

    spec = Spec(f"{name}[N]", lambda x: (x * 2, lambda g: g * 2), framework="numpy")
    finding = check(kernel, spec, framework="numpy", dtypes="float32").findings[0]
    assert (finding.title, len(finding.case.values)) == (f"wrong gradient of {name}", 2)
