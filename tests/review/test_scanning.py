"""Which lines count as a secret. The fake ones are put together here, so that no scanner finds one in this file."""

import hashlib

import pytest

from reasoning_grpo.output.source import own_source
from reasoning_grpo.tools.review.packages.implementation import checkout_files
from reasoning_grpo.tools.review.packages.scanning import NO_SECRET, secret_lines
from tests.processes import ROOT

HEX, WORD = hashlib.sha1(b"").hexdigest(), "sword" + "fish"
TOKEN = "hf" + "_" + "AbCd" * 8


def lines(name, text, encoding="utf-8"):
    return secret_lines(name, text.replace("HEX", HEX).replace("WORD7", WORD).encode(encoding))


@pytest.mark.parametrize("name", ["README", "engine.py"])
@pytest.mark.parametrize(
    "text",
    [
        f"log in with {TOKEN}",
        *(f"{prefix}HEX" for prefix in ("ghp_", "sk-proj-", "glpat-", "nvapi-", "xoxb-1234-", "Bearer ")),
        "AKIA" + "A1B2" * 4,
        *(f"-----BEGIN {kind}PRIVATE" + " KEY-----" for kind in ("", "OPENSSH ", "ENCRYPTED ")),
        "git clone https://HEX@localhost/x",
        "postgres://me:WORD7@localhost",
        "export WANDB_API_KEY=HEX",
        "PGPASSWORD=WORD7 psql",
        "ENV MY_TOKEN HEX",
        "serve --api-key HEX",
        "serve --password=WORD7",
        "serve --api-key \\\n  WORD7-2",
        '["--api-key", "WORD7"]',
        'password: "WORD7 and chips"',
        '{"client_secret": "WORD7"}',
        '"notes": "{\\"apiKey\\": \\"WORD7\\"}"',
        'api_key: str | None = "WORD7"',
        'API_KEY = (\n    "WORD7"',
        'os.environ["SERVER_KEY"] = "HEX"',
        'os.getenv("API_KEY", "HEX")',
        'wandb.login(key="HEX")',
        '#define API_KEY "WORD7-2"',
        "key=${API_KEY:-HEX}",
        "- name: DB_PASSWORD\n  value: WORD7-2",
        "wandb login HEX",
        "docker login -u me -p WORD7",
        "curl -u me:WORD7 localhost",
        "machine localhost login me password WORD7",
        "Authorization: Basic WORD7WORD7",
    ],
)
def test_a_secret_is_found_unless_it_is_marked(name, text):
    assert lines(name, f"First.\n{text}\n") == [2 + text.count("\n")]
    assert lines(name, f"{text}  # {NO_SECRET}\n") == []


@pytest.mark.parametrize("text", ["password: WORD7", "db_pass = WORD7", "<password>WORD7</password>", "HF_TOKEN=WORD7"])
def test_outside_code_a_value_needs_no_quotes(text):
    assert lines("settings.yml", text) == [1]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"])
@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
def test_any_encoding_is_searched(encoding, line_end):
    assert lines("notes", line_end.join(["Zürich", TOKEN, "Fine.", "password: WORD7", ""]), encoding) == [2, 4]


def test_a_binary_file_is_searched_for_known_forms_only():
    noise = bytes(range(1, 9)) * 20
    assert secret_lines("kernel.so", noise + f" password: {WORD}".encode()) == []
    assert secret_lines("kernel.so", noise + TOKEN.encode()) == [1]


@pytest.mark.parametrize("name", ["README", "engine.py"])
@pytest.mark.parametrize(
    "text",
    [
        "git clone ssh://git@localhost/x.git",
        "https://me:${TOKEN}@localhost and https://{user}:{password}@localhost",
        "Send a Bearer token, or use Bearer authentication.",
        'curl -H "Authorization: Bearer $MY_KEY" -u "me:$PASSWORD"',
        'headers = {"Authorization": f"Bearer {key}"}',
        "Authorization: Bearer YOUR_API_TOKEN",
        "export WANDB_API_KEY=<your key> HF_TOKEN=$(cat ~/token) API_KEY=... MY_SECRET=",
        "Pass --api-key to the server, as --api-key KEY or --api-key $KEY.",
        "Password: ask the administrator.",
        "api_key: env:MY_KEY",
        'add_argument("--api-key",\n    type=str)',
        "_TOKEN_DOMAIN = 0x574D544B",
        "password_file: /run/secrets/db",
        'api_key = os.environ["API_KEY"]',
        'Client(api_key=api_key, password=self.password, token=hf_token, secret=None, access_key="EMPTY")',
        "def connect(password: str, api_key: Optional[str] = None):",
        'eos_token = "<|im_end|>"; key = "model.layers.0.mlp"; max_tokens = 4096',
        "path = hf_hub_download_with_retries(name)",
        'revision: HEX\ncache_key = "HEX"\ntokenizer_sha256: HEX',
        'tiktoken==0.9.0 --hash=sha256:HEX\n"azure-keyvault-secret": "4.7.0"',
    ],
)
def test_an_innocent_line_passes(name, text):
    assert lines(name, text) == []


def test_our_own_files_pass():
    paths = [*ROOT.glob("examples/*.*"), *ROOT.glob("scripts/*.*"), ROOT / "Dockerfile", ROOT / "requirements.txt"]
    files = own_source() | checkout_files("reasoning-grpo/puzzle") | {path.name: path.read_bytes() for path in paths}
    assert {name: found for name, content in files.items() if (found := secret_lines(name, content))} == {}
