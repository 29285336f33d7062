"""No made-up secret reaches any byte that a run writes, and ordinary settings stay readable."""

import dataclasses
import json
import random
import string
import subprocess

import pytest

import jaxloop as jl
from jaxloop._adapt import _config, _secrets
from tests import parts

NAMES = [
    *("api_key", "apiKey", "APIKEY", "secret_key", "openai_key", "AWS_SECRET_ACCESS_KEY", "key", "private-key"),
    *("token", "hf_token", "hftoken", "authToken", "auth", "Authorization", "cookie", "session_id", "dsn", "sig"),
    *("password", "PGPASSWORD", "db_pass", "passwd", "pwd", "client_secret", "credentials", "slack_webhook", "pat"),
]


class Secrets:
    """Makes up secrets, and remembers a part of each that must not be found."""

    def __init__(self, seed):
        self.random = random.Random(seed)
        self.marks = []

    def name(self):
        return self.random.choice(NAMES)

    def word(self):
        """It looks like any word, so only its place gives it away."""
        self.marks.append(self._letters(string.ascii_lowercase, 11))
        return self.marks[-1]

    def key(self):
        """It looks like a key, wherever it stands."""
        body = self.random.choice(["a1B2c3D4", "9f3e7a1c"]) + self._letters("0123456789abcdef", 24)
        self.marks.append(body[8:])
        return self.random.choice(["", "sk-", "ghp_", "hf_", "xoxb-12-"]) + body

    def any(self):
        """It may hold any character, between two parts."""
        return (
            self.word() + self.random.choice(["/", "@", "#", "?", " ", ",", "&", "'", ")", "=", ":", ""]) + self.word()
        )

    def pin(self):
        self.marks.append(str(self.random.randrange(10**11, 10**12)))
        return int(self.marks[-1])

    def texts(self):
        """Each holds a secret, though the setting may have any name."""
        return [
            self.key(),
            f"postgres://me:{self.any()}@localhost/db",
            f"https://{self.word()}@localhost/repo.git",
            f"me:{self.any()}@tcp(localhost)/db",
            f"https://localhost/data?sv=1&{self.random.choice(['sig', 'X-Amz-Signature', 'q'])}={self.any()}",
            f"https://localhost/hooks/T1/{self.key()}",
            f"Server=localhost;{self.name()}={self.any()};",
            f"Authorization: Bearer {self.any()}",
            f"Bearer {self.word()}",
            f"upload --{self.name()} {self.any()}",
            json.dumps({"opt": 1, self.name(): self.any()}),
            f"-----BEGIN PRIVATE KEY-----\n{self.word()}\n-----END PRIVATE KEY-----",
        ]

    def config(self):
        text = f"Client({self.name()}={self.any()!r})"
        client = type("Client", (), {"__repr__": lambda _: text})
        return {
            **{name: self.any() for name in self.random.sample(NAMES, 8)},
            "texts": dict(enumerate(self.texts())),
            "listed": [self.random.choice(self.texts())],
            "headers": {"X-Custom": self.any()},
            "db": {"credentials": {"first": self.any(), "second": self.pin()}, "pin": self.pin()},
            "services": [{self.name(): self.any()}, {"api_keys": [self.any(), self.any()]}],
            "fields": dataclasses.make_dataclass("Fields", ["token"])(self.any().encode()),
            "pairs": [("Authorization", self.any())],
            "loaded_pairs": [["Accept", "text"], ["Authorization", self.any()]],
            "arguments": ["--api_key", self.any()],
            "client": client(),
            "owners": {self.key(): "me"},
        }

    def arguments(self):
        arguments = [
            [f"--{self.name()}", self.any()],
            [f"--{self.name()}", f"-{self.word()}"],
            [f"--{self.name()}={self.any()}"],
            [f"--config.logger.{self.name()}={self.any()}"],
            ["--api_keys", self.any(), self.any()],
            ["-p", self.any()],
            ["--steps", "3", f"+logger.{self.name()}={self.any()}"],
            *(["--option", text] for text in self.texts()),
        ]
        self.random.shuffle(arguments)
        return [part for argument in arguments for part in argument]

    def found_in(self, content):
        return [mark for mark in self.marks if mark.encode() in content]

    def _letters(self, alphabet, count):
        return "".join(self.random.choices(alphabet, k=count))


@pytest.mark.parametrize("seed", range(4))
def test_configs_and_flags_hide_them(seed):
    for draw in range(25):
        secrets = Secrets(f"{seed} {draw}")
        flat = _config.flat(secrets.config())
        shown = json.dumps([flat, _secrets.command_line(["python", "train.py", *secrets.arguments()])])
        assert [shown[shown.index(mark) - 60 :][:90] for mark in secrets.found_in(shown.encode())] == []


