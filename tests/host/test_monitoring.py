"""The files that monitoring reads, and the manual's queries and alerts."""

import json
import re
import time

import pytest

from host_checks import outcome, paused_apply
from testhost import DEADLINE, PROJECT, checked, eventually

METRICS = "/var/lib/prometheus/node-exporter/migd.prom"
FEATURES = "/etc/kubernetes/node-feature-discovery/features.d/migd"
RULES = PROJECT / "etc/examples/alerts.yml"


def samples(host):
    text = host.run(["cat", METRICS], user="tester").stdout
    checked(["promtool", "check", "metrics"], input=text)
    return {name: float(value) for name, value in (line.rsplit(" ", 1) for line in text.splitlines() if line[0] != "#")}


def features(host):
    return {line.removeprefix("nvidia.com/migd.host.") for line in host.read(FEATURES).splitlines()}


def test_metrics_and_features_follow_the_hardware(hosts):
    host = hosts("2xA100-80GB", boot=False)
    host.write(FEATURES, "")
    host.configure(f'[drift]\ninterval = "1s"\n[publish]\nmetrics-file = "{METRICS}"\nfeatures-file = "{FEATURES}"')
    host.stand_in("kubelet.service")
    host.boot()
    eventually(lambda: features(host) == {"state=unmanaged", "mode=disabled", "layout=none"}, "the first read is out")

    name = 'team "a"\\b'
    entry = {"devices": [0], "mig-enabled": True, "mig-devices": {"1g.10gb+me": 1, "3g.40gb": 1}}
    job = host.migctl("apply -f -", input=json.dumps({"mig-configs": {name: [entry]}}))
    gpu = 'gpu="0",address="0000:07:00.0"'
    expected = {
        'migd_state{state="ready"}': 1,
        'migd_state{state="drifted"}': 0,
        'migd_layout_info{layout="team \\"a\\"\\\\b"}': 1,
        f'migd_instances{{{gpu},profile="1g.10gb+me"}}': 1,
        f'migd_instances_busy{{{gpu},profile="3g.40gb"}}': 0,
        f'migd_instances_free{{{gpu},profile="3g.40gb"}}': 1,
        f'migd_instances_room{{{gpu},profile="2g.20gb"}}': 1,
        "migd_read_timestamp_seconds": pytest.approx(time.time(), abs=DEADLINE),
        f"migd_gpu_drifted{{{gpu}}}": 0,
        "migd_reboot_required": 0,
        'migd_jobs_total{result="applied"}': 1,
        "migd_last_outage_seconds": pytest.approx(job["outage_seconds"]),
    }
    now = samples(host)
    assert {key: now[key] for key in expected} == expected
    assert features(host) == {"state=ready", "mode=mixed", "layout=team__a__b"}

    host.sim("destroy 0")
    eventually(lambda: features(host) == {"state=drifted", "mode=mixed", "layout=none"}, "the drift is published")
    now = samples(host)
    assert now[f"migd_gpu_drifted{{{gpu}}}"] == 1
    assert not any(key.startswith("migd_instances{") for key in now)

    host.run("systemctl restart migd")
    host.sim("passthrough 1")
    host.migctl("apply all-1g --gpu 1 --reboot=never", code=5)
    now = samples(host)
    assert now["migd_reboot_required"] == 1
    assert now['migd_jobs_total{result="applied"}'] == now['migd_jobs_total{result="reboot-required"}'] == 1


def check_query(folder, series, query, expected, at="1m"):
    """Runs a query in promtool beside the example rules. `series` and `expected` map labels to values."""
    test = {
        "interval": "1m",
        "input_series": [{"series": name, "values": values} for name, values in series.items()],
        "promql_expr_test": [
            {
                "expr": query,
                "eval_time": at,
                "exp_samples": [{"labels": labels, "value": value} for labels, value in expected.items()],
            }
        ],
    }
    (folder / "test.yml").write_text(json.dumps({"rule_files": [str(RULES)], "tests": [test]}))
    checked(["promtool", "test", "rules", folder / "test.yml"])


