import pytest

from modelyard import ModelyardError, Settings


def test_arguments_win_over_variables_and_those_over_the_file(tmp_path, monkeypatch):
    text = "stress_rounds = 7\r\nstress-burst = 7\r\nMAX_ATTEMPTS = 7\r\n"
    (tmp_path / "config.toml").write_text(text, encoding="utf-8-sig", newline="")
    monkeypatch.setenv("MODELYARD_HOME", str(tmp_path))
    monkeypatch.setenv("MODELYARD_STRESS_ROUNDS", "8")
    monkeypatch.setenv("MODELYARD_STRESS_BURST", "8")
    settings = Settings.load(stress_rounds=9)
    assert (settings.stress_rounds, settings.stress_burst, settings.max_attempts) == (9, 8, 7)


def test_every_mistake_is_named(tmp_path):
    (tmp_path / "mine.toml").write_text('stres_rounds = 2\nlease_seconds = "soon"\n')
    with pytest.raises(ModelyardError, match="Did you mean stress_rounds") as raised:
        Settings.load(config=tmp_path / "mine.toml")
    assert "lease_seconds should be a valid number" in raised.value.message


def test_a_named_file_must_exist(tmp_path):
    with pytest.raises(ModelyardError, match="No such file"):
        Settings.load(config=tmp_path / "absent.toml")


def test_a_child_process_gets_the_same_settings(monkeypatch):
    settings = Settings(nats_url="nats://t@127.0.0.1:1", verify=False, max_model_bytes="2GB")
    for name, value in settings.as_environment().items():
        monkeypatch.setenv(name, value)
    assert dict(Settings()) == dict(settings)
    assert "t@" not in repr(settings)


def test_a_stray_variable_gets_one_warning_with_a_suggestion(monkeypatch, caplog):
    monkeypatch.setenv("MODELYARD_GATWAY_PORT", "8080")
    monkeypatch.setenv("modelyard_zzz", "a secret")
    assert Settings.load().gateway_port is Settings.load().gateway_port is None
    assert sorted(caplog.messages) == [
        "MODELYARD_GATWAY_PORT is no setting, and has no effect. "
        "Did you mean MODELYARD_GATEWAY_PORT?",
        "MODELYARD_ZZZ is no setting, and has no effect. Unset it.",
    ]


def test_the_variables_of_kubernetes_services_are_neither_settings_nor_strays(monkeypatch, caplog):
    links = {
        "GATEWAY_SERVICE_HOST": "10.0.0.1",
        "GATEWAY_SERVICE_PORT": "8080",
        "GATEWAY_SERVICE_PORT_HTTP": "8080",
        "GATEWAY_PORT": "tcp://10.0.0.1:8080",
        "GATEWAY_PORT_8080_TCP": "tcp://10.0.0.1:8080",
        "NATS_PORT_4222_TCP_ADDR": "10.0.0.2",
        "SERVICE_HOST": "10.0.0.3",
        "PORT": "tcp://10.0.0.3:80",
    }
    others = {"TEST_ANYTHING": "1", "SERVICE_ACCOUNT": "a", "METRICS_PORT": "9"}
    for name, value in (links | others).items():
        monkeypatch.setenv(f"MODELYARD_{name}", value)
    settings = Settings.load()
    assert (settings.gateway_port, settings.service_account, settings.metrics_port) == (
        None,
        "a",
        9,
    )
    assert caplog.messages == []
