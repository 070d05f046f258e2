from typing import Annotated

from rl_lightning.core.validation import Fixed, FixedOnOrOff, Formerly, as_plain, fields_of, group
from rl_lightning.settings.history import changes, complete, non_default_keys, saved_group


@group
class Inner:
    width: Fixed[int] = 1
    rate: FixedOnOrOff[float | None] = None
    normalize: Annotated[Fixed[bool], Formerly(False)] = True


@group
class Outer:
    inner: Inner = Inner(width=2)
    optional: Inner | None = None
    steps: int = 5


def test_missing_settings_get_the_values_of_their_release():
    completed = complete(fields_of(Outer), {"inner": {"rate": 0.5}})
    inner = {"width": 2, "rate": 0.5, "normalize": False}
    assert completed == {"inner": inner, "optional": None, "steps": 5}
    assert as_plain(saved_group(Outer, {"inner": {"rate": 0.5}})) == completed


def test_each_change_is_judged_by_its_own_mark():
    old = as_plain(Outer(inner={"rate": 0.1}))

    def judged(**settings):
        found = changes(
            fields_of(Outer), old, as_plain(Outer(**{"inner": {"rate": 0.1}} | settings))
        )
        return {change.key: change.is_allowed for change in found}

    assert judged(steps=6, inner={"rate": 0.2}) == {"steps": True, "inner.rate": True}
    assert judged(inner={"width": 3}) == {"inner.width": False, "inner.rate": False}
    assert judged(optional={}) == {"optional": False}


def test_a_value_that_differs_from_the_former_one_is_no_default():
    assert list(non_default_keys(fields_of(Outer), as_plain(Outer(steps=6)))) == [
        "inner.normalize",
        "steps",
    ]
