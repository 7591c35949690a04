"""Measure the time and memory to prepare a million synthetic rows in OpenMathInstruct-2's layout."""

import json
import os
import random
import sys
import tempfile
import time

from measuring import peak_memory_gb

ROWS, PROBLEMS = 1_000_000, 600_000
# 29% of the reference answers are not plain numbers, as in that data set's sample, and nearly all of those differ.
SYMBOLIC = [r"{}\sqrt{{{}}}", r"\frac{{{}\pi}}{{{}}}", r"x^2 + {}x - {}", r"\left( {}, \frac{{1}}{{{}}} \right]"]
STORY = "A tank holds {} litres, and a pump drains a fixed share of what is left in it every hour. " * 3


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        with open(f"{folder}/rows.jsonl", "w") as file:  # noqa: PTH123
            for row in random.Random(0).sample(range(ROWS), ROWS):
                number = row % PROBLEMS
                answer = str(number) if number % 100 >= 29 else SYMBOLIC[number % 4].format(number, 2 + number % 97)
                fields = {"problem": STORY.format(*[number] * 3), "generated_solution": STORY * 4}
                file.write(json.dumps(fields | {"expected_answer": answer}) + "\n")
        os.environ["REASONING_GRPO_DATA"] = folder
        data = [f"data.train={folder}/rows.jsonl", "data.eval=null", "data.max_prompt_tokens=512"]
        start = time.perf_counter()
        peak = peak_memory_gb(
            [sys.executable, "-m", "reasoning_grpo", "prepare", "division=open", "verifier.extract=boxed", *data]
        )
        print(json.dumps({"rows": ROWS, "seconds": time.perf_counter() - start, "peak_gb": peak}))


if __name__ == "__main__":
    main()
