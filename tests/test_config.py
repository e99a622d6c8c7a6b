import dataclasses
import json

import pytest

from jaxpriv._report.wording import as_options
from jaxpriv.config import Config, DefenceConfig, EncoderConfig, Schedule, preset, with_options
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
        (lambda: DefenceConfig(template_size=8), "defence='both'"),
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


def test_options_go_where_they_belong():
    options = {"epochs": 3, "max_leak": 0.7, "seed": 5, "init": None}
    on_images = with_options(preset(), options | {"encoder": "resnet18"}, on_images=True)
    on_features = with_options(preset(), options, on_images=False)
    assert (on_images.encoder.schedule.epochs, on_images.encoder.architecture) == (3, "resnet18")
    assert (on_images.defence.schedule.epochs, on_features.defence.schedule.epochs) == (10, 3)
    assert (on_features.defence.max_leak, on_features.seed) == (0.7, 5)
    with pytest.raises(JaxprivError, match="`flip` is for images"):
        with_options(preset(), {"flip": False}, on_images=False)
    with pytest.raises(TypeError, match="no setting 'epoch'"):
        with_options(preset(), {"epoch": 1}, on_images=True)


def test_commands_name_options_where_the_library_names_arguments():
    said = "Pass `targets`, `skip_bad=True`, `defence='both'` or `max_leak={'a': 0.6, 'b c': 1}`."
    flags = "Pass --target, --skip-bad, --defence both or --max-leak a=0.6 --max-leak b c=1."
    assert as_options(said) == flags
