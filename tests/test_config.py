import dataclasses
import json

import pytest

from jaxpriv.config import Config, DefenceConfig, EncoderConfig, Schedule, preset
from jaxpriv.errors import JaxprivError


@pytest.mark.parametrize("name", ["quick", "paper"])
def test_settings_survive_json(name):
    config = preset(name, "reconstruction")
    assert Config.from_dict(json.loads(json.dumps(dataclasses.asdict(config)))) == config


@pytest.mark.parametrize(
    ("make", "named"),
    [
        (lambda: EncoderConfig(temperature=0.0), "temperature"),
        (lambda: EncoderConfig(loss="supcom"), "supcon"),
        (lambda: DefenceConfig(attribute_weight=float("nan")), "attribute_weight"),
        (lambda: DefenceConfig(template_size=8), "--defence both"),
        (lambda: DefenceConfig(max_leak={"age": 60}), "between 0 and 1"),
        (lambda: Config(seed=2**32), "seed"),
        (lambda: preset("slow"), "quick"),
    ],
)
def test_a_wrong_setting_is_named(make, named):
    with pytest.raises(JaxprivError, match=named):
        make()


def test_little_data_gets_more_whole_epochs():
    schedule = Schedule(2, 10, "sgd", 0.1, 0.0, min_steps=100)
    assert (schedule.steps(35), schedule.steps(1005)) == (102, 200)


def test_b17_none_clears_a_setting_that_may_be_none():
    limited = preset().defence.replace(max_leak=0.7, template_size=None)
    assert (limited.max_leak, limited.replace(max_leak=None)) == (0.7, preset().defence)