def check_the_manuals_join(folder, host, now):
    """dcgm-exporter has a series for each GPU instance, and one with no id for each GPU that has MIG off."""
    ids = {it["profile"]: it["id"] for it in host.machine()["gpus"][0]["instances"]}
    used = {f'gpu="0",GPU_I_ID="{ids[profile]}"': mib for profile, mib in [("3g.40gb", 300), ("2g.20gb", 200)]}
    used |= {f'gpu="0",GPU_I_ID="{ids["1g.10gb"]}"': 100, 'gpu="1"': 10, 'gpu="2"': 1}
    series = {f'DCGM_FI_DEV_FB_USED{{instance="a:9400",{labels}}}': f"{mib}+0x2" for labels, mib in used.items()}
    series['DCGM_FI_DEV_FB_USED{instance="b:9400",gpu="1"}'] = "5+0x2"
    series |= {key.replace("{", '{instance="a:9100",'): "1+0x2" for key in now if "instance_info" in key}
    query = re.search(r"```promql\n(.*?)```", (PROJECT / "docs/reference/monitoring.md").read_text(), re.DOTALL)[1]
    expected = {"chat": 300, "asr": 200, "large": 11}
    check_query(folder, series, query, {f'{{host="a",name="{name}"}}': mib for name, mib in expected.items()})


def test_metrics_follow_services_and_jobs_while_nobody_asks(hosts, tmp_path):
    host = hosts("3xH100-80GB", boot=False)
    host.configure(f'[drift]\ninterval = "1h"\n[publish]\nmetrics-file = "{METRICS}"')
    for name in ("chat", "large"):
        host.stand_in(f"{name}.service")
    host.boot()
    instances = [
        {"profile": "3g", "name": "chat", "units": ["chat"], "compute": [1, 2]},
        {"profile": "2g", "name": "asr"},
        {"profile": "1g"},
    ]
    entries = [
        {"devices": [0], "mig-enabled": True, "mig-instances": instances},
        {"devices": [1, 2], "mig-enabled": False, "name": "large", "units": ["large"]},
    ]
    host.migctl("apply -f -", input=json.dumps({"mig-configs": {"serve": entries}}))
    chat, large = (f'{{name="{name}",unit="{name}.service"}}' for name in ("chat", "large"))

    def shows(expected):
        eventually(lambda: expected.items() <= samples(host).items(), f"the file shows {expected}")

    def running_jobs():
        return {key: value for key, value in samples(host).items() if key.startswith("migd_running_job")}

    now = samples(host)
    assert now[f"migd_service_up{chat}"] == now[f"migd_service_wanted{chat}"] == now[f"migd_service_up{large}"] == 1
    assert now['migd_gpu_layout_info{gpu="0",address="0000:07:00.0",layout="serve"}'] == 1
    assert now["migd_maintenance"] == 0 and not running_jobs()
    identities = [dict(re.findall(r'(\w+)="(.*?)"', key)) for key in now if "instance_info" in key]
    assert sorted((it["gpu"], it["name"], it["profile"], it["uuid"][:3]) for it in identities) == [
        ("0", "", "1g.10gb", "MIG"),
        ("0", "asr", "2g.20gb", "MIG"),
        ("0", "chat", "1c.3g.40gb", "MIG"),
        ("0", "chat", "2c.3g.40gb", "MIG"),
        ("1", "large", "", "GPU"),
        ("2", "large", "", "GPU"),
    ]
    check_the_manuals_join(tmp_path, host, now)

    # The second and the third change come after the daemon has begun to listen, so only a signal can show them.
    sessions = host.machine()["counters"]["sessions"]
    for verb, up in [("kill -s KILL", 0), ("start", 1), ("kill -s KILL", 0)]:
        host.run(f"systemctl {verb} chat")
        shows({f"migd_service_up{chat}": up, f"migd_service_wanted{chat}": 1, f"migd_service_up{large}": 1})
    assert host.machine()["counters"]["sessions"] == sessions

    began = time.time()
    stuck = paused_apply(host, "all-7g --gpu 0")
    assert eventually(running_jobs, "the job shows") == {
        'migd_running_job_timestamp_seconds{kind="apply"}': pytest.approx(began, abs=DEADLINE)
    }
    host.run("systemctl kill -s KILL large")
    shows({f"migd_service_up{large}": 0})
    host.sim("release")
    assert outcome(stuck)[0] == 0 and not running_jobs()

    host.migctl("maintenance begin --gpu 1,2")
    shows({"migd_maintenance": 1, f"migd_service_wanted{large}": 0})

    # Another process's job is not overwritten by what the daemon last knew.
    host.migctl("--direct maintenance end")
    host.run("systemctl restart large")
    shows({"migd_maintenance": 0, f"migd_service_up{large}": 1})
    host.run("systemctl stop large")
    shows({"migd_maintenance": 0, f"migd_service_up{large}": 0, f"migd_service_wanted{large}": 1})


