"""D1, D2: every filter, format and list of the scripts, through the Cloud SDK's own parsers.

It runs no gcloud command, and is skipped where the SDK is not installed.
"""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.pods.cloud import Cloud

GCLOUD = shutil.which("gcloud")
LIBRARY = GCLOUD and Path(GCLOUD).resolve().parents[1] / "lib"
pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not (LIBRARY and LIBRARY.is_dir()), reason="needs the Cloud SDK"),
]

PARSE = """
import io, json, sys
sys.path[:0] = [sys.argv[1], sys.argv[1] + "/third_party"]
from googlecloudsdk.calliope import arg_parsers
from googlecloudsdk.command_lib.storage import regex_util
from googlecloudsdk.core.resource import resource_filter, resource_printer, resource_transform
from googlecloudsdk.core.resource import resource_projection_spec

symbols = resource_projection_spec.ProjectionSpec(symbols=resource_transform.GetTransforms())
results = []
for flags, resources in json.load(sys.stdin):
    if "--exclude" in flags:
        excluded = regex_util.Patterns(arg_parsers.ArgList()(flags["--exclude"]))
        results.append([name for name in resources if not excluded.match(name)])
        continue
    if "--filter" in flags:
        selects = resource_filter.Compile(flags["--filter"], defaults=symbols).Evaluate
        resources = list(filter(selects, resources))
    resource_printer.Print(resources, flags["--format"], out=(out := io.StringIO()))
    results.append(out.getvalue().splitlines())
print(json.dumps(results))
"""

NAMES = ("my-jaxpriv-a", "jaxpriv-a", "jaxpriv-ab")
QUEUED = [
    {
        "name": f"projects/p/locations/us-east5-b/queuedResources/{name}",
        "state": {"state": f"state of {name}", "failedData": {"error": {"message": f"why {name}"}}},
    }
    for name in NAMES
]
MACHINE = {
    "instance": "https://www.googleapis.com/compute/v1/projects/p/zones/z/instances/host-a",
    "instanceStatus": "RUNNING",
    "lastAttempt": {"errors": {"errors": [{"code": "QUOTA_EXCEEDED", "message": "why"}]}},
}
IN_REGIONS = [{"name": n, "region": f"regions/{r}"} for n in NAMES for r in ("us-east5", "us-east")]
FILES = [".lock", "run.json", *(f"checkpoints/{s}/0/x" for s in ("encoder", "defence", "model"))]


def service_and_meaning(call, flags):
    """What the service would send for a call, and what the script takes the answer to be."""
    asks_why = "message" in flags.get("--format", "")
    if "--exclude" in flags:
        return FILES, ["run.json", "checkpoints/model/0/x"]
    if "queued-resources" in call:
        return QUEUED, ["why jaxpriv-a" if asks_why else "state of jaxpriv-a"]
    if "list-instances" in call:
        return [MACHINE], ["why" if asks_why else "host-a\tRUNNING"]
    if "resource-policies" in call:
        return IN_REGIONS, ["jaxpriv-a"]
    if "describe" in call:
        return [{"location": "US-EAST5"}], ["US-EAST5"]
    if "get-iam-policy" in call:
        return [], ["[]"]
    return [{"name": name} for name in NAMES], ["jaxpriv-a"]


@pytest.mark.parametrize(("route", "count"), [("tpu-api", 5), ("compute", 8)])
def test_the_sdk_selects_what_the_scripts_mean(tmp_path, route, count):
    cloud = Cloud(tmp_path)
    cloud.set(f"ROUTE={route}")
    cloud.arrange("states", "ACCEPTED")
    cloud.pod("run")
    questions, meant = [], []
    for call in {tuple(call["arguments"]) for call in cloud.calls("gcloud")}:
        flags = dict(word.partition("=")[::2] for word in call if word.startswith("--"))
        if flags.keys() & {"--filter", "--format", "--exclude"}:
            resources, meaning = service_and_meaning(call, flags)
            questions.append((flags, resources))
            meant.append(meaning)
    offline = {"CLOUDSDK_CONFIG": str(tmp_path), "CLOUDSDK_CORE_CHECK_GCE_METADATA": "false"}
    answers = subprocess.check_output(
        [sys.executable, "-S", "-c", PARSE, LIBRARY],
        input=json.dumps(questions),
        text=True,
        env=offline,
    )
    assert json.loads(answers) == meant
    assert len(meant) == count
