"""Secrets reach no file, message or tracker, and a recipe can take them from the environment."""

import copy
import dataclasses
from pathlib import Path
from typing import Any

import pytest
import torch
from accelerate import tracking
from pydantic import AnyUrl, BaseModel, SecretStr

from callback_trainer import ConfigError, Mirror, Track, Trainer, TrainerConfig, build_trainer
from callback_trainer.config import credentials
from callback_trainer.config.credentials import hide, hide_in_urls, redact, remember

SECRET = "dummy-4f9a7c1e"


@pytest.fixture(autouse=True)
def nothing_remembered(monkeypatch):
    monkeypatch.setattr(credentials, "_remembered", set())


class Judge(BaseModel):
    name: str = "small"
    password: str = ""


class JudgedConfig(TrainerConfig):
    api_key: str = ""
    login: SecretStr | None = None
    database: AnyUrl | None = None
    judge: Judge = Judge()
    note: str = ""
    extra: dict[str, Any] = {}


class Judged(Trainer):
    config: JudgedConfig

    def create_model(self):
        return torch.nn.Linear(2, 1)

    def create_data(self, split):
        return torch.ones(16, 2) if split == "train" else None

    def loss(self, batch):
        return self.model(batch).mean()


class Notify:
    def __init__(self, token="", url=""):
        self.token, self.url = token, url

    def post_train_callback(self, trainer):
        trainer.report(f"Sent with {self.token}{self.url}")


def recipe(**settings):
    return {"trainer": Judged, "output_dir": "run", "progress": False} | settings


def files_with(text):
    return [file for file in Path().rglob("*") if file.is_file() and text in str(file.read_bytes())]


@pytest.fixture
def service(monkeypatch):
    class Service(tracking.GeneralTracker):
        name, requires_logging_directory, tracker = "service", False, None
        options, received = {}, []

        def __init__(self, project, **options):
            self.options.update(options)

        def store_init_configuration(self, values):
            self.received.append(values)

        def log(self, values, step):
            self.received.append(values)

    monkeypatch.setitem(tracking.LOGGER_TYPE_TO_CLASS, "service", Service)
    return Service


PLACES = [
    lambda secret: {"api_key": secret},
    lambda secret: {"login": secret},
    lambda secret: {"judge": {"password": secret}},
    lambda secret: {"note": f"postgres://me:{secret}@host/db"},
    lambda secret: {"database": f"postgres://me:{secret}@host/db"},
    lambda secret: {"extra": {"sources": [{"headers": {"Authorization": f"Bearer {secret}"}}]}},
    lambda secret: {"callbacks": [{f"{__name__}:Notify": {"token": secret}}]},
    lambda secret: {"callbacks": [{"name": f"{__name__}:Notify", "url": f"http://h?sig={secret}"}]},
    lambda secret: {"callbacks": {"Mirror": {"url": "other", "options": {"odd_name": secret}}}},
]


@pytest.mark.parametrize("place", PLACES)
def test_a_secret_is_written_nowhere_even_if_an_error_quotes_it(place, service, capsys):
    def fail(trainer):
        raise RuntimeError(f"401 for {SECRET}")

    callbacks = [Track("service"), Mirror("copy"), ("post-train", fail)]
    trainer = build_trainer(recipe(**place(SECRET)), callbacks=callbacks)
    with pytest.raises(RuntimeError):
        trainer.train()
    config = trainer.config
    shown = [capsys.readouterr(), service.received, config, str(config), config.model_dump()]
    assert SECRET not in str([*shown, config.model_dump_json()]) and files_with(SECRET) == []
    assert "401 for <hidden>" in Path("copy/train_result.json").read_text()
    with pytest.raises(ConfigError, match="hidden.*Give it again"):
        build_trainer("run/config.yaml")


@pytest.mark.parametrize("place", PLACES)
def test_a_recipe_keeps_its_reference_to_the_environment_and_runs_again(place, monkeypatch):
    monkeypatch.setenv("GIVEN", SECRET)
    build_trainer(recipe(max_steps=1, **place("${env:GIVEN}"))).train()
    monkeypatch.setenv("GIVEN", "dummy-rotated-77b3")
    again = build_trainer("run/config.yaml", ["max_steps=2"])
    assert dict(again.config) == dict(
        JudgedConfig(**dict(again.config) | place("dummy-rotated-77b3"))
    )
    assert again.train().global_step == 2 and files_with("dummy-") == []
    monkeypatch.delenv("GIVEN")
    with pytest.raises(ConfigError, match="variable GIVEN, which is not set"):
        build_trainer("run/config.yaml")


def test_the_environment_gives_other_settings_too_and_a_variables_name_can_mark_a_secret(
    monkeypatch,
):
    monkeypatch.setenv("RATE", "0.25")
    monkeypatch.setenv("JUDGE_TOKEN", SECRET)
    config = JudgedConfig(learning_rate="${env:RATE}", extra={"text": "${RATE} $${env:RATE}"})
    config.note = "${env:JUDGE_TOKEN}"
    assert (config.learning_rate, config.note) == (0.25, SECRET)
    assert config.extra == {"text": "${RATE} ${env:RATE}"}
    assert SECRET not in f"{config!r} {config.model_dump()}"
    assert dict(JudgedConfig(**copy.deepcopy(config).dump_for_recipe())) == dict(config)
    with pytest.raises(ValueError, match=r"api_key: .* write \$\{env:JUDGE_TOKEN\}"):
        JudgedConfig(api_key="${JUDGE_TOKEN}")


