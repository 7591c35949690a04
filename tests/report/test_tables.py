"""Tables in the terminal."""

from reasoning_grpo.tools.display import table_text


def test_cells_are_aligned_and_shown_as_they_are_in_a_narrow_terminal(monkeypatch):
    monkeypatch.setenv("COLUMNS", "20")
    monkeypatch.setenv("FORCE_COLOR", "1")
    note = "word " * 60 + "end"
    text = table_text([["[bold]a :smile:", 1, note], ["b", 222, ""]], ["Name", "N", "Note"], right_aligned=[1])
    assert text.split("\n") == ["Name               N  Note", f"[bold]a :smile:    1  {note}", "b                222"]