ALWAYS, NEVER, CLOCK = "1+0x1500", "0+0x1500", "0+60x1500"
DEAD_SERVICE = {'migd_service_up{unit="a"}': NEVER, 'migd_service_wanted{unit="a"}': ALWAYS}
NO_DRIVER = {'migd_state{state="no-driver"}': ALWAYS}
OLD_READ = {"migd_read_timestamp_seconds": NEVER}
LOST_FILE = {"migd_reboot_required": "0+0x30"}


@pytest.mark.parametrize(
    ("alert", "series", "at"),
    [
        (None, {}, "80m"),
        ("MigLayoutFailed", {'migd_state{state="failed"}': ALWAYS}, "80m"),
        ("MigDriverMissing", NO_DRIVER | OLD_READ, "80m"),
        (None, NO_DRIVER | OLD_READ | {"migd_maintenance": ALWAYS}, "80m"),
        ("MigMaintenanceForgotten", {"migd_maintenance": ALWAYS}, "1450m"),
        ("MigLayoutDrifted", {'migd_state{state="drifted"}': ALWAYS}, "80m"),
        ("MigGpuMissing", {"migd_gpus_missing": ALWAYS}, "80m"),
        ("MigRebootRequired", {"migd_reboot_required": ALWAYS}, "80m"),
        ("MigJobsRolledBack", {'migd_jobs_total{result="rolled-back"}': "0+1x90"}, "80m"),
        ("MigServiceDown", DEAD_SERVICE, "11m"),
        (None, DEAD_SERVICE, "9m"),
        (None, DEAD_SERVICE | {'migd_service_wanted{unit="a"}': NEVER}, "80m"),
        ("MigJobStuck", OLD_READ | {'migd_running_job_timestamp_seconds{kind="apply"}': NEVER}, "31m"),
        (None, {'migd_running_job_timestamp_seconds{kind="apply"}': NEVER}, "29m"),
        ("MigMetricsStale", OLD_READ, "31m"),
        ("MigMetricsAbsent", LOST_FILE, "80m"),
        (None, LOST_FILE | {"up": NEVER}, "80m"),
        ("MigMetricsAbsent", {"migd_reboot_required": "_"}, "80m"),
    ],
)
def test_the_example_alerts_fire_on_what_they_name(tmp_path, alert, series, at):
    healthy = {"up": ALWAYS, "migd_reboot_required": NEVER, "migd_read_timestamp_seconds": CLOCK}
    scraped = {
        re.sub(r"\{|$", '{instance="a",', name, count=1) + ("" if "{" in name else "}"): values
        for name, values in (healthy | series).items()
    }
    query = 'count by (alertname) (ALERTS{alertstate="firing"})'
    check_query(tmp_path, scraped, query, {f'{{alertname="{alert}"}}': 1} if alert else {}, at)
