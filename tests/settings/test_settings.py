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
