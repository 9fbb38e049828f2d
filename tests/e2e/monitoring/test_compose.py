"""The Compose example's names, ports and paths agree with the files that it mounts."""

from pathlib import PurePosixPath
from urllib.parse import urlsplit

from tests.e2e.monitoring.stack import ALERTMANAGER, PROJECT, PROMETHEUS, RULES, load

DEPLOY = PROJECT / "deploy"
COMPOSE = load(DEPLOY / "compose.yaml")
SERVICES = COMPOSE["services"]
PROVISIONING = "/etc/grafana/provisioning"


def mount_of(service, path):
    """The source of the mount that holds the path, and the rest of the path."""
    for volume in SERVICES[service]["volumes"]:
        source, target, *_ = volume.split(":")
        if PurePosixPath(path).is_relative_to(target):
            return source, PurePosixPath(path).relative_to(target)
    raise AssertionError(f"{service} mounts nothing at {path}")


def on_host(service, path):
    return DEPLOY.joinpath(*mount_of(service, path))


def flag(service, name):
    return dict(word.split("=") for word in SERVICES[service]["command"])[name]


def address_of(service):
    [port] = SERVICES[service]["ports"]
    return f"{service}:{port.split(':')[-1]}"


def provisioned(kind):
    [path] = on_host("grafana", f"{PROVISIONING}/{kind}").iterdir()
    return load(path)


def test_prometheus_finds_its_rules_the_supervisor_and_alertmanager():
    assert on_host("prometheus", flag("prometheus", "--config.file")) == PROMETHEUS
    assert on_host("alertmanager", flag("alertmanager", "--config.file")) == ALERTMANAGER
    config = load(PROMETHEUS)
    assert [on_host("prometheus", path) for path in config["rule_files"]] == [RULES]
    [job], [peer] = config["scrape_configs"], config["alerting"]["alertmanagers"]
    assert job["static_configs"][0]["targets"] == [address_of("supervisor")]
    assert peer["static_configs"][0]["targets"] == [address_of("alertmanager")]


def test_grafana_finds_prometheus_and_the_dashboard():
    [source] = provisioned("datasources")["datasources"]
    assert urlsplit(source["url"]).netloc == address_of("prometheus")
    assert source["jsonData"]["timeInterval"] == load(PROMETHEUS)["global"]["scrape_interval"]
    [provider] = provisioned("dashboards")["providers"]
    home = SERVICES["grafana"]["environment"]["GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH"]
    [dashboard] = on_host("grafana", provider["options"]["path"]).iterdir()
    assert on_host("grafana", home) == dashboard


def test_grafana_is_the_release_that_the_sdk_describes():
    release = SERVICES["grafana"]["image"].split(":")[-1].rpartition(".")[0]
    assert f"!{release}.0 " in (PROJECT / "requirements.lock").read_text()


def test_data_is_kept_in_named_volumes():
    paths = {
        "prometheus": flag("prometheus", "--storage.tsdb.path"),
        "alertmanager": flag("alertmanager", "--storage.path"),
        "grafana": "/var/lib/grafana",
    }
    assert all(mount_of(service, path)[0] in COMPOSE["volumes"] for service, path in paths.items())


def test_ports_are_on_loopback():
    ports = [port for service in SERVICES.values() for port in service["ports"]]
    assert all(port.startswith("127.0.0.1:") for port in ports)