SCRIPT = """
import json, os, sys
import jaxloop as jl
from tests import parts
TOKEN = {secret!r}
config = {{**json.loads(os.environ["CONFIG"]), "service": os.environ["SERVICE_TOKEN"], "num_tokens": 4096}}
files = jl.writers.JsonlWriter("run"), jl.writers.CsvWriter("run"), jl.writers.TensorBoardWriter("run")
with jl.writers.MultiWriter(*files, jl.writers.ConsoleWriter()) as writer:
    writer.write_hparams(config)
    parts.logged_run(__import__("pathlib").Path("run"), writer, int(sys.argv[1]), jl.RunInfoAction("run", config))
jl.report.write_html("run", "run/report.html")
"""


def test_no_byte_of_two_launches_holds_one(tmp_path, monkeypatch):
    def git(*arguments):
        command = ["git", "-c", "user.name=test", "-c", "user.email=test@localhost", *arguments]
        subprocess.run(command, cwd=tmp_path, check=True, capture_output=True)

    secrets = Secrets(0)
    forms = {
        "a.yaml": "{}: {}",
        "a.json": '{{"{}": "{}"}}',
        "a.toml": '{} = "{}"',
        "a.sh": "export {}={}",
        "b.py": "# {1}",
    }
    for name in (*forms, "train.py"):
        (tmp_path / name).touch()
    git("init")
    git("add", ".")
    git("commit", "-m", "first")
    git("remote", "add", "origin", f"https://me:{secrets.word()}/{secrets.word()}@localhost/repo.git")
    printed = ""
    for total in (10, 20):
        for name, form in forms.items():
            (tmp_path / name).write_text(form.format(secrets.name(), secrets.word()))
        (tmp_path / "train.py").write_text(SCRIPT.format(secret=secrets.word()))
        monkeypatch.setenv("CONFIG", json.dumps(secrets.config(), default=repr))
        monkeypatch.setenv("SERVICE_TOKEN", secrets.word())
        done = parts.python("train.py", total, *secrets.arguments(), cwd=tmp_path)
        printed += done.stdout + done.stderr
    written = {path: path.read_bytes() for path in (tmp_path / "run").rglob("*") if path.is_file()}
    assert {path: found for path, content in written.items() if (found := secrets.found_in(content))} == {}
    assert not secrets.found_in(printed.encode())
    for name in ("run_info.2.json", "hparams.json", "hparams.csv", "report.html"):
        assert b"4096" in written[tmp_path / "run" / name]
    assert b"a.yaml" in written[tmp_path / "run/report.html"]


ORDINARY = {
    "num_tokens": 10_000_000_000,
    "total_tokens": "10B",
    "max_new_tokens": 2048,
    "tokenizer": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "pad_token": "<p>",
    "eos_token_id": 50256,
    "key_size": 1024,
    "key": 42,
    "label_key": "label",
    "pin_memory": True,
    "env": "CartPole-v1",
    "architecture": "Qwen2ForCausalLM",
    "run_name": "run_20261231T083000_lr3e-4_bs256",
    "revision": "9f3e7a1c0b5d4e6f8a2b1c3d5e7f9a0b1c2d3e4f",
    "data": "https://localhost:8000/data/train-00001-of-00128.parquet",
    "source": "hf://datasets/name@main",
    "target_modules": "['query', 'key', 'value']",
    "contact": "me@localhost",
}


def test_ordinary_settings_stay_readable(tmp_path):
    settings = {**ORDINARY, "tokens": str(parts.ROOT / "README.md")}
    assert _config.flat(settings) == settings
    for name, value in settings.items():
        assert _secrets.HIDDEN not in _secrets.command_line(
            ["python", "-m", "train", f"--{name}", str(value), "-n", "3"]
        )
    command = _secrets.command_line(["python", "-u", "-c", "x = 1", "--token", "a", "--rate=0.1", "-v", "-q"])
    assert command == "python -u -c <hidden> --token <hidden> --rate=0.1 -v -q"


def test_the_full_text_is_an_option_that_no_report_shows(tmp_path, monkeypatch):
    script = tmp_path / "train.py"
    script.write_text("TOKEN = 'madeupword'")
    monkeypatch.setattr("__main__.__file__", str(script), raising=False)
    jl.TrainLoop(parts.adder(), [jl.RunInfoAction(tmp_path, full_text=True)])(parts.counter(), parts.numbers(1))
    record = json.loads((tmp_path / "run_info.json").read_text())
    assert record["source"] == script.read_text()
    # As an earlier release would have written it.
    record.update(command="python train.py --openai_key madeupword", config={"headers.Authorization": "madeupword"})
    (tmp_path / "run_info.json").write_text(json.dumps(record))
    jl.report.write_html(tmp_path, tmp_path / "report.html")
    page = (tmp_path / "report.html").read_text()
    assert "--openai_key" in page
    assert "madeupword" not in page