def test_a_stored_recipe_opens_once_its_hidden_values_are_given():
    Path("stored.yaml").write_text(
        f"trainer: {__name__}:Judged\nlogin: '**********'\ncallbacks:\n- EMA\n"
        "- Mirror: {url: 's3://<hidden>@bucket/run', options: {secret: <hidden>, anon: false}}\n"
    )
    names = "callbacks.Mirror.url, callbacks.Mirror.options.secret, login"
    with pytest.raises(ConfigError, match=f"stored.yaml, line 3: {names}"):
        build_trainer("stored.yaml")
    given = ["login=007", "callbacks.1.Mirror.url=copy", "callbacks.Mirror.options.secret=*a: b"]
    config = build_trainer("stored.yaml", [*given, "callbacks.EMA.decay=0.5"]).config
    assert config.login.get_secret_value() == "007"
    assert config.callbacks == [
        {"EMA": {"decay": 0.5}},
        {"Mirror": {"url": "copy", "options": {"secret": "*a: b", "anon": False}}},
    ]


def test_an_objects_repr_and_a_tracebacks_source_line_lose_their_secrets():
    class Client:
        def __repr__(self):
            return f"Client(host='judge', token={SECRET!r})"

    def fail(trainer):
        Notify(token="dummy-in-the-source", misspelt=True)

    trainer = build_trainer(recipe(extra={"client": Client()}), callbacks=[("post-train", fail)])
    with pytest.raises(TypeError):
        trainer.train()
    assert files_with("dummy-") == []
    assert "Client(host='judge', token='<hidden>')" in Path("run/config.yaml").read_text()


def test_built_in_callbacks_use_their_secrets_and_show_none(service):
    track = Track("service", options={"service": {"api_key": SECRET}})
    mirror = Mirror("copy", {"password": SECRET})
    build_trainer(recipe(), callbacks=[track, mirror]).train()
    assert service.options == {"api_key": SECRET}
    assert SECRET not in f"{track} {mirror}" and files_with(SECRET) == []
    for callback in (track, mirror):
        with pytest.raises(ValueError, match="was hidden"):
            dataclasses.replace(callback)


@pytest.mark.parametrize(
    "settings",
    [
        {"callbacks": [{"Mirror": f"s3://key:{SECRET}@bucket"}]},
        {"callbacks": [{"Mirror": None, "options": {"secret": SECRET}}]},
        {"callbacks": [{"Mirror": {"url": f"s4://key:{SECRET}@bucket"}}]},
        {"callbacks": [{"Track": {"options": {"api_key": SECRET}}}]},
        {"api_key": [SECRET * 9]},
        {"judge": [{"password": SECRET}]},
        {"apikey": SECRET},
        {"optimizer": f"https://me:{SECRET}@host"},
    ],
)
def test_a_mistake_is_refused_without_its_secret(settings):
    with pytest.raises(ConfigError) as refusal:
        build_trainer(recipe(**settings))
    assert "dummy" not in str(refusal.value)


@pytest.mark.parametrize(
    "settings",
    [
        *({name: "open sesame"} for name in ("token", "hf_token", "apiKey", "X-Api-Key", "secret")),
        *({name: SECRET} for name in ("judge_token", "service_key", "key", "db_pass", "webhook")),
        {"AWS_SECRET_ACCESS_KEY": "a"},
        {"password": 1234},
    ],
)
def test_what_is_a_secret(settings):
    assert hide(settings) == dict.fromkeys(settings, "<hidden>")


def test_what_is_no_secret_stays_as_it_is():
    plain = {"max_tokens": 5, "eos_token": "endoftext", "added_tokens": ["<hidden>", "a1b2c3d4e5"]}
    plain |= {"tokenizer": "org/t5-3b", "think_token": "<|think|>", "yes_token": "Yes"}
    plain |= {"pad_token_id": 0, "token": True, "api_key": "", "secret_size": 32, "author": "me"}
    plain |= {"metric_key": "eval_top5_accuracy", "key": "input_ids", "second_pass": "greedy"}
    plain |= {"password_file": "/run/pw", "url": "https://host:80/a.csv?version=2", "keys": ["a"]}
    assert JudgedConfig(extra=plain).model_dump()["extra"] == plain


@pytest.mark.parametrize(
    ("url", "shown"),
    [
        ("s3://key:se/cr@t@bucket/run", "s3://<hidden>@bucket/run"),
        ("s3://key:/secret@bucket/run", "s3://<hidden>@bucket/run"),
        ("https://token@host/run?sig=abc", "https://<hidden>@host/run?<hidden>"),
        ("https://hooks.slack.com/services/T/B/X", "https://hooks.slack.com/<hidden>"),
        ("s3://key:secret@${env:BUCKET}/run", "s3://<hidden>@${env:BUCKET}/run"),
        ("s3://${env:KEY}:secret@bucket", "s3://<hidden>@bucket"),
        *((url, url) for url in ("sftp://me@host:22/run@2", "abfs://container@account.net/run")),
        *((url, url) for url in ("s3://${env:A}:${env:B}@bucket", "https://${env:A}@host/run")),
    ],
)
def test_credentials_in_urls(url, shown):
    assert hide_in_urls(url) == shown


def test_free_text_loses_a_secret_in_any_spelling_but_keeps_other_words():
    remember({"password": "test", "url": "ftp://me:long%2Fsecret@host"})
    assert redact("test_loss: 'test', long/secret") == "test_loss: '<hidden>', <hidden>"
