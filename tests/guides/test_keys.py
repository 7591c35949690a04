from pathlib import Path

from reasoning_grpo.config.schema import KEYS

ROOT = Path(__file__).parents[2]


def test_help_and_docs_list_every_key(cli):
    status, out, _ = cli("run", "--help")
    page = (ROOT / "docs" / "reference" / "configuration.md").read_text()
    assert status == 0
    for name, key in KEYS.items():
        assert name in out
        assert f"| `{name}` | {key.kind} |" in page, "run scripts/write_config_table.py"
        assert key.field.description in page, "run scripts/write_config_table.py"
