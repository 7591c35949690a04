import hashlib

import pytest

from reasoning_grpo.config import load_config
from reasoning_grpo.errors import BadInput
from reasoning_grpo.output import source
from reasoning_grpo.output.source import custom_source, own_source, source_sha256

FILES = {
    "acme_reward.py": "import json, numpy\nimport acme_shared\nraise SystemExit('imported')\n",
    "acme_shared.py": "from reasoning_grpo import records\n",
    "acme_engine/__init__.py": "raise SystemExit('imported')\n",
    "acme_engine/kernels/fast.cu": "// a kernel\n",
}


@pytest.fixture
def custom(tmp_path, monkeypatch):
    unused = {"unrelated.py": "", "acme_engine/notes.txt": "", "acme_engine/.venv/library.py": ""}
    for name, text in (FILES | unused).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.chdir(tmp_path)
    return load_config("tiny", ["division=open", "verifier.reward=acme_reward:f", "system.engine=acme_engine.fast:E"])


@pytest.mark.slow
def test_custom_code_is_found_with_its_local_imports_and_is_not_run(custom):
    assert custom_source(custom) == {name: text.encode() for name, text in FILES.items()}
    assert custom_source(load_config("tiny")) == {}


@pytest.mark.slow
def test_too_much_source_is_refused(custom, monkeypatch):
    monkeypatch.setattr(source, "MAX_BYTES", 10)
    with pytest.raises(BadInput, match="over 256 MiB"):
        custom_source(custom)


def test_the_hash_is_that_of_sha256sums_listing():
    listing = f"{hashlib.sha256(b'1').hexdigest()}  a.py\n{hashlib.sha256(b'2').hexdigest()}  b/c.py\n"
    assert source_sha256({"b/c.py": b"2", "a.py": b"1"}) == hashlib.sha256(listing.encode()).hexdigest()
    assert "reasoning_grpo/loop.py" in own_source()
