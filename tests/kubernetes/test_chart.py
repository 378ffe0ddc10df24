"""The Helm chart, and the kustomizations that are written from it."""

import shutil
import subprocess

import pytest
import yaml

from control_plane import CHART, MANIFESTS, NAMESPACE, ControlPlane
from testhost import BIN, PROJECT, checked

KUSTOMIZATIONS = {
    "host": MANIFESTS,
    "in-pod": MANIFESTS / "in-pod",
    "driver-container": MANIFESTS / "driver-container",
    "talos": PROJECT / "talos/agent",
}


def by_name(text):
    """The objects of a manifest. kustomize puts a digest after the name of the settings."""
    for name in {word for word in text.split() if word.startswith("migd-settings-")}:
        text = text.replace(name, "migd-settings")
    return {(it["kind"], it["metadata"]["name"]): it for it in yaml.safe_load_all(text) if it}


def test_the_kustomizations_are_written_from_the_chart(tmp_path):
    for folder in "kubernetes", "talos/agent":
        shutil.copytree(PROJECT / folder, tmp_path / folder)
    checked([MANIFESTS / "render", tmp_path])
    for folder in "kubernetes", "talos/agent":
        checked(["diff", "-ru", PROJECT / folder, tmp_path / folder])


@pytest.mark.parametrize("variant", KUSTOMIZATIONS)
def test_helm_and_kustomize_give_the_same_objects(plane, variant):
    plane.helm("lint", "--strict", CHART, "--set", f"variant={variant}")
    from_helm = by_name(plane.helm("template", "migd", CHART, "--no-hooks", "--set", f"variant={variant}"))
    from_kustomize = by_name(plane.kubectl("kustomize", KUSTOMIZATIONS[variant]))
    for objects in from_helm, from_kustomize:
        objects.get(("ConfigMap", "migd-settings"), {}).pop("metadata", None)
    # Helm's way to replace the pods when the settings change.
    annotations = from_helm["DaemonSet", "mig-node-agent"]["spec"]["template"]["metadata"].pop("annotations", {})
    assert list(annotations) == ["checksum/settings"] * (("ConfigMap", "migd-settings") in from_helm)
    assert from_helm == from_kustomize

    (agent,) = from_helm["DaemonSet", "mig-node-agent"]["spec"]["template"]["spec"]["containers"]
    variables = {it["name"]: it.get("value") for it in agent["env"]}
    assert (variables["MIGD_MAX_CHANGING"], variables["MIGD_MAX_FAILURES"]) == ("1", "3")
    assert ("MIGD_GUARD_BOOT" in variables) == (variant != "host")


def test_the_chart_has_the_programs_version():
    version = subprocess.check_output([BIN / "mig-node-agent", "--version"], text=True).split()[-1]
    chart = yaml.safe_load((CHART / "Chart.yaml").read_text())
    assert (chart["version"], chart["appVersion"]) == (version, version)


@pytest.mark.parametrize(
    "value",
    ["variant=inpod", "drain=yes", "rollout.maxChanging=-1", "rollout.max=1", "withreboot=true", "pluginSelector=a"],
)
def test_the_schema_names_a_wrong_value(plane, value):
    refused = plane.run("helm", "template", "migd", CHART, "--set", value, check=False)
    assert refused.returncode != 0 and value.split("=")[0].split(".")[-1] in refused.stderr


def test_values_reach_the_pod_as_text(plane, tmp_path):
    text = '\n  # "{{ odd }}": 日本語\nversion: v1\n'
    values = {"layouts": text, "env": {"MIGD_DRAIN_TIMEOUT": "2h", "MIGD_STARTUP_TAINT": "", "WITH_REBOOT": "on"}}
    values |= {"rollout": {"maxChanging": 10}, "drain": "evict", "image": {"pullSecrets": ["123"]}}
    values |= {"nodeSelector": {"pool": "true"}, "podAnnotations": {"a": "b: c"}, "operatorNamespace": "007"}
    (tmp_path / "values.yaml").write_text(yaml.safe_dump(values))
    rendered = plane.helm("template", "migd", CHART, "--values", tmp_path / "values.yaml")
    (tmp_path / "all.yaml").write_text(rendered)
    plane.kubectl("apply", "--dry-run=server", "-f", tmp_path / "all.yaml")

    objects = by_name(rendered)
    (agent,) = objects["DaemonSet", "mig-node-agent"]["spec"]["template"]["spec"]["containers"]
    variables = {it["name"]: it.get("value") for it in agent["env"]}
    expected = values["env"] | {"MIGD_MAX_CHANGING": "10", "DEFAULT_GPU_CLIENTS_NAMESPACE": "007"}
    assert {name: variables[name] for name in expected} == expected
    assert objects["ConfigMap", "migd-layouts"]["data"]["config.yaml"] == text
    assert objects["ClusterRoleBinding", "mig-node-agent-evict"]["subjects"][0]["namespace"] == NAMESPACE


@pytest.mark.slow
def test_an_uninstall_whose_image_never_starts_ends_and_names_the_way_out(tmp_path, request):
    plane = ControlPlane(tmp_path)
    request.addfinalizer(plane.stop)
    plane.start(real_kubelet=True)  # It has the Job controller and no node, so no pod starts.
    plane.helm("install", "--create-namespace", "migd", CHART)
    refused = plane.run("helm", "--namespace", NAMESPACE, "uninstall", "migd", check=False)
    assert "pass-no-hooks" in refused.stderr and "Job Failed" in refused.stderr
    plane.helm("uninstall", "--no-hooks", "migd")
    assert plane.helm("list", "--short") == ""
    assert "migd-" not in plane.kubectl("-n", NAMESPACE, "get", "jobs,clusterroles,serviceaccounts", "-o", "name")
